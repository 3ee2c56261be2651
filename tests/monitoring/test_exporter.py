import base64
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

from mccr_dist.config import load_job
from mccr_dist.config.monitoring import MonitoringSettings
from mccr_dist.errors import InputError
from mccr_dist.monitoring.events import Evaluated, RowsRead, RunFinished
from mccr_dist.monitoring.prometheus import exporter
from tests.monitoring.whole_run import scrape
from tests.services.servers import free_port


def listening():
    connections = psutil.Process().net_connections("tcp")
    return {tuple(each.laddr) for each in connections if each.status == psutil.CONN_LISTEN}


@contextmanager
def gateway(statuses):
    """A server that answers each PUT with the next of `statuses`. Yields its URL and the PUTs' headers."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()

        def do_POST(self):
            self.answer(200)

        def do_PUT(self):
            seen.append(self.headers)
            self.answer(statuses[len(seen) - 1])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def test_nothing_listens_unless_asked():
    before = listening()
    with exporter(MonitoringSettings()) as emit:
        emit(RunFinished("published"))
        assert listening() == before


def test_metrics_are_live_on_loopback_until_the_run_ends():
    port, before = free_port(), listening()
    with exporter(MonitoringSettings(port=port, pipeline="shop")) as emit:
        assert listening() - before == {("127.0.0.1", port)}
        emit(RowsRead(12, 0, 0))
        assert 'mccr_input_rows{pipeline="shop"} 12.0' in scrape(port)
    assert listening() == before


def test_a_taken_port_and_an_unusable_event_only_warn(caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with exporter(MonitoringSettings(port=port)) as emit:
            emit(Evaluated({"model": {"ndcg@20": None}}))
    assert f"/metrics is not served on 127.0.0.1:{port}" in caplog.text
    assert "Evaluated was left out" in caplog.text


def test_a_gateway_that_is_down_only_warns(caplog):
    with exporter(MonitoringSettings(pushgateway=f"http://127.0.0.1:{free_port()}", push_seconds=0.3)) as emit:
        emit(RunFinished("published"))
    assert "metrics were not pushed" in caplog.text


def test_a_gateway_that_hangs_does_not_hold_the_job(caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with exporter(MonitoringSettings(pushgateway=url, push_seconds=0.3)) as emit:
            emit(RunFinished("published"))
    assert "metrics were not pushed" in caplog.text


def test_a_push_is_retried_with_the_password_from_the_environment(monkeypatch, caplog):
    monkeypatch.setenv("MCCR_PUSHGATEWAY_USERNAME", "job")
    monkeypatch.setenv("MCCR_PUSHGATEWAY_PASSWORD", "synthetic")
    with gateway([503, 200]) as (url, seen), exporter(MonitoringSettings(pushgateway=url)) as emit:
        emit(RunFinished("failed"))
    assert [headers["Authorization"] for headers in seen] == [
        f"Basic {base64.b64encode(b'job:synthetic').decode()}"
    ] * 2
    assert url not in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "http://job:hidden@127.0.0.1:9091",
        "http://127.0.0.1:9091?key=hidden",
        "http://job:hidden",
        "127.0.0.1:9091",
        "file:///tmp",
    ],
)
def test_a_bad_gateway_url_is_refused_without_being_repeated(url):
    with pytest.raises(InputError, match=r"monitoring\.pushgateway: must") as refusal:
        load_job(None, {"monitoring.pushgateway": url})
    assert "hidden" not in str(refusal.value)

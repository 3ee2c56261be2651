import json
import subprocess

import yaml

from mccr_dist.config.monitoring import MonitoringSettings
from mccr_dist.monitoring.prometheus import exporter
from tests.monitoring.whole_run import EVENTS, scrape
from tests.services.prometheus import SHIPPED, Prometheus
from tests.services.servers import ROOT, free_port, program, wait_for


def promtool(*arguments, text=None):
    done = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_every_alert_fires_and_then_clears():
    code, output = promtool("test", "rules", SHIPPED / "alerts_test.yml")
    assert code == 0, output

    cleared = set()
    for test in yaml.safe_load((SHIPPED / "alerts_test.yml").read_text())["tests"]:
        fired = set()
        for moment in test["alert_rule_test"]:
            if moment["exp_alerts"]:
                fired.add(moment["alertname"])
            else:
                cleared |= fired & {moment["alertname"]}
    (group,) = yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"]
    assert cleared == {rule["alert"] for rule in group["rules"]}


def test_the_metrics_follow_the_naming_conventions():
    port = free_port()
    with exporter(MonitoringSettings(port=port)) as emit:
        for event in EVENTS:
            emit(event)
        assert promtool("check", "metrics", text=scrape(port)) == (0, "")


def test_a_prometheus_with_no_history_alerts_on_the_nights_and_fills_their_panels(pushgateway, tmp_path):
    with exporter(MonitoringSettings(pipeline="nights", pushgateway=pushgateway.url)) as emit:
        for event in EVENTS:
            emit(event)
    (tmp_path / "token").write_text("unused")
    targets = {"mccr-live": [], "mccr-pushgateway": [pushgateway.address], "ray": []}
    with Prometheus(tmp_path, targets, tmp_path / "token") as prometheus:
        wait_for(lambda: len(prometheus.now('ALERTS{pipeline="nights"}')) >= 3, "the alerts")
        firing = {each["metric"]["alertname"] for each in prometheus.now('ALERTS{pipeline="nights"}')}
        assert firing == {"MccrAccuracyDropped", "MccrOutcomesDropped", "MccrListsLostToTrending"}
        panels = json.loads((ROOT / "cluster/grafana/dashboard.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
        queries = [query.replace("$pipeline", "nights") for query in queries if "outcomes" in query or "trend" in query]
        assert len(queries) == 4 and all(map(prometheus.now, queries))

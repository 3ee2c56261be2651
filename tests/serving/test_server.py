"""`mccr serve`, as a real process on loopback."""

import json
import socket
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mccr_dist import InputError, Recommender
from mccr_dist.serving.access import required_token
from tests.docs.pages import DOCS
from tests.services.servers import answers, wait_for
from tests.serving.site import ODD_ITEMS, ODD_USERS, TOKEN, Serve


@pytest.fixture(scope="module")
def server(site, tmp_path_factory):
    with Serve(site.output, tmp_path_factory.mktemp("serve")) as server:
        yield server


@pytest.fixture(scope="module")
def recommender(site):
    return Recommender.load(site.output)


def assert_holds(reply, table):
    assert (reply.status_code, reply.headers["mccr-run"], reply.json()["run"]) == (200, "first", "first")
    assert len(table) and reply.json()["items"] == [pytest.approx(row, abs=1e-4) for row in table.to_pylist()]


@pytest.mark.parametrize("user", [*ODD_USERS.values(), "a stranger"])
def test_any_id_gets_its_list(server, recommender, user):
    expected = recommender.recommend(user)
    assert set(expected["source"].to_pylist()) == {"fallback" if user == "a stranger" else "model"}
    assert_holds(server.list_of(user), expected)
    assert_holds(server.list_of(user, n=15, list="capped"), recommender.recommend(user, 15, list_name="capped"))


@pytest.mark.parametrize("item", ODD_ITEMS.values())
def test_any_id_gets_its_similar_items(server, recommender, item):
    assert_holds(server.ask(f"/items/{quote(item, safe='')}/similar?n=3"), recommender.similar(item, 3))


def test_ids_in_a_query_are_repeated_or_separated_by_commas(server, recommender):
    page = [*ODD_ITEMS.values(), "i5", "i6", "i7"]
    found = server.list_of("nobody", candidates=[*ODD_ITEMS.values(), "i5,i6,i7"], exclude="i5,i6")
    assert_holds(found, recommender.recommend("nobody", candidates=page, exclude=["i5", "i6"]))
    assert len(found.json()["items"]) == 3


@pytest.mark.parametrize(
    "history",
    [[], ["i5", "i6"], {"i5": 5, "i6": 1}, [{"item_id": "i5", "overall": 4, "time": "2024-06-01T10:00+02:00"}]],
)
def test_a_history_gets_its_list(server, recommender, history):
    found = server.ask("/lists", "POST", json={"history": history, "n": 4, "list": "dialled", "exclude": ["i0"]})
    assert_holds(found, recommender.recommend_for(history, 4, list_name="dialled", exclude="i0"))


@pytest.mark.parametrize("token", [None, "wrong", TOKEN[:-1], "é"])
def test_only_the_probes_do_without_the_right_token(server, token):
    for path in ("/users/u5/list", "/items/i5/similar", "/lists", "/metrics", "/openapi.json", "/nowhere"):
        reply = server.ask(path, "POST" if path == "/lists" else "GET", token)
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    for path in ("/healthz", "/readyz"):
        assert server.ask(path, token=token).json() == {"run": "first", "following": True}


@pytest.mark.parametrize(
    ("asked", "status", "cause"),
    [
        ("/users/u5/list?n=0", 422, "query.n"),
        ("/users/u5/list?n=2.5", 422, "query.n"),
        ("/users/u5/list?n=1001", 422, "1000"),
        ("/users/u5/list?exclude[]=i5", 422, "query.exclude[]: The route takes nothing of this name"),
        ("/users/u5/list?list_name=capped", 422, "query.list_name"),
        ("/items/i5/similar?exclude=i6", 422, "query.exclude"),
        ("/items/i5/similar?n=0", 422, "query.n"),
        ("/users/u5/list?list=ales", 404, "no list ales"),
        ("/users/u5/list?exclude=" + "," * 10_000, 400, "10,000"),
        ("/items/nothing/similar", 404, "no item 'nothing'"),
        ("/nowhere", 404, "Not Found"),
        ("/lists", 405, "Not Allowed"),
        ({}, 422, "history"),
        ({"history": [], "lenght": 3}, 422, "lenght"),
        ({"history": [], "n": None}, 422, "body.n"),
        ({"history": ["i5"] * 10_001}, 422, "10000"),
        ({"history": {"i5": 11}}, 400, "from 1 to 5"),
        ({"history": ["i5", ["i6"]]}, 400, "no id"),
        ({"history": ["\ud800"]}, 400, "Unicode"),
        ({"history": [{"item_id": "i5", "user_id": user} for user in "ab"]}, 400, "one user's"),
        (b'{"history": [', 422, "not valid JSON at character 14"),
    ],
    ids=lambda value: f"{value!a:.30}",
)
def test_a_bad_request_gets_its_cause(server, asked, status, cause):
    if isinstance(asked, str):
        reply = server.ask(asked)
    else:
        body = asked if isinstance(asked, bytes) else json.dumps(asked)
        reply = server.ask("/lists", "POST", data=body, headers={"Content-Type": "application/json"})
    assert (reply.status_code, reply.json()["run"]) == (status, "first") and cause in reply.json()["detail"]


def test_a_history_comes_with_its_arguments_in_a_json_body(server):
    assert "query.exclude" in server.ask("/lists?exclude=i6", "POST", json={"history": ["i5"]}).json()["detail"]
    for headers in ({}, {"Content-Type": "application/x-www-form-urlencoded"}):
        reply = server.ask("/lists", "POST", data='{"history": []}', headers=headers)
        assert reply.status_code == 422 and "Content-Type: application/json" in reply.json()["detail"]


def test_an_empty_name_is_the_main_list(server, recommender):
    assert_holds(server.list_of("u5", list=""), recommender.recommend("u5"))
    assert_holds(server.ask("/lists", "POST", json={"history": [], "list": ""}), recommender.recommend_for([]))


def test_a_large_body_is_refused_whether_or_not_it_says_its_size(server):
    for body in (bytes((1 << 20) + 1), iter([bytes(1 << 20), b"0"])):
        assert server.ask("/lists", "POST", data=body).status_code == 413


def test_headers_that_go_on_and_on_are_refused(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"GET /readyz HTTP/1.1\r\nCookie: ".ljust((1 << 16) + 1, b"a"))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_the_metrics_and_routes_are_those_of_the_docs_and_hold_no_id(server):
    server.list_of("u5"), server.ask("/users/u5")
    text, page = server.ask("/metrics").text, (DOCS / "serving.md").read_text()
    families = {one.name: one.samples for one in text_string_to_metric_families(text) if one.name.startswith("mccr_")}
    assert all(f"`{name.removesuffix('_created')}`" in page for name in families)
    assert 0 < families["mccr_serve_run_age_seconds"][0].value < 86_400
    routes = set(server.ask("/openapi.json").json()["paths"])
    labels = {sample.labels["route"] for sample in families["mccr_serve_request_seconds"]}
    assert {"/users/{id}/list", "other"} <= labels <= {*routes, "other", "/openapi.json"}
    assert all(route in page for route in routes) and "u5" not in text + server.log.read_text()


def test_a_port_that_is_taken_is_a_clear_error(server, site, command):
    code, _, error = command("serve", site.output, "--port", server.port)
    assert code == 2 and f"Port {server.port} of 127.0.0.1 cannot be used" in error


def test_sigterm_lets_a_request_that_has_begun_finish(server):
    """This ends the module's server, so it comes last of those that use it."""
    body = b'{"history": ["i5"]}'
    head = f"POST /lists HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {TOKEN}\r\nExpect: 100-continue\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection, connection.makefile("rb") as replies:
        connection.sendall(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        assert b"100 Continue" in replies.readline()
        server.process.terminate()
        wait_for(lambda: not answers(f"{server.url}/readyz"), "the server to stop listening")
        connection.sendall(body)
        reply = replies.read()
    assert b"200 OK" in reply and b'"rank":10' in reply and server.process.wait(60) == 0


def test_any_address_but_loopback_needs_a_token_or_a_waiver(tmp_path, monkeypatch):
    monkeypatch.delenv("MCCR_SERVE_TOKEN", raising=False)
    (file := tmp_path / "token").write_text(f"{TOKEN}\n")
    assert [required_token(host, None, False) for host in ("127.0.0.1", "::1", "localhost")] == [None] * 3
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "localhost.example.com"):
        with pytest.raises(InputError, match="need a token"):
            required_token(host, None, False)
        assert (required_token(host, file, False), required_token(host, None, True)) == (TOKEN, None)
    monkeypatch.setenv("MCCR_SERVE_TOKEN", " ")
    for given, message in (((None, False), "one word"), ((file, True), "contradicts"), ((tmp_path, False), "be read")):
        with pytest.raises(InputError, match=message):
            required_token("127.0.0.1", *given)

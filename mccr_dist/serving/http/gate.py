"""What every request passes through: the token, the name of the run on the reply, and the metrics."""

import hmac
import time
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mccr_dist.serving.following import Follower

RUN = "mccr.run"
"""The key of the scope under which a route notes the run that answered."""
_PROBES = ("/healthz", "/readyz")
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    """Labels hold a route's pattern and never its path, so no id gets into them."""

    def __init__(self, follower: Follower) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Histogram(
            "mccr_serve_request_seconds",
            "The time to answer.",
            ["route", "status"],
            registry=registry,
            buckets=_BUCKETS,
        )
        age = Gauge("mccr_serve_run_age_seconds", "The time since the served run started.", registry=registry)
        age.set_function(lambda: time.time() - follower.started)
        following = Gauge("mccr_serve_following", "1 if the last look at the output succeeded.", registry=registry)
        following.set_function(lambda: follower.problem is None)


class Gate:
    """The probes need no token, since a kubelet cannot send one from a Secret."""

    def __init__(self, app: ASGIApp, follower: Follower, metrics: Metrics, token: str | None) -> None:
        self._app, self._follower, self._metrics = app, follower, metrics
        self._token = None if token is None else token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500
        admitted = self._has_token(scope) or scope["path"] in _PROBES

        async def reply(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, run = message["status"], scope.get(RUN, self._follower.run.id)
                message["headers"] = [*message["headers"], *[(b"mccr-run", quote(run).encode())] * admitted]
            await send(message)

        try:
            await (self._app if admitted else _unauthorised())(scope, receive, reply)
        finally:
            route = getattr(scope.get("route"), "path_format", "other")
            self._metrics.requests.labels(route, status).observe(time.perf_counter() - started)

    def _has_token(self, scope: Scope) -> bool:
        if self._token is None:
            return True
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token)


def _unauthorised() -> JSONResponse:
    detail = "The token is missing or wrong. Send it in the header `Authorization: Bearer TOKEN`."
    return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})

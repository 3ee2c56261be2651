"""The routes. Each reply comes from one run, and names it."""

import logging
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import pyarrow as pa
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from mccr_dist.errors import MccrError
from mccr_dist.serving.arguments import BadArgument, NotFound
from mccr_dist.serving.following import Follower
from mccr_dist.serving.http.gate import RUN, Gate, Metrics
from mccr_dist.serving.http.messages import (
    MOST_BODY_BYTES,
    MOST_IDS,
    Items,
    LengthQuery,
    ListQuery,
    ListRequest,
    Query,
    Refusal,
    Status,
    rows_of,
)
from mccr_dist.serving.run import ServedRun

log = logging.getLogger(__name__)


def build_app(follower: Follower, token: str | None) -> ASGIApp:
    # The pages that FastAPI would add load their scripts from other hosts.
    app = FastAPI(
        title="mccr serve",
        version=metadata.version("mccr-dist"),
        docs_url=None,
        redoc_url=None,
        max_body_size=MOST_BODY_BYTES,
    )
    app.router.responses = {"4XX": {"model": Refusal}}
    metrics = Metrics(follower)
    _add_lists(app, follower)
    _add_status(app, follower, metrics)
    _add_refusals(app, follower)
    return Gate(app, follower, metrics, token)


def _add_lists(app: FastAPI, follower: Follower) -> None:
    def reply(run: ServedRun, request: Request, call: Callable[[ServedRun], pa.Table]) -> Response:
        request.scope[RUN] = run.id
        return _json({"run": run.id, "items": rows_of(call(run))})

    @app.get("/users/{id:path}/list", response_model=Items, openapi_extra={"parameters": ListQuery.parameters()})
    async def user_list(request: Request) -> Response:
        """A user's list. An unknown user gets the fallback list."""
        user, query = request.path_params["id"], ListQuery.of(request.query_params)
        name = query.list_name or None

        def call(run: ServedRun) -> pa.Table:
            candidates, exclude = _split(run, query.candidates), _split(run, query.exclude)
            return run.recommend([user], query.n, "fallback", name, candidates, exclude)

        # A list that is at hand takes less time than the way to a thread and back.
        run, plain = follower.run, query.exclude is None and query.candidates is None
        if plain and (found := run.at_hand(user, query.n, name)) is not None:
            return reply(run, request, lambda _: found)
        return await run_in_threadpool(follower.answer, reply, request, call)

    @app.get("/items/{id:path}/similar", response_model=Items, openapi_extra={"parameters": LengthQuery.parameters()})
    def similar_items(request: Request) -> Response:
        """The items most like one item."""
        item, query = request.path_params["id"], LengthQuery.of(request.query_params)
        return follower.answer(reply, request, lambda run: run.similar([item], query.n))

    @app.post("/lists", response_model=Items)
    def history_list(request: Request, body: ListRequest) -> Response:
        """The list for a history that the model has not seen, such as a visitor's."""
        Query.of(request.query_params)  # the body holds every argument
        asked = body.history, body.n, body.list_name or None, body.candidates, body.exclude
        return follower.answer(reply, request, lambda run: run.recommend_for(*asked, one_user=True))


def _split(run: ServedRun, values: list[str] | None) -> list[str] | None:
    """Commas separate ids, except in a value that is itself an item's id."""
    if values is None:
        return None
    places = run.stored.item_places(values)
    ids = [one for value, at in zip(values, places, strict=True) for one in (value.split(",") if at < 0 else [value])]
    if len(ids) > MOST_IDS:
        raise BadArgument(f"exclude and candidates may each hold at most {MOST_IDS:,} ids.")
    return ids


def _add_status(app: FastAPI, follower: Follower, metrics: Metrics) -> None:
    @app.get("/healthz")
    @app.get("/readyz")
    async def status(request: Request) -> Status:
        """The server listens only once a run is loaded, and stays ready on that run while storage is away."""
        run = request.scope[RUN] = follower.run.id
        return Status(run=run, following=follower.problem is None)

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """Metrics in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _add_refusals(app: FastAPI, follower: Follower) -> None:
    def refusal(request: Request, status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
        run = request.scope.setdefault(RUN, follower.run.id)
        return _json({"detail": detail.encode(errors="replace").decode(), "run": run}, status, headers)

    @app.exception_handler(HTTPException)
    async def of_http(request: Request, error: HTTPException) -> Response:
        return refusal(request, error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def of_validation(request: Request, error: RequestValidationError) -> Response:
        if isinstance(error.body, bytes):
            return refusal(request, 422, "The body must be JSON, with the header `Content-Type: application/json`.")
        return refusal(request, 422, " ".join(map(_cause, error.errors()[:3])))

    @app.exception_handler(MccrError)
    async def of_the_run(request: Request, error: MccrError) -> Response:
        if isinstance(error, BadArgument):
            return refusal(request, 404 if isinstance(error, NotFound) else 400, str(error))
        log.warning("a request failed: %s", error)
        return refusal(request, 503, "The run's files cannot be read just now. The server's log says why.")


def _cause(error: Mapping[str, Any]) -> str:
    if error["type"] == "json_invalid":
        return f"The body is not valid JSON at character {error['loc'][1] + 1:,} ({error['ctx']['error']})."
    message = "The route takes nothing of this name" if error["type"] == "extra_forbidden" else error["msg"]
    return f"{'.'.join(map(str, error['loc'])):.100}: {message}."


def _json(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")

"""What `--json` prints for a run: one object with the same keys, however the run ended."""

import errno
import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand

from mccr_dist.errors import HeldBack, InputError, MccrError

if TYPE_CHECKING:
    from mccr_dist.pipeline.driver import RunResult


class JobCommand(TyperCommand):
    """Prints the object for a command line that cannot be parsed, too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            if as_json:
                print_failure(InputError(error.format_message()))
            raise


def print_success(result: "RunResult", published: bool) -> None:
    from mccr_dist.store import Location
    from mccr_dist.store.runs import RunFolder

    run = RunFolder(Location(result.output), result.run_id)
    print(json.dumps(_described(run, result.metrics) | {"published": published}))


def print_failure(error: BaseException) -> None:
    run, metrics = getattr(error, "run", None), dict[str, Any]()
    if run and isinstance(error, HeldBack):
        with suppress(MccrError):
            metrics = run.metrics() or {}
    code, message = 130 if isinstance(error, KeyboardInterrupt) else 1, repr(error)
    if isinstance(error, MccrError):
        code, message = error.exit_code, str(error)
    elif isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
        code = InputError.exit_code
    print(json.dumps(_described(run, metrics) | {"exit_code": code, "error": message}))


def _described(run: Any, metrics: dict[str, Any]) -> dict[str, Any]:
    """`run` is a `RunFolder`, or None where the command failed before it had one."""
    paths = {"output": run.output.uri, "run": run.root.uri} if run else {}
    if metrics:
        paths["metrics"] = (run / "metrics.json").uri
    if "lists" in metrics:
        paths["topn"] = run.list_folder().uri
        paths["lists"] = {name: run.list_folder(name).uri for name in metrics["lists"].get("named", ())}
    if "checks" in metrics:
        paths["report"] = (run / "report.html").uri
    outcomes = metrics.get("outcomes")
    figures = {
        **{key: metrics.get("input", {}).get(key) for key in ("ratings", "users", "items")},
        "listed_users": metrics.get("lists", {}).get("users"),
        "validation": metrics.get("validation", {}).get("systems", {}).get("model"),
        "outcomes": outcomes and {key: value for key, value in outcomes.items() if key != "nights"},
        "seconds": metrics.get("seconds"),
    }
    return {
        "run": run and run.id,
        "published": False,
        "exit_code": 0,
        "error": None,
        "failed_checks": [name for name, check in metrics.get("checks", {}).items() if check["passed"] is False],
        "paths": paths,
        "figures": figures,
    }

"""`latest.json`: moving it forward, moving it back, and removing the runs that it no longer needs."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

from mccr_dist.errors import DamagedFile, HeldBack, InputError
from mccr_dist.store.formats import FORMAT, checked_manifest
from mccr_dist.store.lease import ABANDONED_SECONDS, state_of
from mccr_dist.store.location import Location, to_json
from mccr_dist.store.runs import RunFolder, all_runs, now

Pointer = dict[str, Any]
_REMEMBERED = 30


def read_pointer(output: Location) -> Pointer | None:
    """The content of `latest.json`. Raises DamagedFile where it is cut short, and InputError where it is not ours."""
    location = output / "latest.json"
    try:
        return _parsed(location.read_bytes(), location)
    except FileNotFoundError:
        return None


def _parsed(content: bytes, location: Location) -> Pointer:
    try:
        pointer = json.loads(content)
    except ValueError as error:
        raise DamagedFile(f"{location} is not valid JSON. `mccr rollback OUTPUT --to ID` writes it anew.") from error
    with suppress(DamagedFile):
        if {"run", "started", "history"} <= checked_manifest(pointer, location).keys():
            return pointer
    raise InputError(f"{location} was not written by mccr-dist. Move it away, or give another output.")


def published(output: Location) -> RunFolder | None:
    pointer = read_pointer(output)
    return RunFolder(output, pointer["run"]) if pointer else None


def require_published(output: Location) -> RunFolder:
    run = published(output)
    if run is None:
        raise InputError(f"{output} has no published run (no latest.json). Check the path, or run `mccr run` first.")
    return run


def require_not_older(run: RunFolder, started: str, current: Pointer | None) -> None:
    if current and current["started"] > started:
        raise HeldBack(
            f"Run {run.id} was not published, because {current['run']} started later and is published. "
            f"To replace it all the same, use `mccr rollback {run.output} --to {run.id}`."
        )


def publish(run: RunFolder) -> None:
    """Point at a run, unless one that started later is published."""

    def history(current: Pointer | None, started: str) -> list[str]:
        require_not_older(run, started, current)
        return [current["run"], *current["history"]] if current else []

    _point(run, history)


def rollback(output: Location, to: str | None = None) -> RunFolder:
    """Point at a given run, or at the one that was published before. Repeating it goes further back."""
    if to is None:
        require_published(output)
        earlier = (read_pointer(output) or {})["history"]
        to = next((name for name in earlier if RunFolder(output, name).lists_manifest()), None)
        if to is None:
            raise InputError(f"No earlier published run is left in {output}. See `mccr runs`, and name one with --to.")

    def history(current: Pointer | None, started: str) -> list[str]:
        names = [current["run"], *current["history"]] if current else []
        return names[names.index(to) + 1 :] if to in names else names

    run = RunFolder(output, to)
    replaced = _point(run, history)
    if run.lists_manifest() is None:  # see `_withdraw`
        if replaced:
            _point(RunFolder(output, replaced["run"]), lambda current, started: replaced["history"])
        raise InputError(f"Retention has just removed run {to}, so nothing was rolled back. See `mccr runs {output}`.")
    return run


def _point(run: RunFolder, history: Callable[[Pointer | None, str], list[str]]) -> Pointer | None:
    """Returns the pointer to another run that this replaced."""
    record, lists = run.record(), run.lists_manifest()
    if record is None or lists is None:
        raise InputError(f"{run.output} has no run {run.id} with finished lists. See `mccr runs {run.output}`.")
    for name, size in lists["files"].items():
        if not (file := run / f"topn/{name}").exists() or file.size() != size:
            raise DamagedFile(f"{file} is missing or cut short, so run {run.id} cannot be published. Use another run.")
    location, replaced = run.output / "latest.json", None

    def change(content: bytes | None) -> bytes:
        nonlocal replaced
        try:
            current = _parsed(content, location) if content else None
        except DamagedFile:
            current = None  # unreadable, so there is nothing to keep
        if current and current["run"] != run.id:  # a write whose answer was lost is repeated, and finds itself
            replaced = current
        earlier = [name for name in history(current, record["started"]) if name != run.id]
        pointer = {"format": FORMAT, "run": run.id, "topn": f"runs/{run.id}/topn", "started": record["started"]}
        users = lists["users"] - lists.get("without_items", 0)
        counts = {"top_n": lists["top_n"], "users": users, "rows": lists["rows"]}
        return to_json(pointer | {"published": now(), **counts, "history": earlier[:_REMEMBERED]})

    location.update(change)
    return replaced


def remove_old_runs(output: Location, keep: int, files: str) -> list[str]:
    """Keep the newest runs, the published one, the one before it and those in progress. Returns the ids removed."""
    removed = []
    for run in all_runs(output)[:-keep]:
        pointer = read_pointer(output)
        needed = [pointer["run"], *pointer["history"][:1]] if pointer else []
        if run.id not in needed and state_of(run, ABANDONED_SECONDS) != "running" and _withdraw(run):
            run.remove(files)
            removed.append(run.id)
    return removed


def _withdraw(run: RunFolder) -> bool:
    """Remove the manifest of a run's lists, unless a rollback has just published them.

    This removes it and then reads the pointer; a rollback moves the pointer and then looks for it. So one of the two
    always sees the other.
    """
    manifest = run / "topn/_manifest.json"
    try:
        content = manifest.read_bytes()
    except FileNotFoundError:
        return True
    manifest.remove()
    if published(run.output) == run:
        manifest.write_bytes(content)
        return False
    return True


def published_time(output: Location) -> float | None:
    """When `latest.json` was last moved, in Unix seconds."""
    pointer = read_pointer(output)
    return datetime.fromisoformat(pointer["published"]).timestamp() if pointer else None

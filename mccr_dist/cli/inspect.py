"""`mccr inspect`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from mccr_dist.cli.options import Items
from mccr_dist.errors import InputError

_MANY_REPEATS = 0.1


def inspect(
    uri: Annotated[str | None, typer.Argument(metavar="[URI]", help="A file, folder or glob of ratings.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    job_file: Annotated[
        str | None, typer.Option("--job", metavar="JOB.yaml", help="Read as this job file would.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a key, such as input.columns.user=2.")
    ] = None,
    write_job: Annotated[
        Path | None, typer.Option(metavar="JOB.yaml", help="Write a starter job file that reads the input this way.")
    ] = None,
    items: Items = None,
) -> None:
    """Show how ratings and a catalogue will be read: format, columns, scales, counts and warnings."""
    _keep_pandas_out()
    from mccr_dist.config.loading import load_job, parse_overrides
    from mccr_dist.ratings import open_catalogue, plan_read, read_item_names, read_ratings, starter_job
    from mccr_dist.store import Location, list_inputs

    named = {key: value for key, value in (("input.uri", uri), ("items.uri", items)) if value}
    job = load_job(job_file, parse_overrides(settings or []) | named)
    if not job.input.uri:
        raise InputError("No ratings are named. Give a file, a folder or a glob, or --job with a job file.")
    files = list_inputs(Location.of(job.input.uri, job.storage))
    sheet, reading, starter = None, job.input, None
    if job.items.uri:
        sheet, reading = open_catalogue(Location.of(job.items.uri, job.storage), plan_read(files, job.input))
    events = list_inputs(Location.of(job.input.events.uri, job.storage)) if job.input.events.uri else []
    ratings = read_ratings(files, reading, needs_time=job.split.kind in ("time", "last"), check=False, events=events)
    summary = ratings.summary(read_item_names(job.input, job.storage, ratings.plan))
    if summary["repeat_share"] >= _MANY_REPEATS and not job.lists.repeats:
        summary["warnings"].append(
            f"{summary['repeat_share']:.0%} of the rows are repeats, and no list holds what its user already has. "
            "If users should be offered those again, set lists.repeats to true."
        )
    try:
        if sheet:
            from mccr_dist.cli.inspect_items import with_catalogue

            summary = with_catalogue(summary, ratings, sheet, job)
            columns = {role: summary["catalogue"][role] or "none" for role in ("item", "name")}
            starter = job.items.model_dump(mode="json", exclude_defaults=True) | {"columns": columns}
    finally:  # the ratings are shown also where the catalogue is refused
        typer.echo(json.dumps(summary, indent=1) if as_json else "\n".join(_lines(summary)))
    ratings.check()
    if write_job:
        _write_new(write_job, starter_job(ratings.plan, ratings.scales, job.storage, starter))
        typer.echo(f"Wrote {write_job}. Next: mccr run {write_job}", err=True)


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _keep_pandas_out() -> None:
    """Arrow imports pandas, if it can, when it first converts a value. That takes longer than reading a small file."""
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([0])  # Arrow remembers the answer
    finally:
        sys.meta_path.remove(finder)


def _write_new(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Give --write-job a new file.") from error


def _format(summary: dict[str, Any]) -> list[Any]:
    about = [summary["format"], summary["compression"], summary["encoding"]]
    if "delimiter" in summary:
        about += [f"delimiter {summary['delimiter']!r}", None if summary["header"] else "no header"]
    return about


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    about = _format(summary)
    about += [summary["layout"] and f"{summary['layout']} layout", summary["files"] > 1 and f"{summary['files']} files"]
    columns, events = summary["columns"], summary.get("events", {})
    counts = ", ".join(f"{summary[key]:,} {key}" for key in ("duplicates", "rejected", "dropped"))
    yield from _aligned(
        [
            ("Format", ", ".join(filter(None, about))),
            ("Rows", f"{summary['rows']:,}: {summary['ratings']:,} ratings, {counts}"),
            ("Users", f"{summary['users']:,} in {columns['user']}"),
            ("Items", f"{summary['items']:,} in {columns['item']}, {summary['named_items']:,} with a name"),
            (
                "Time",
                f"{' to '.join(summary['time_range'] or ['unknown'])} in {columns['time']}"
                if columns["time"]
                else "none",
            ),
            *[("Events", ", ".join(f"{role} in {name}" for role, name in events.items()))] * bool(events),
            *[("Repeats", f"{summary['repeat_share']:.1%} of the rows")] * (summary["repeat_share"] >= 0.001),
            *(("Not read", f"{name}: {reason}") for name, reason in summary["ignored"].items()),
        ]
    )
    yield ""
    sources = {"overall": columns["overall"] or "none"} | summary["criteria"]
    yield from _aligned(
        [("View", "Column", "Scale", "From", "Liked from", "Rated", "Liked")]
        + [
            (
                view,
                sources[view],
                f"{scale['low']:g} to {scale['high']:g}",
                scale["source"],
                f"{scale['threshold']:g}",
                f"{summary['rated'][view]:,}",
                f"{summary['liked'][view]:,}",
            )
            for view, scale in summary["scales"].items()
        ]
    )
    if "kinds" in summary:
        yield from _kind_lines(summary["kinds"], summary["overlap"])
    if "catalogue" in summary:
        yield from _catalogue_lines(summary["catalogue"], summary["items"])
    if summary["rejected"] or summary["warnings"]:
        yield ""
    for reject in summary["first_rejects"]:
        yield "Rejected {source}:{position}: {reason}".format(**reject)
    if more := summary["rejected"] - len(summary["first_rejects"]):
        yield f"... and {more:,} more"
    for warning in summary["warnings"]:
        yield f"Warning: {warning}"


def _kind_lines(kinds: dict[str, dict[str, int]], overlap: dict[str, dict[str, int]]) -> Iterator[str]:
    yield ""
    yield from _aligned(
        [("Kind", "Rows", "Users", "Items")]
        + [(repr(kind[:60]), *(f"{count:,}" for count in counts.values())) for kind, counts in kinds.items()]
    )
    for side, found in overlap.items():
        if found["ratings"]:
            yield f"{found['both']:,} of the {found['ratings']:,} {side} with ratings have events too."


def _catalogue_lines(found: dict[str, Any], rated: int) -> Iterator[str]:
    yield ""
    yield from _aligned(
        [
            ("Catalogue", f"{', '.join(filter(None, _format(found)))}, {found['items']:,} items"),
            ("Covers", f"{found['covered']:,} of the {rated:,} rated items ({found['coverage']:.1%})"),
        ]
    )
    yield ""
    yield from _aligned(
        [("Column", "Use", "Items", "Values", "Such as")]
        + [
            (one["column"], one["use"], f"{one['items']:,}", f"{one['values']:,}", ", ".join(map(repr, one["samples"])))
            for one in found["columns"]
        ]
    )


def _aligned(rows: list[tuple[str, ...]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()

"""Taking the items that are denied today out of an earlier run's lists, so that a rollback brings none back.

Every step replaces one file whole and can be repeated. A list's candidates go last, since they say what is left to do.
"""

import logging
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns
from mccr_dist.config import Job
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import DamagedFile, InputError
from mccr_dist.operations.manifests import recount
from mccr_dist.ratings import read_ids
from mccr_dist.store import Location
from mccr_dist.store.formats import (
    read_arrays,
    read_manifest,
    read_table,
    write_arrays,
    write_lists,
    write_manifest,
    write_table,
)
from mccr_dist.store.id_types import as_text
from mccr_dist.store.jobs import stored_job
from mccr_dist.store.lease import ERASER, leased
from mccr_dist.store.publishing import last_pointer, published_names
from mccr_dist.store.runs import RunFolder, all_runs

_CANDIDATES = "candidates.safetensors"
# Rows cannot be put back, and a deny file that takes more than this share may be the very fault that is being undone.
_MOST_ROWS = 0.5

log = logging.getLogger(__name__)


class MostlyDenied(InputError):
    """The deny list would take most of a run's lists."""


def remove_denied(run: RunFolder) -> None:
    """Obey the deny files, as they are now, of the newest run's job, the published run's and this run's own.

    Raises:
        MostlyDenied: That would take most rows of a list. Nothing was changed.
        DamagedFile: A file that may hold a denied item cannot be read.
    """
    pointed = [RunFolder(run.output, name) for name in published_names(last_pointer(run.output))[:1]]
    jobs = {}
    for one in (*all_runs(run.output)[-1:], *pointed, run):
        with suppress(DamagedFile, InputError):
            jobs[one] = stored_job(one)
    names = (None, *(run.lists_manifest() or {}).get("named", ()))
    todo = {}
    for name in names:
        denied = pa.concat_arrays([_none(), *(_denied_by(one, job, name) for one, job in jobs.items())])
        if len(denied) and _candidates(run, name, denied)[1].any():
            _require_most_to_stay(run, name, denied)
            todo[name] = denied
    if todo:
        with leased(run, ERASER):
            for name, denied in todo.items():
                _remove(run, name, denied)


def _none() -> pa.Array:
    return pa.array([], pa.string())


def _denied_by(run: RunFolder, job: Job, name: str | None) -> pa.Array:
    name = name if name in job.named_lists else None
    lists = job.for_list(name).lists
    if lists.deny_items is None:
        return _none()
    storage = run.output.settings if run.output.is_s3 else job.storage
    try:
        return read_ids(Location.of(lists.deny_items, storage), columns.ITEM)
    except InputError as error:
        log.warning("the deny file of run %s cannot be read, so it may have changed unseen: %s", run.id, error)
    if lists.allow_items or lists.require:  # what the run left out was then not all denied
        return _none()
    with suppress(DamagedFile):
        graph = GraphStore(run / "graph")
        left_out = np.setdiff1d(np.arange(graph.info.items), read_arrays(run.list_file(name, _CANDIDATES))["items"])
        return graph.items[columns.ITEM].take(left_out).combine_chunks()
    return _none()


def _candidates(run: RunFolder, name: str | None, denied: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The items that a list may hold, and which of them are denied."""
    items = read_arrays(run.list_file(name, _CANDIDATES))["items"]
    return items, _among(GraphStore(run / "graph").items[columns.ITEM], denied)[items]


def _among(ids: pa.ChunkedArray, denied: pa.Array) -> np.ndarray:
    return pc.is_in(as_text(ids), denied).to_numpy(zero_copy_only=False)


def _parts(run: RunFolder, folder: Location) -> list[Location]:
    files = [folder / name for name in (read_manifest(folder / "_manifest.json") or {}).get("files", ())]
    if linked := next((file for file in files if not run.owns(file)), None):
        raise InputError(f"{linked} lies behind a link, so run {run.id} cannot be published. Copy the run in instead.")
    return files


def _require_most_to_stay(run: RunFolder, name: str | None, denied: pa.Array) -> None:
    rows = lost = 0
    for file in _parts(run, run.list_folder(name)):
        marks = _among(read_table(file, [columns.ITEM])[columns.ITEM], denied)
        rows, lost = rows + len(marks), lost + marks.sum()
    if lost > _MOST_ROWS * rows:
        raise MostlyDenied(
            f"Today's deny list would take {lost / rows:.0%} of the rows out of run {run.id}'s {name or 'main'} list, "
            "so nothing was rolled back. If the deny file is wrong, correct it or add --keep-denied. If it is right, "
            "make new lists with `mccr refresh`."
        )


def _remove(run: RunFolder, name: str | None, denied: pa.Array) -> None:
    folder = run.list_folder(name)
    rows = sum(_remove_rows(file, columns.ITEM, denied, write_lists) for file in _parts(run, folder))
    recount(folder, changed=True, same_users=True)
    _remove_rows(run.list_file(name, "fallback.parquet"), columns.ITEM, denied, write_table)
    if name is None and (similar := _parts(run, run / "similar")):
        for file in similar:
            _remove_rows(file, columns.SIMILAR_ITEM, denied, write_table)
        manifest = read_manifest(run / "similar/_manifest.json") or {}
        write_manifest(run / "similar/_manifest.json", manifest | {"files": {one.name: one.size() for one in similar}})
    items, marks = _candidates(run, name, denied)
    write_arrays(run.list_file(name, _CANDIDATES), {"items": items[~marks]})
    if rows:
        log.warning("%s rows of denied items were taken out of %s; `mccr refresh` fills the lists", f"{rows:,}", folder)


def _remove_rows(file: Location, column: str, denied: pa.Array, write: Callable[[Location, pa.Table], None]) -> int:
    """Later rows move up. Returns how many were removed."""
    table = read_table(file)
    if not (marks := _among(table[column], denied)).any():
        return 0
    ranks, removed = table[columns.RANK].to_numpy(), np.append(0, np.cumsum(marks))
    above = removed[:-1] - removed[np.arange(len(ranks)) - ranks + 1]
    moved = pa.array(ranks - above, table[columns.RANK].type)
    write(file, table.set_column(table.column_names.index(columns.RANK), columns.RANK, moved).filter(~marks))
    return int(marks.sum())

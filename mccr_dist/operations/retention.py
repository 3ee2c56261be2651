"""Removing the runs that `latest.json` no longer needs."""

from mccr_dist.store import Location
from mccr_dist.store.lease import ABANDONED_SECONDS, DRIVER, ERASER, state_of
from mccr_dist.store.publishing import published_names, read_pointer, withdraw
from mccr_dist.store.runs import RunFolder, all_runs


def remove_old_runs(output: Location, keep: int, files: str) -> list[str]:
    """Keep the newest runs, the published one, the one before it and those in progress. Returns the ids removed."""
    removed = []
    for run in all_runs(output)[:-keep]:
        if not (names := published_names(read_pointer(output))):
            break
        before = next((name for name in names[1:] if RunFolder(output, name).list_folders()), None)
        busy = any(state_of(run, ABANDONED_SECONDS, lease) == "running" for lease in (DRIVER, ERASER))
        if run.id not in (names[0], before) and not busy and run.owns(run.root) and withdraw(run):
            run.remove(files)
            removed.append(run.id)
    return removed

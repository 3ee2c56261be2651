"""Forgetting users: erasing them from every kept run, and keeping them out of the runs to come."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mccr_dist.config.storage import StorageSettings
from mccr_dist.data.ids import hash_ids
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import DamagedFile, InputError, MccrError, RunTaken
from mccr_dist.operations.erasing import erase_forgotten
from mccr_dist.store import Location
from mccr_dist.store.forgotten import Forgotten
from mccr_dist.store.id_types import id_type, spell_ids
from mccr_dist.store.lease import state_of
from mccr_dist.store.publishing import require_publishable
from mccr_dist.store.runs import RunFolder


@dataclass(frozen=True)
class ForgetResult:
    """What `forget` did.

    Attributes:
        runs: The ids of the runs that are now free of the users.
        erased: The users whose ratings it found and erased.
        not_found: The others, who were erased before or never had a rating. Later runs leave them out too.
    """

    runs: list[str]
    erased: list[str]
    not_found: list[str]


def forget(output: str | os.PathLike[str], users: Iterable[Any], *, endpoint_url: str | None = None) -> ForgetResult:
    """Erase users from every run of an output, and keep them out of later runs. It is safe to interrupt and repeat.

    Args:
        output: A job's output folder, local or `s3://`.
        users: One user id, or several. They are compared as text.
        endpoint_url: A custom S3 endpoint.

    Returns:
        The runs that were dealt with, and which of the users they held.

    Raises:
        InputError: No user is given, or the folder holds no run.
        MccrError: A run is in progress, damaged or behind a link. The other runs are done; repeat the call for it.
    """
    location = Location.of(output, StorageSettings(endpoint_url=endpoint_url))
    require_publishable(location)
    if not (runs := _kept_runs(location)):
        raise InputError(f"{location} holds no run. Give the folder that was a job's --output.")
    given = [users] if isinstance(users, str | bytes) or not isinstance(users, Iterable) else users
    ids = list(dict.fromkeys(spell_ids(given, _user_type(runs))))
    if not ids or not all(one.strip() for one in ids):
        raise InputError("Give the users to forget, each with an id that is not empty.")
    Forgotten.add(location, hash_ids(pa.array(ids)).tolist())

    done, found, problems = [], set[str](), []
    for run in _kept_runs(location):
        if not run.owns(run.root):
            problems.append(f"{run.root} is a link, which is not followed. Copy the run in, or remove the link.")
        elif state_of(run) == "running":
            problems.append(f"Run {run.id} is in progress, and will not publish them. Repeat this when it has ended.")
        else:
            try:
                found |= erase_forgotten(run)
                done.append(run.id)
            except (DamagedFile, RunTaken) as error:
                problems.append(str(error))
    if problems:
        raise MccrError(
            f"The users are erased from {len(done)} of {len(done) + len(problems)} runs. {' '.join(problems)}"
        )
    return ForgetResult(done, [one for one in ids if one in found], [one for one in ids if one not in found])


def _kept_runs(output: Location) -> list[RunFolder]:
    """Also renamed copies and runs whose record is damaged. A link to another run of the output is only a name."""
    runs = [RunFolder(output, name) for name in (output / "runs").children()]
    folders = [run for run in runs if {"run.json", "status.json"} & set(run.root.children())]
    inside = os.path.realpath((output / "runs").uri) + "/"
    return [run for run in folders if run.owns(run.root) or not os.path.realpath(run.root.uri).startswith(inside)]


def _user_type(runs: list[RunFolder]) -> pa.DataType:
    for run in reversed(runs):
        with suppress(DamagedFile):
            return id_type(GraphStore(run / "graph").info.user_type)
    return pa.string()

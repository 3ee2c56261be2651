"""An output folder and the runs in it."""

import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from mccr_dist.errors import DamagedFile, InputError
from mccr_dist.store.formats import read_manifest
from mccr_dist.store.location import Location

# Verbose patterns of what the prepare and the recommend stage write, which is all that can name a user.
GRAPH_FILES = r"""rejected/part-[\d-]+\.parquet | scratch/[a-z]+-[\d-]+\.parquet
    | graph/(manifest\.json | (items|catalogue|categories)\.parquet | users-\d+\.parquet
        | [a-z]+(-\d+)?\.safetensors)"""
LIST_FILES = r"""(topn | similar | lists/[\w-]+)/(part-\d+\.parquet | _manifest\.json)
    | (lists/[\w-]+/_)?(fallback\.parquet | candidates\.safetensors)"""
# What a run writes outside any stage, and writes that were cut off.
PARTIAL_FILES = r"(.*/)?\..*\.[0-9a-f]{8}\.partial"
_OWN_FILES = rf"""(run|status|published|erasing|erased)\.json | job\.yaml | \.(status|erasing)\.json\.lock
    | {PARTIAL_FILES}"""


def now() -> str:
    """The time in UTC, spelled so that later sorts after earlier."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


@dataclass(frozen=True)
class RunFolder:
    output: Location
    id: str

    def __post_init__(self) -> None:
        if self.id in ("", ".", "..") or "/" in self.id or "\0" in self.id:
            raise InputError(f"{self.id!r} is not a run id. Give one as `mccr runs {self.output}` prints it.")

    @property
    def root(self) -> Location:
        return self.output / "runs" / self.id

    def __truediv__(self, name: str) -> Location:
        return self.root / name

    def owns(self, file: Location) -> bool:
        """Whether a file is really in this run's folder, and not reached through a link to somewhere else."""
        return file.is_inside(self.output / "runs")

    def list_folders(self) -> list[Location]:
        """The finished folders of users' lists. Each holds a `_manifest.json` and a file for each shard."""
        folders = [self.list_folder(name) for name in (None, *(self / "lists").children())]
        return (
            [folder for folder in folders if (folder / "_manifest.json").exists()]
            if (folders[0] / "_manifest.json").exists()
            else []
        )

    def list_folder(self, name: str | None = None) -> Location:
        """That of a named list, or of the main one."""
        return self / (f"lists/{name}" if name else "topn")

    def list_file(self, name: str | None, file: str) -> Location:
        """A list's `fallback.parquet` or `candidates.safetensors`, where a reader of its folder does not meet it."""
        return self / (f"lists/{name}/_{file}" if name else file)

    def record(self) -> dict[str, Any] | None:
        """When the run started and the input files that it pinned; None where there is no such run."""
        return read_manifest(self / "run.json")

    def lists_manifest(self, name: str | None = None) -> dict[str, Any] | None:
        return read_manifest(self.list_folder(name) / "_manifest.json")

    def metrics(self) -> dict[str, Any] | None:
        return read_manifest(self / "metrics.json")

    def remove(self, files: str, below: str = "") -> None:
        """Delete the run's files; `files` is the pattern of its stages'. The manifests go first and the record last,
        so that a removal that is cut short leaves nothing that looks whole, and is taken up again."""
        own = self.files(f"{files} | {_OWN_FILES}", below)
        for name in sorted(own, key=lambda name: (name == "run.json", not name.endswith("manifest.json"))):
            (self / name).remove()
        if self.owns(folder := self / below.rstrip("/") if below else self.root):
            folder.remove_empty_folders()

    def files(self, pattern: str, below: str = "") -> list[str]:
        """The names of the run's own files that match a verbose pattern."""
        names = filter(re.compile(pattern, re.VERBOSE).fullmatch, self.root.files())
        return [name for name in names if name.startswith(below) and self.owns(self / name)]


def all_runs(output: Location) -> list[RunFolder]:
    """The runs in an output folder, oldest first. Whatever else lies there is passed over, a run's renamed copy too."""
    started = {}
    for name in (output / "runs").children():
        try:
            record = RunFolder(output, name).record()
        except (DamagedFile, InputError):
            continue
        if record and record.get("run") == name and isinstance(record.get("started"), str):
            started[name] = record["started"]
    return [RunFolder(output, name) for name in sorted(started, key=started.__getitem__)]

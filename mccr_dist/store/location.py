"""A file or folder, wherever it is."""

import errno
import fcntl
import io
import json
import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import fsspec

from mccr_dist.config.storage import StorageSettings
from mccr_dist.errors import DamagedFile, InputError, StorageError
from mccr_dist.store.retry import s3_answer, with_retries

T = TypeVar("T")
# KEY@ or KEY:SECRET@, where the secret may hold slashes.
_CREDENTIALS = re.compile(r"[^/]*@|[^/]*:.*@")


@dataclass(frozen=True)
class Location:
    """An absolute local path or a URI. It holds no connection, so it can travel between processes.

    Every write is atomic: a reader sees the old file or the new, whole.
    """

    uri: str
    settings: StorageSettings = field(default_factory=StorageSettings)

    @classmethod
    def of(cls, uri: str | os.PathLike[str], settings: StorageSettings | None = None) -> "Location":
        """The location that a user named."""
        text = os.fspath(uri).removeprefix("file://")
        protocol, remote, rest = text.partition("://")
        if "\0" in text:
            raise InputError(f"The path {text[:80]!r} holds a NUL character. Give another path.")
        if not remote:
            text = os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111 - a link keeps its own name
        elif _CREDENTIALS.match(rest) or (protocol.startswith("http") and "?" in rest):
            raise InputError(
                f"A {protocol}:// URI must not hold credentials or a signed query, since job.yaml would keep them. "
                "Use s3://BUCKET/KEY, with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the environment."
            )
        elif protocol not in fsspec.available_protocols():
            raise InputError(f"{text} has an unknown scheme. Use a local path or s3://BUCKET/KEY.")
        return cls(text.rstrip("/") or "/", settings or StorageSettings())

    def __truediv__(self, name: str) -> "Location":
        return replace(self, uri=f"{self.uri}/{name}")

    def __str__(self) -> str:
        return self.uri

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    @property
    def is_s3(self) -> bool:
        return self.uri.startswith(("s3://", "s3a://"))

    def call(self, action: Callable[[fsspec.AbstractFileSystem, str], T]) -> T:
        """Run `action(filesystem, path)` with retries."""
        try:
            return with_retries(lambda: action(*self._filesystem()), self.uri, self.settings.retry_seconds)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise InputError(f"The path {self.uri[:200]}... is too long. Give a shorter one.") from error
            if error.errno == errno.EFBIG:
                raise StorageError(
                    f"{self} would exceed the limit on a file's size. Raise that (`ulimit -f`), then run the same "
                    "command with the same --run-id."
                ) from error
            raise

    def is_inside(self, folder: "Location") -> bool:
        """Whether this lies below the folder, with no link on the way down from there."""
        if not self.uri.startswith(f"{folder}/"):
            return False
        below = self.uri.removeprefix(folder.uri)
        return not self.is_local or os.path.realpath(self.uri) == os.path.realpath(folder.uri) + below

    def _filesystem(self) -> tuple[fsspec.AbstractFileSystem, str]:
        if self.is_local:
            return fsspec.filesystem("file"), self.uri
        try:
            if not self.is_s3:
                return fsspec.url_to_fs(self.uri)
            from mccr_dist.store.s3 import S3

            filesystem = S3(
                endpoint_url=self.settings.endpoint_url,
                use_listings_cache=False,  # a cached listing misses other writers' files
                config_kwargs={"retries": {"total_max_attempts": 1}, "read_timeout": 60},
            )
            return filesystem, self.uri.partition("://")[2]
        except ImportError as error:
            raise InputError(f"{self} needs a package that is not installed: {error}.") from error

    def exists(self) -> bool:
        try:
            self.call(lambda fs, path: fs.info(path))
        except FileNotFoundError:
            return False
        return True

    def size(self) -> int:
        return self.call(lambda fs, path: fs.size(path))

    def children(self) -> list[str]:
        """The sorted names in this folder; none if it does not exist."""
        try:
            paths = self.call(lambda fs, path: fs.ls(path, detail=False))
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def files(self) -> list[str]:
        """The sorted relative paths of all files below this folder."""
        return self.call(lambda fs, path: sorted(found[len(path) + 1 :] for found in fs.find(path) if found != path))

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return self.call(lambda fs, path: fs.cat_file(path, start=start, end=end))

    def read_json(self) -> Any:
        try:
            return json.loads(self.read_bytes())
        except ValueError as error:
            raise DamagedFile(f"{self} is not valid JSON ({error}). Restore it or remove it.") from error

    def open(self) -> BinaryIO:
        """A seekable reader whose every read is retried."""
        if self.is_local:
            return self.call(lambda _, path: Path(path).open("rb"))
        return io.BufferedReader(_RangeReader(self), buffer_size=4 << 20)

    def write_bytes(self, data: bytes) -> None:
        if self.is_local:
            self.call(lambda _, path: _write_local(Path(path), data))
        else:
            self.call(lambda fs, path: fs.pipe_file(path, data))

    def write_json(self, value: Any) -> None:
        self.write_bytes(to_json(value))

    def update(self, change: Callable[[bytes | None], bytes]) -> None:
        """Replace the content with `change(content)`, as one step among all writers.

        `change` gets None where there is no file, may be called again after a lost race, and may raise to give up.
        """
        if self.is_local:
            self.call(lambda _, path: _update_local(Path(path), change))
            return
        while not self.call(lambda fs, path: _swap_object(fs, path, change)):
            pass

    def remove(self) -> None:
        """Delete this one file, if it exists. The name is never taken for a glob."""
        with suppress(FileNotFoundError):
            self.call(lambda fs, path: fs.rm_file(path))

    def remove_empty_folders(self) -> None:
        if self.is_local:
            for folder, _, _ in os.walk(self.uri, topdown=False):
                with suppress(OSError):
                    Path(folder).rmdir()


def to_json(value: Any) -> bytes:
    return (json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n").encode()


def _make_parent(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise NotADirectoryError(path) from error


def _write_local(path: Path, data: bytes) -> None:
    _make_parent(path)
    # The leading dot hides a half-written file from Parquet readers.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    # After a power cut, a manifest must not be there without the files that were renamed before it.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _update_local(path: Path, change: Callable[[bytes | None], bytes]) -> None:
    _make_parent(path)
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _write_local(path, change(path.read_bytes() if path.exists() else None))


def _swap_object(fs: fsspec.AbstractFileSystem, path: str, change: Callable[[bytes | None], bytes]) -> bool:
    """One conditional write. False where another writer came first."""
    try:
        condition = {"IfMatch": fs.info(path)["ETag"]}
        current = fs.cat_file(path)
    except FileNotFoundError:
        condition, current = {"IfNoneMatch": "*"}, None
    try:
        fs.pipe_file(path, change(current), **condition)
    except OSError as error:
        if s3_answer(error)[0] in ("PreconditionFailed", "NoSuchKey"):
            return False
        raise
    return True


class _RangeReader(io.RawIOBase):
    def __init__(self, location: Location) -> None:
        self._location = location
        self._size = location.size()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, count: int) -> bytes:
        end = min(self._position + count, self._size)
        data = self._location.read_bytes(self._position, end) if end > self._position else b""
        self._position += len(data)
        return data

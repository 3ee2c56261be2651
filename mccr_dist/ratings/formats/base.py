"""What every format gives: the cells of some columns, not yet interpreted."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from mccr_dist.ratings import text
from mccr_dist.ratings.text import Block, Span, Text
from mccr_dist.store import Location

SAMPLE_BYTES = 256 << 10


@dataclass(frozen=True)
class Cells:
    """Rows that could be parsed, with their line numbers; those that could not, as (line, reason); and warnings."""

    columns: dict[int, pa.Array]
    lines: np.ndarray
    broken: list[tuple[int, str]] = field(default_factory=list)
    warnings: frozenset[str] = frozenset()

    @classmethod
    def of_rows(
        cls, wanted: Sequence[int], rows: list[list[str | None]], lines: list[int], broken: list[tuple[int, str]]
    ) -> "Cells":
        columns = {index: pa.array([row[at] for row in rows], pa.string()) for at, index in enumerate(wanted)}
        return cls(columns, np.array(lines, np.int64), broken)


@dataclass(frozen=True)
class Source(ABC):
    """One file in one format. Columns are addressed by their index in `names`."""

    format: ClassVar[str]
    location: Location
    names: tuple[str, ...]

    @abstractmethod
    def sample(self) -> Cells:
        """The first rows, with every column."""

    @abstractmethod
    def cut(self, size: int, piece_bytes: int) -> list[Span]:
        """Spans that can be read on their own and together hold every row."""

    @abstractmethod
    def read(self, span: Span, wanted: Sequence[int], repetitive: Sequence[int] = ()) -> Iterator[Cells]:
        """The rows of a span. Columns that are `repetitive` may come dictionary-encoded."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The format, encoding and so on, for people."""

    def stored_type(self, index: int) -> pa.DataType:
        return pa.string()


@dataclass(frozen=True)
class TextSource(Source):
    """A format whose records are runs of lines."""

    text: Text
    encoding: str

    def split(self, data: bytes, newlines: np.ndarray, final: bool) -> tuple[np.ndarray, bool]:
        return newlines, True

    @abstractmethod
    def parse(self, block: Block, wanted: Sequence[int], repetitive: Sequence[int]) -> Cells:
        """The rows of one block."""

    def blocks(self, span: Span, block_bytes: int) -> Iterator[Block]:
        return (block for block, _ in text.read_blocks(self.text, span, self.split, block_bytes))

    def sample(self) -> Cells:
        wanted = range(len(self.names))
        for block in self.blocks(Span(), SAMPLE_BYTES):
            cells = self.parse(block, wanted, ())
            if len(cells.lines) or cells.broken:
                return cells
        return Cells.of_rows(wanted, [], [], [])

    def cut(self, size: int, piece_bytes: int) -> list[Span]:
        """Only a pass from the start can tell a record's end from a quoted newline, and count the lines."""
        spans = [Span()]
        if self.text.is_plain and size > 2 * piece_bytes:
            for _, rest in text.read_blocks(self.text, Span(), self.split, min(piece_bytes, text.BLOCK_BYTES)):
                if rest.start - spans[-1].start >= piece_bytes and rest.start < size:
                    spans[-1:] = [replace(spans[-1], end=rest.start), rest]
                if size - spans[-1].start < 1.5 * piece_bytes:
                    break
        return spans

    def read(self, span: Span, wanted: Sequence[int], repetitive: Sequence[int] = ()) -> Iterator[Cells]:
        return (self.parse(block, wanted, repetitive) for block in self.blocks(span, text.BLOCK_BYTES))

    def describe(self) -> dict[str, Any]:
        return {"format": self.format, "compression": self.text.compression, "encoding": self.encoding}

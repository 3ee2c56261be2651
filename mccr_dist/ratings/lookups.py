"""The small files beside the ratings: lists of ids, and item names."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist.columns import ITEM, ITEM_NAME, USER
from mccr_dist.config.input import InputSettings
from mccr_dist.config.storage import StorageSettings
from mccr_dist.errors import InputError
from mccr_dist.ratings import vocabulary
from mccr_dist.ratings.formats import Source, open_source
from mccr_dist.ratings.formats.delimited import Delimited, split_cells
from mccr_dist.ratings.formats.records import Snap
from mccr_dist.ratings.text import BLOCK_BYTES, Span, read_blocks
from mccr_dist.ratings.values import parse_ids
from mccr_dist.store import Location, list_inputs


def read_ids(location: Location, column: str) -> pa.Array:
    """The ids in a file of one id a line, or in `column` of a table in any input format. Blanks are passed over."""
    role = {USER: "user", ITEM: "item"}.get(column)

    def find(names: Sequence[str]) -> list[int]:
        exact = [index for index, name in enumerate(names) if vocabulary.words(name) == vocabulary.words(column)]
        return exact or (vocabulary.candidates(role, names) if role else [])

    found: list[pa.Array] = [pa.array([], pa.string())]
    for file in list_inputs(location):
        source = open_source(file.location, InputSettings(), lambda cells: 2 * bool(find(cells)))
        indexes = find(source.names)
        is_table = isinstance(source, Delimited) and len(source.names) > 1 and source.delimiter != " "
        if isinstance(source, Snap | Delimited) and not (indexes and is_table):
            found.append(_read_lines(source, column))
        elif len(indexes) == 1 or len(source.names) == 1:
            found += _read_columns(source, indexes or [0])[0]
        elif source.names:
            raise _no_column(source, f"one column named {column}")
    ids = pa.concat_arrays(found)
    return ids.filter(pc.not_equal(ids, ""))


def _read_lines(source: Snap | Delimited, column: str) -> pa.Array:
    """Each line is an id, whatever it holds. Only a first line that is named like the column is a header."""
    blocks = read_blocks(source.text, Span(), lambda _data, newlines, _final: (newlines, True), BLOCK_BYTES)
    lines = [line for block, _ in blocks for _, record in block.texts() if (line := record.strip())]
    if (
        isinstance(source, Delimited)
        and len(lines) > 1
        and len(source.names) > 1
        and source.delimiter != " "
        and all(source.delimiter in line for line in lines)
    ):
        raise _no_column(source, f"a column named {column}, or one id a line")
    ids = [cells[0] if line[0] == '"' and (cells := split_cells(line + "\n", "\0", True)) else line for line in lines]
    is_header = ids and "".join(vocabulary.words(ids[0])) == "".join(vocabulary.words(column))
    return pa.array(ids[1:] if is_header else ids, pa.string())


def read_item_names(settings: InputSettings, storage: StorageSettings) -> pa.Table | None:
    """`item_id` and `item_name` from the job's names file, one row for each item; None where the job has none."""
    if settings.item_names is None:
        return None
    names: dict[str, str] = {}
    for file in list_inputs(Location.of(settings.item_names, storage)):
        source = open_source(file.location, InputSettings(), lambda cells: len(_name_columns(cells, settings)))
        if not source.names:
            continue
        indexes = _name_columns(source.names, settings)
        if len(indexes) < 2:
            if len(source.names) != 2:
                raise _no_column(source, f"the columns {ITEM} and {ITEM_NAME}")
            # A header that is read as a row only names an item that does not exist.
            source, indexes = open_source(file.location, InputSettings(header=False), lambda _: 0), [0, 1]
        for ids, titles in zip(*_read_columns(source, indexes), strict=True):
            names.update(pair for pair in zip(ids.to_pylist(), titles.to_pylist(), strict=True) if all(pair))
    return pa.table({ITEM: pa.array(list(names), pa.string()), ITEM_NAME: pa.array(list(names.values()), pa.string())})


def _name_columns(names: Sequence[str], settings: InputSettings) -> list[int]:
    """The id's column and the name's, as far as they are found."""

    def called(*options: object) -> list[int]:
        return [index for index, name in enumerate(names) if name in options or name.lower() in options]

    titles = vocabulary.candidates("item_name", names) or called("name", "title")
    ids = called(settings.columns.item) or vocabulary.candidates("item", names)
    return [index for index in ids + called("id") if index not in titles[:1]][:1] + titles[:1]


def _read_columns(source: Source, indexes: Sequence[int]) -> list[list[pa.Array]]:
    columns: list[list[pa.Array]] = [[] for _ in indexes]
    for cells in source.read(Span(), indexes):
        if cells.broken:
            line, reason = cells.broken[0]
            raise InputError(f"Line {line:,} of {source.location} cannot be read ({reason}). Correct or remove it.")
        for column, index in zip(columns, indexes, strict=True):
            column.append(parse_ids(cells.columns[index], source.names[index]))
    return columns


def _no_column(source: Source, needed: str) -> InputError:
    has = ", ".join(repr(name[:60]) for name in source.names[:40])
    return InputError(f"{source.location} needs {needed}, but has {has}. Add a header row, or rename the column.")

"""The item catalogue: an id, a name and any further columns for each item."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist.columns import ITEM, ITEM_NAME
from mccr_dist.config.input import Column, InputSettings
from mccr_dist.config.storage import StorageSettings
from mccr_dist.errors import InputError
from mccr_dist.ratings import limits, vocabulary
from mccr_dist.ratings.formats import Source, open_sources
from mccr_dist.ratings.formats.delimited import Delimited
from mccr_dist.ratings.formats.records import BrokenRecord, Records, cell_text
from mccr_dist.ratings.text import BLOCK_BYTES, Span
from mccr_dist.ratings.values import decoded
from mccr_dist.store import Location, list_inputs
from mccr_dist.store.id_types import parse_ids


def read_catalogue(location: Location) -> pa.Table:
    """Read an item catalogue in any input format.

    Args:
        location: A file, folder or glob.

    Returns:
        One row for each id, in file order: `item_id` as text, `item_name` (null where there is none), and every
        further column under its own name. Parquet columns keep their types. Other cells are text, or lists of
        text in JSON, and null if empty.

    Raises:
        InputError: There is no id column or no item, a row cannot be read or has no id, or two rows of one id differ.
    """
    tables: list[pa.Table] = []
    for source, _ in open_sources(list_inputs(location), InputSettings(), lambda row: 2 * bool(_id_and_name(row)[0])):
        if source.names:
            tables += _read_items(source)
    if not any(len(table) for table in tables):
        raise InputError(f"There are no items in {location}. Give a file with a header and a row for each item.")
    try:
        table = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
    except pa.ArrowException as error:
        raise InputError(f"The files of {location} differ in a column's type ({error}). Store it alike.") from error
    return _without_repeats(table, location)


def _read_items(source: Source) -> Iterator[pa.Table]:
    if isinstance(source, Records):
        source, blocks = _read_records(source)
    else:
        blocks = whole_rows(source, range(len(source.names)))
    names = source.names
    ids, titles = _id_and_name(names)
    if len(ids) != 1:
        raise no_column(source, f"one column of item ids, named {ITEM}")
    others = [index for index, name in enumerate(names) if name and index not in (ids[0], *titles[:1])]
    kept = [ITEM, ITEM_NAME, *(names[index] for index in others)]
    if repeated := [name for name in kept if kept.count(name) > 1]:
        raise InputError(f"{source.location} has two columns named {repeated[0]!r}. Rename one.")
    for columns in blocks:
        items = _without_blanks(parse_ids(columns[ids[0]], names[ids[0]]))
        if items.null_count:
            raise InputError(f"A row of {source.location} has no id in {names[ids[0]]!r}. Correct or remove it.")
        title = parse_ids(columns[titles[0]], names[titles[0]]) if titles else pa.nulls(len(items), pa.string())
        further = ((decoded if source.format == "parquet" else _without_blanks)(columns[index]) for index in others)
        yield pa.table([items, _without_blanks(title), *further], kept)


def _read_records(source: Records) -> tuple[Source, Iterator[list[pa.Array]]]:
    """Every field, however late it first appears. A field that is ever a list is a list of text throughout."""
    source, rows = replace(source, keeps_lists=True), list[dict[str, Any]]()
    for line, record in (pair for block in source.blocks(Span(), BLOCK_BYTES) for pair in block.texts()):
        try:
            rows += filter(None, [source.stripped_fields(record)])
        except BrokenRecord as error:
            raise _unreadable(source, line, str(error)) from None
    names = tuple(dict.fromkeys(name for row in rows for name in row))
    if len(names) > limits.COLUMNS:
        raise InputError(f"{source.location} has more than the limit of {limits.COLUMNS:,} fields. Export fewer.")

    def column(cells: list[Any]) -> pa.Array:
        if not any(isinstance(cell, list) for cell in cells):
            return pa.array(map(cell_text, cells), pa.string())
        lists = (cell if cell is None or isinstance(cell, list) else [cell] for cell in cells)
        return pa.array((cell and [cell_text(one) for one in cell] for cell in lists), pa.list_(pa.string()))

    return replace(source, names=names), iter([[column([row.get(name) for row in rows]) for name in names]])


def _without_blanks(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(cells, ""), None, cells) if cells.type == pa.string() else cells


def _without_repeats(table: pa.Table, location: Location) -> pa.Table:
    codes = table[ITEM].combine_chunks().dictionary_encode().indices.to_numpy()
    firsts = np.unique(codes, return_index=True)[1]
    repeats = np.flatnonzero(firsts[codes] != np.arange(len(codes)))
    for first, later in zip(*(table.take(rows).to_pylist() for rows in (firsts[codes[repeats]], repeats)), strict=True):
        # By their spelling, so that two NaNs agree.
        if differing := [name for name in first if repr(first[name]) != repr(later[name])]:
            name = differing[0]
            raise InputError(
                f"{location} lists the item {first[ITEM]!r} twice, with {name} as {first[name]!r:.80} and as "
                f"{later[name]!r:.80}. Keep one row for each item."
            )
    return table.take(firsts) if len(repeats) else table


def read_item_names(settings: InputSettings, storage: StorageSettings) -> pa.Table | None:
    """`item_id` and `item_name` from the job's names file, one row for each item; None where the job has none."""
    if settings.item_names is None:
        return None
    names: dict[str, str] = {}
    chosen = settings.columns.item
    files = list_inputs(Location.of(settings.item_names, storage))
    for source, _ in open_sources(files, InputSettings(), lambda row: sum(map(bool, _id_and_name(row, chosen)))):
        if not source.names:
            continue
        indexes = [found[0] for found in _id_and_name(source.names, chosen) if found]
        if len(indexes) < 2:
            if len(source.names) != 2:
                raise no_column(source, f"the columns {ITEM} and {ITEM_NAME}")
            # A header that is read as a row only names an item that does not exist.
            indexes = [0, 1]
            if isinstance(source, Delimited):
                source = replace(source, has_header=False, first_line=1)
        for columns in whole_rows(source, indexes):
            ids, titles = (
                parse_ids(one, source.names[at]).to_pylist() for one, at in zip(columns, indexes, strict=True)
            )
            names.update(pair for pair in zip(ids, titles, strict=True) if all(pair))
    return pa.table({ITEM: pa.array(list(names), pa.string()), ITEM_NAME: pa.array(list(names.values()), pa.string())})


def _id_and_name(names: Sequence[str], chosen: Column | None = None) -> tuple[list[int], list[int]]:
    """The columns that may hold the id, and those that may hold the name. `chosen` is the ratings' item column."""

    def called(*options: object) -> list[int]:
        return [index for index, name in enumerate(names) if name in options or name.lower() in options]

    titles = called(ITEM_NAME) or vocabulary.candidates("item_name", names) or called("name", "title")
    known = [index for index in vocabulary.candidates("item", names) if index not in titles[:1]]
    ids = called(chosen) or called(ITEM) or known or called("id") or vocabulary.other_ids(names)
    return [index for index in ids if index not in titles[:1]], titles


def whole_rows(source: Source, indexes: Sequence[int]) -> Iterator[list[pa.Array]]:
    """Some columns of a file that may lose no row, a block at a time."""
    for cells in source.read(Span(), indexes):
        if cells.broken:
            raise _unreadable(source, *cells.broken[0])
        yield [cells.columns[index] for index in indexes]


def _unreadable(source: Source, line: int, reason: str) -> InputError:
    return InputError(f"Line {line:,} of {source.location} cannot be read ({reason}). Correct or remove it.")


def no_column(source: Source, needed: str) -> InputError:
    has = ", ".join(repr(name[:60]) for name in source.names[:40])
    return InputError(f"{source.location} needs {needed}, but has {has}. Add a header row, or rename the column.")

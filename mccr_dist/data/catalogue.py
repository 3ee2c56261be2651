"""The catalogue's columns, as the sets of values that each item has."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from mccr_dist import columns
from mccr_dist.errors import InputError

SEPARATOR = "|"
MOST_CATEGORIES = 8
"""An item's vector draws on at most so many categories."""
LEAST_MEMBERS = 3
_TRUTHS = {True: ("true", "t", "yes", "y", "1"), False: ("false", "f", "no", "n", "0")}
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_AMOUNT = r"^[-+]?\p{Sc}? ?\d[\d.,' ]*(\p{Sc}|%| \pL{1,3})?$"  # such as $1,299.00 and 12.00 USD
_DECIMAL_COMMA = r"^([-+]?\d+),(\d{1,2}|\d{4,})$"  # 1,299 may be a thousand


@dataclass(frozen=True)
class Values:
    """A column's distinct values, as text, and which of them each item has [items, values]."""

    names: list[str]
    members: scipy.sparse.csr_matrix

    @classmethod
    def of(cls, catalogue: pa.Table, column: str) -> "Values":
        """A cell may hold a list, or `Action|Drama` as earlier releases stored it. Letter case makes no new value."""
        cells = catalogue[column_named(column, catalogue.column_names) or column].combine_chunks()
        try:
            if not (pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type)):
                cells = pc.if_else(pc.is_nan(cells), None, cells) if pa.types.is_floating(cells.type) else cells
                cells = pc.split_pattern(cells.cast(pa.large_string()), SEPARATOR)
            texts = pc.utf8_trim_whitespace(pc.list_flatten(cells).cast(pa.large_string()))
        except pa.ArrowException as error:
            raise InputError(f"The catalogue's column {column} holds {cells.type}, not plain values.") from error
        filled = pc.fill_null(pc.not_equal(texts, ""), False)
        items, texts = pc.list_parent_indices(cells).filter(filled).to_numpy(), texts.filter(filled)
        codes = _folded(texts).dictionary_encode().indices.to_numpy()
        names = texts.take(np.unique(codes, return_index=True)[1]).to_pylist()
        shape = len(catalogue), len(names)
        return cls(names, scipy.sparse.csr_matrix((np.ones(len(items), bool), (items, codes)), shape))

    def matching(self, wanted: bool | float | str) -> np.ndarray:
        """[values]: which of them spell a job's value, since a text file has no types."""
        texts = _folded(pa.array(self.names, pa.large_string()))
        if isinstance(wanted, bool | str):
            spellings = pa.array(_TRUTHS[wanted] if isinstance(wanted, bool) else [wanted], texts.type)
            return pc.is_in(texts, _folded(spellings)).to_numpy(zero_copy_only=False)
        texts = pc.replace_substring_regex(texts, _DECIMAL_COMMA, r"\1.\2")
        numbers = pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, None).cast(pa.float64())
        return numbers.to_numpy(zero_copy_only=False) == wanted


def _folded(texts: pa.Array) -> pa.Array:
    """Alike in any letter case, and however an accent or a space is encoded."""
    return pc.utf8_lower(pc.utf8_normalize(texts, "NFKD"))


def column_named(name: str, known: Sequence[str]) -> str | None:
    """The column of that name, or else the one that differs only in letter case, separators or RecBole's type."""

    def plain(name: str) -> str:
        return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.casefold())

    return name if name in known else next((one for one in known if plain(one) == plain(name)), None)


def require_columns(named: Iterable[str], known: Sequence[str], key: str) -> None:
    for name in named:
        if column_named(name, known) is None:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
            raise InputError(f"{key} names {name}, but the catalogue has only {', '.join(known)}.{hint}")


def category_columns(catalogue: pa.Table, chosen: Sequence[str] | None) -> Sequence[str]:
    """By default the columns of text. Numbers and flags, such as a price or being in stock, are no kinds."""
    return [name for name in catalogue.column_names if _is_text(catalogue, name)] if chosen is None else chosen


def categories_of(catalogue: pa.Table, chosen: Sequence[str] | None) -> tuple[list[str], np.ndarray]:
    """The categories' names, and each item's [items, k], counted from 1 and padded with 0."""
    names, parts = [], []
    for column in category_columns(catalogue, chosen):
        values = Values.of(catalogue, column)
        kept = np.flatnonzero(values.members.getnnz(axis=0) >= LEAST_MEMBERS)
        names += [f"{column}={values.names[index]}" for index in kept]
        parts.append(values.members[:, kept])
    members = scipy.sparse.hstack(parts, "csr") if parts else scipy.sparse.csr_matrix((len(catalogue), 0))
    sizes = np.diff(members.indptr)
    padded = np.zeros((len(sizes), sizes.max(initial=0)), np.int32)
    padded[np.arange(padded.shape[1]) < sizes[:, None]] = members.indices + 1
    return names, padded[:, :MOST_CATEGORIES]


def _is_text(catalogue: pa.Table, column: str) -> bool:
    kind = catalogue[column].type
    kind = getattr(kind, "value_type", kind)
    if column in (columns.ITEM, columns.ITEM_NAME) or kind not in (pa.string(), pa.large_string(), pa.string_view()):
        return False
    values = Values.of(catalogue, column)
    names = _folded(pa.array(values.names, pa.large_string()))
    flags = pc.is_in(names, pa.array(_TRUTHS[True] + _TRUTHS[False]))
    is_plain = pc.or_(flags, pc.match_substring_regex(names, f"{_NUMBER}|{_AMOUNT}")).to_numpy(zero_copy_only=False)
    return bool(values.members.getnnz(axis=0)[is_plain].sum() < 0.9 * values.members.nnz)

"""Lists that another system made, for a backtest to score beside the job's."""

from dataclasses import dataclass

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from mccr_dist.columns import ITEM, RANK, SCORE, USER
from mccr_dist.config.storage import StorageSettings
from mccr_dist.errors import InputError
from mccr_dist.monitoring.events import Emit, Notice
from mccr_dist.store import Location, list_inputs
from mccr_dist.store.formats import read_table
from mccr_dist.store.id_types import as_text

DATE = "date"
_FIX = f"Give Parquet or CSV with the columns {USER}, {ITEM}, {RANK} or {SCORE}, and {DATE} for the night."


@dataclass(frozen=True)
class GivenLists:
    """The lists at `uri`, which may hold `{date}`. `rows` are all of them, where it does not."""

    uri: str
    storage: StorageSettings
    rows: pd.DataFrame | None

    def of_night(self, date: str, emit: Emit) -> pd.DataFrame:
        """A row for each user and item, ranked from 1.

        Raises:
            InputError: There are no lists of that date.
        """
        rows = _read(self.uri.replace("{date}", date), self.storage) if self.rows is None else self.rows
        if DATE in rows:
            rows = rows[rows[DATE].str[: len(date)] == date]
            if rows.empty:
                raise InputError(f"{self.uri} has no lists with the {DATE} {date}, which is one of the nights.")
        elif self.rows is not None:
            emit(Notice(f"{self.uri} has no dates, so it is taken to have been made before {date}", warning=True))
        rows = rows.sort_values(RANK, kind="stable").drop_duplicates([USER, ITEM])
        return rows[[USER, ITEM]].assign(**{RANK: rows.groupby(USER).cumcount() + 1})


def read_given_lists(uri: str, storage: StorageSettings) -> GivenLists:
    return GivenLists(uri, storage, None if "{date}" in uri else _read(uri, storage))


def _read(uri: str, storage: StorageSettings) -> pd.DataFrame:
    return pd.concat([_read_file(file.location) for file in list_inputs(Location.of(uri, storage))])


def _read_file(location: Location) -> pd.DataFrame:
    try:
        if location.name.endswith(".parquet"):
            table = read_table(location)
        else:
            as_given = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys((USER, ITEM, DATE), pa.string()))
            table = pyarrow.csv.read_csv(pa.BufferReader(location.read_bytes()), convert_options=as_given)
        names = table.column_names
        order = table[RANK if RANK in names else SCORE].cast(pa.float64()).to_numpy() * (1 if RANK in names else -1)
        texts = {name: as_text(table[name]) for name in (USER, ITEM, *[DATE] * (DATE in names))}
    except (KeyError, pa.ArrowException) as error:
        raise InputError(f"{location} cannot be read as lists ({error}). {_FIX}") from error
    return pa.table(texts | {RANK: order}).to_pandas()

"""Tables that another system wrote, and matching their ids to those of the ratings."""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mccr_dist.errors import InputError
from mccr_dist.store import Location, list_inputs
from mccr_dist.store.formats import read_table
from mccr_dist.store.inputs import data_files


def read_export(location: Location, texts: Sequence[str], take: Callable[[pa.Table], pa.Table], fix: str) -> pa.Table:
    """What `take` makes of each Parquet or CSV file at a location. The columns named in `texts` stay as spelled."""
    tables, as_given = [], pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(texts, pa.string()))
    try:
        for file in (one.location for one, _ in data_files(list_inputs(location))):
            if file.name.endswith(".parquet"):
                tables.append(take(read_table(file)))
            else:
                tables.append(take(pyarrow.csv.read_csv(pa.BufferReader(file.read_bytes()), convert_options=as_given)))
        return pa.concat_tables(tables, promote_options="default")
    except (KeyError, pa.ArrowException) as error:
        raise InputError(f"{location} cannot be read ({error}). {fix}") from error


def matched(ids: pa.ChunkedArray, known: pa.ChunkedArray) -> tuple[pa.ChunkedArray, float]:
    """The ids as the `known` ones spell them, and the share of the distinct ones that are known.

    A data frame with a missing value writes the id 49 as 49.0, so the two match unless both are known.
    """
    distinct = ids.unique()
    places = pc.coalesce(pc.index_in(distinct, known), pc.index_in(_whole(distinct), _whole(known)))
    spelled = pc.coalesce(known.take(places), distinct)
    return spelled.take(pc.index_in(ids, distinct)), 1 - places.null_count / len(distinct)


def _whole(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.replace_substring_regex(ids, r"^(-?\d+)\.0+$", r"\1")

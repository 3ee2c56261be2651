"""What the benchmarks on dated ratings share."""

import json
from pathlib import Path

import pandas as pd

from benchmarks.common import DEFAULT_DATA

DATA = DEFAULT_DATA / "movietweetings"
DAY = 86_400


def read(data: Path) -> tuple[pd.DataFrame, list[int], int]:
    """The ratings, the cuts of the test nights, and the seconds that each night is scored on."""
    nights = json.loads((data / "nights.json").read_text())
    return pd.read_parquet(data / "ratings.parquet"), nights["cuts"], nights["days"] * DAY


def liked_next(ratings: pd.DataFrame, cut: int, span: int) -> pd.DataFrame:
    """The pairs that were liked after a cut, by users who had rated before it."""
    returning = ratings.user_id.isin(ratings.user_id[ratings.timestamp < cut])
    liked = ratings.overall >= (ratings.overall.min() + ratings.overall.max()) / 2
    return ratings[returning & liked & ratings.timestamp.between(cut, cut + span - 1)][["user_id", "item_id"]]

"""A rush of new accounts on one item."""

import pandas as pd
import pytest

from mccr_dist.data.snapshot import Snapshot
from tests.helpers import prepared, synthetic

FRAME = synthetic(100, 200, 4000, criteria=0)
ACCOUNTS = 30


def with_likes(folder, users, items):
    """The recent ratings of the last of the `items`, after the users have liked them all, and the run's summary."""
    added = pd.MultiIndex.from_product([users, items], names=["user_id", "item_id"]).to_frame(index=False)
    graph = prepared(folder, pd.concat([FRAME, added.assign(overall=5.0, time=FRAME.time.max())]))
    item, now = graph.items["item_id"].to_pylist().index(items[-1]), Snapshot(graph, with_validation=True)
    assert now.degrees[item, -1] == ACCOUNTS
    return now.decayed(1)[item], [row["item_id"] for row in graph.info.summary["pushed_items"]]


@pytest.mark.parametrize("dress", [0, 4], ids=["bare", "with ordinary ratings"])
def test_new_accounts_add_little_to_an_items_recent_count_and_it_is_named(tmp_path, dress):
    ordinary = FRAME.item_id.value_counts().index[:dress]
    recent, named = with_likes(tmp_path, [f"new{number}" for number in range(ACCOUNTS)], [*ordinary, "pushed"])
    assert recent < 4 and named[0] == "pushed"


def test_a_launch_among_regulars_counts_in_full(tmp_path):
    recent, named = with_likes(tmp_path, FRAME.user_id.value_counts().index[:ACCOUNTS], ["launched"])
    assert recent > 0.9 * ACCOUNTS and not named

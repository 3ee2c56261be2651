"""The selected model is fitted on the snapshot at the validation cut, and so on nothing that came later."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from mccr_dist.data.snapshot import Snapshot
from mccr_dist.data.splits import VALIDATION
from mccr_dist.models.item_item.scorer import ItemItem
from mccr_dist.models.store import ModelStore
from tests.helpers import VIEWS, folder_of, graph_of, item_ids, placed, published, synthetic

FRAME = synthetic(80, 60, 1600)
FIXED = {"split.kind": "auto", "train": {"max_steps": 3, "validate_every": 3}, "item_item.weight": 0.5}
MEANS = {"model.rating_weights": 2, "graph.thresholds.overall": "user_mean"}


def with_other_validation_rows(result):
    """The same users at the same times rate other items, some of them new, with other values."""
    rows, rng = placed(FRAME, graph_of(result)), np.random.default_rng(1)
    kept, held = rows[rows.role != VALIDATION], rows[rows.role == VALIDATION].copy()
    for user, theirs in held.groupby("user_id"):
        unrated = sorted({*FRAME.item_id} - {*kept.item_id[kept.user_id == user]} | {f"new {n}" for n in range(30)})
        held.loc[theirs.index, "item_id"] = rng.choice(unrated, len(theirs), replace=False)
    held[VIEWS] = rng.integers(1, 6, (len(held), len(VIEWS))).astype(np.float32)
    return pd.concat([kept, held])[FRAME.columns]


def selected(result):
    """Every fitted array of every component, over the items that have a training rating."""
    models, graph = ModelStore(folder_of(result)), graph_of(result)
    known, found = np.count_nonzero(graph.item_degrees(False)[:, -1]), {}
    for component in ("model", "ratings"):
        arrays = models.weights("selected", models.info(), component)
        found |= {name: one[:known] if len(one) == graph.info.items else one for name, one in arrays.items()}
    pairs = ItemItem.of(models.weights("selected", models.info(), "item_item")).weights
    trending = Snapshot(graph, with_validation=False).decayed(1, 0)[:known]
    return item_ids(graph)[:known], found | {"pairs": scipy.sparse.csr_array(pairs).toarray(), "trending": trending}


@pytest.mark.parametrize("case", [{}, MEANS], ids=["default", "user means"])
def test_other_validation_rows_change_no_loss_and_no_selected_weight(tmp_path, case):
    one = published(tmp_path / "one", FRAME, FIXED, case)
    other = published(tmp_path / "other", with_other_validation_rows(one), FIXED, case)
    assert one.metrics["split"] == "time" and one.metrics["input"]["items"] < other.metrics["input"]["items"]

    losses = [run.metrics["training"]["curve"][0]["losses"] for run in (one, other)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    (items, arrays), (other_items, other_arrays) = selected(one), selected(other)
    assert items == other_items and arrays.keys() == other_arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_allclose(array, other_arrays[name], atol=2e-4, err_msg=name)

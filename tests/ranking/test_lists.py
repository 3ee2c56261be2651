"""Published lists against brute force: dense equations on the stored weights and on all the ratings."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

from mccr_dist.data.splits import TRAINING
from mccr_dist.ranking import ranker
from mccr_dist.store.formats import read_arrays
from tests import plain
from tests.helpers import (
    VIEWS,
    assert_valid_lists,
    folder_of,
    graph_of,
    item_ids,
    lists_of,
    placed,
    published,
    synthetic,
    user_ids,
)
from tests.parts import assert_close

N = 20
MODEL = {"preset": "paper", "top_n": N, "graph.shards": 3, "model.layers": 2, "train.learning_rate": 0.05}
MODEL |= {"split.kind": "random"}
EASE = {"enabled": True, "weight": 0.7, "l2": 5, "count_l2": 0, "user_power": 0, "item_power": 0, "neighbours": 30}
CASES = {
    "overall": {},
    "item bias": {"model.item_bias": True},
    "no adjustment": {"model.adjustment": "none"},
    "blended": {"item_item": EASE, "model.item_bias": True},
    "blended on the head": {"item_item": EASE | {"max_items": 12}},
    "by a criterion": {"lists.rank_by": "taste", "item_item": EASE, "model": {"item_bias": True, "gamma": 2}},
    "fused": {"lists.fuse_weight": 1.5, "model.item_bias": True},
    "fused and blended": {"lists.fuse_weight": 1.5, "item_item": EASE},
}


def indices(lists, graph):
    return pd.Index(user_ids(graph)).get_indexer(lists.user_id), pd.Index(item_ids(graph)).get_indexer(lists.item_id)


def brute_force(result, rows, case):
    """[users, items] to rank by, and equation 5 as [views, users, items]."""
    graph, model, signal = graph_of(result), case.get("model", {}), case.get("item_item")
    stored = read_arrays(folder_of(result) / "model/final.safetensors")
    weights = {name: torch.tensor(array).double() for name, array in stored.items()}
    liked = plain.adjacency(rows, VIEWS, graph.info.users, graph.info.items)
    final = plain.mccr(weights, liked, layers=2)
    raw = final["user"] @ final["item"].mT
    if "tables.item_bias" in weights:
        bias = weights["tables.item_bias"].T
        raw += torch.cat([bias[:1], bias[:1] + bias[1:]])[:, None]
    if signal:
        most_rated = np.argsort(-np.bincount(rows.item), kind="stable")[: signal.get("max_items")]
        head = liked[0][:, most_rated]
        liked_together = head.T @ head > 0
        linear = head @ (torch.from_numpy(plain.ease(head.numpy(), 5)) * liked_together)
        standardised = (linear / linear.square().mean(1)[:, None].sqrt()).nan_to_num()
        raw[0][:, most_rated] += 0.7 * raw[0, :, : head.shape[1]].std(1, correction=0)[:, None] * standardised
    scores = functional.leaky_relu(raw, 0.01)
    if case.get("model.adjustment") != "none":
        training = plain.adjacency(rows[rows.role == TRAINING], VIEWS, *liked.shape[1:])
        scores[1:] *= (plain.distribution(training).mean(0) ** model.get("gamma", 1)).sigmoid()[:, None, None]
    ranked = scores[VIEWS.index(case.get("lists.rank_by", "overall"))]
    ranked = ranked + case.get("lists.fuse_weight", 0) * scores[1:].mean(0)
    ranked[liked[0].sum(1) == 0] = liked[0].sum(0)
    ranked[rows.user.tolist(), rows.item.tolist()] = -torch.inf
    return ranked, scores


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_lists_equal_brute_force(tmp_path, monkeypatch, case):
    monkeypatch.setattr(ranker, "BLOCK_USERS", 4)
    frame = synthetic()
    frame.loc[frame.user_id == frame.user_id[0], "overall"] = 1
    result = published(tmp_path, frame, MODEL, case)
    graph, lists = graph_of(result), lists_of(result)
    ranked, scores = brute_force(result, placed(frame, graph), case)
    user, item = indices(lists, graph)

    assert_valid_lists(lists, frame, N)
    assert lists.groupby("user_id").size().min() < N
    assert_close(lists.score.tolist(), ranked[user, item], 1e-4)
    assert_close(lists.score.tolist(), ranked.sort(descending=True).values[user, lists["rank"].to_numpy() - 1], 1e-4)

    personal = lists.user_id.isin(frame[frame.overall >= 3].user_id).to_numpy()
    assert not personal.all()
    assert lists.source.tolist() == np.where(personal, "model", "fallback").tolist()
    assert result.metrics["lists"]["fallback"] == lists[~personal].user_id.nunique()
    for view, name in enumerate(VIEWS[1:], 1):
        assert lists[f"score_{name}"][~personal].isna().all()
        assert_close(lists[f"score_{name}"][personal].tolist(), scores[view, user[personal], item[personal]], 1e-4)


def test_a_list_by_a_back_door_score_is_ranked_by_its_column(tmp_path):
    lists = lists_of(
        published(
            tmp_path, synthetic().drop(columns="time"), {"lists": {"rank_by": "aroma", "criterion_score": "backdoor"}}
        )
    ).query("source == 'model'")
    assert_close(lists.score.tolist(), lists.score_aroma.tolist())
    assert not np.allclose(lists.score, lists.score_taste)


def test_pda_ranks_without_the_popularity_that_it_trained_on(tmp_path):
    settings = {"model": {"encoder": "mf", "item_bias": False, "negative_slope": 1}, "item_item.enabled": False}
    result = published(
        tmp_path, synthetic().drop(columns="time"), settings, {"loss": {"kind": "bpr", "popularity": "pda"}}
    )
    graph, weights = graph_of(result), read_arrays(folder_of(result) / "model/final.safetensors")
    lists = lists_of(result).query("source == 'model'")
    user, item = indices(lists, graph)
    assert_close(lists.score.tolist(), (weights["tables.user_view0"][user] * weights["tables.item_view0"][item]).sum(1))

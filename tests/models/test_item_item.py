"""The item-item model against EASE by its formula."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import csr_matrix

from mccr_dist.config.model import ItemItemSettings
from mccr_dist.engines.local import LocalEngine
from mccr_dist.models import default
from mccr_dist.models.base import Dataset
from mccr_dist.models.item_item import fitting
from mccr_dist.models.item_item.fitting import Correction, Likes, fit_rows
from mccr_dist.models.item_item.scorer import ItemItem
from mccr_dist.models.rankers import load_ranker
from mccr_dist.models.recipe import recipe_of
from mccr_dist.models.store import ModelStore
from mccr_dist.ranking.scorer import UserBatch
from mccr_dist.store.jobs import stored_job
from tests import plain
from tests.helpers import folder_of, published, synthetic

ITEMS = 100  # fewer than the rank of the correction, which is then exact
AS_EASE = {"l2": 5, "count_l2": 0, "user_power": 0, "item_power": 0, "neighbours": ITEMS}
LIKED = (np.random.default_rng(0).random((200, ITEMS)) < np.linspace(0.2, 0, ITEMS)).astype(np.float64)
LIKED[0] = 0
TOGETHER = LIKED.T @ LIKED > 0


def fitted(liked=LIKED, covered=None, part=0, parts=1, **changes):
    settings = ItemItemSettings(**AS_EASE | changes)
    likes = Likes.of(csr_matrix(liked, dtype=np.float32), np.arange(covered or liked.shape[1]), settings)
    return fit_rows(likes, Correction.of(likes), settings, part, parts)


def test_with_nothing_added_it_is_ease_for_the_items_that_are_liked_together():
    np.testing.assert_allclose(fitted().toarray(), plain.ease(LIKED, 5) * TOGETHER, atol=1e-4)


def test_it_can_cover_only_the_most_rated_items():
    expected = plain.ease(LIKED[:, :40], 5) * TOGETHER[:40, :40]
    np.testing.assert_allclose(fitted(covered=40).toarray(), expected, atol=1e-4)


def test_it_keeps_strong_weights():
    few, whole = fitted(neighbours=10), fitted().toarray()
    assert few.getnnz(axis=1).max() == 10
    np.testing.assert_allclose(few.data, whole[few.nonzero()], atol=1e-6)
    strongest = whole.argmax(1)
    assert (few.toarray()[np.arange(ITEMS), strongest] == whole.max(1)).mean() > 0.9


def test_the_weights_against_heavy_users_and_popular_items():
    sizes = LIKED.sum(1)
    weights = np.maximum(sizes, 1) ** -0.5
    weighted = LIKED * np.sqrt(weights / np.average(weights, weights=sizes))[:, None]
    expected = plain.ease(weighted, 5 + 2 * (weighted**2).sum(0)) / (LIKED.sum(0) + 20) ** 0.3 * TOGETHER
    np.testing.assert_allclose(fitted(user_power=0.5, count_l2=2, item_power=0.3).toarray(), expected, atol=1e-5)


def test_past_the_rank_of_its_correction_it_stays_close_to_ease():
    rng = np.random.default_rng(0)
    liked = (rng.normal(size=(1500, 8)) @ rng.normal(size=(8, 600)) + 2 * rng.gumbel(size=(1500, 600)) > 8) * 1.0
    found = fitted(liked, neighbours=600, l2=100, count_l2=3).toarray()
    kept, exact = found != 0, plain.ease(liked, 100 + 3 * liked.sum(0))
    assert np.corrcoef(found[kept], exact[kept])[0, 1] > 0.99


def test_the_tasks_parts_add_up_to_the_whole():
    parts = [fitted(part=part, parts=3) for part in range(3)]
    assert all(part.nnz for part in parts) and (sum(parts) != fitted()).nnz == 0


def test_rare_items_keep_fewer_weights_where_there_would_be_too_many(monkeypatch):
    monkeypatch.setattr(fitting, "MOST_WEIGHTS", 1000)
    lengths = fitted().getnnz(axis=1)
    assert 800 < lengths.sum() <= 1000 and lengths[:10].min() > lengths[-20:].max()


@pytest.mark.parametrize("covered", [40, ITEMS])
def test_scores_are_the_likes_times_the_weights(covered):
    weights, liked = fitted(covered=covered, neighbours=7), csr_matrix(LIKED, dtype=np.float32)
    found = ItemItem(weights, covered).score(UserBatch(None, 0, None, True, np.arange(len(LIKED)), liked, liked)).sparse
    assert all((np.diff(row.indices) > 0).all() for row in found)
    np.testing.assert_allclose(found.toarray()[:, :covered], LIKED[:, :covered] @ weights.toarray(), atol=1e-6)
    assert not found[:, covered:].nnz


def test_the_first_releases_rows_of_one_length_are_read():
    stored = {"columns": np.array([[1, 2], [0, 0], [0, 1]], np.int32), "weights": np.float32([[1, 2], [3, 0], [4, 5]])}
    assert ItemItem.of(stored).weights.toarray().tolist() == [[0, 1, 2], [3, 0, 0], [4, 5, 0]]


def test_sharpening_multiplies_a_weight_by_a_power_of_its_items_cosine():
    vectors = np.random.default_rng(1).normal(size=(ITEMS, 5)).astype(np.float32)
    units, weights = vectors / np.linalg.norm(vectors, axis=1, keepdims=True), fitted(neighbours=7)
    expected = weights.toarray() * np.exp(1.7 * units @ units.T)
    np.testing.assert_allclose(ItemItem(weights, ITEMS).sharpened(vectors, 1.7).weights.toarray(), expected, atol=1e-5)


def test_where_validation_prefers_sharpened_weights_each_model_has_them_by_its_own_vectors(tmp_path, monkeypatch):
    monkeypatch.setattr(default, "UNDATED_BLENDS", [])
    result = published(tmp_path, synthetic(), {"split.kind": "random"})
    assert result.metrics["training"]["item_item_weight"] == 0.5
    models, recipe = ModelStore(folder_of(result)), recipe_of(stored_job(folder_of(result)))
    for with_validation in (False, True):
        data, info = Dataset(models.graph, with_validation, LocalEngine.map, "cpu"), models.info()
        plain_ranker = load_ranker(recipe, models, replace(info, blend={}), data)
        stored, vectors = plain_ranker.others["item_item"], plain_ranker.model.item_vectors.numpy()
        found = load_ranker(recipe, models, info, data).others["item_item"].weights
        assert (found != stored.weights).nnz
        np.testing.assert_allclose(found.toarray(), stored.sharpened(vectors, 1.7).weights.toarray(), atol=1e-6)

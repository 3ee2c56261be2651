"""The item-item signal against EASE by its formula."""

import numpy as np
from scipy.sparse import csr_matrix

from mccr_dist.config.model import ItemItemSettings
from mccr_dist.models.item_item import fit_item_item
from tests import plain

ITEMS = 300  # more than one block of rows
AS_EASE = {"l2": 5, "count_l2": 0, "user_power": 0, "item_power": 0, "neighbours": ITEMS, "max_items": ITEMS}
LIKED = (np.random.default_rng(0).random((200, ITEMS)) < np.linspace(0.2, 0, ITEMS)).astype(np.float64)
LIKED[0] = 0


def fitted(**changes):
    shards = [csr_matrix(part, dtype=np.float32) for part in (LIKED[:70], LIKED[:0], LIKED[70:])]
    return fit_item_item(shards, ITEMS, ItemItemSettings(**AS_EASE | changes))


def weights_of(signal):
    return signal.scores(csr_matrix(np.eye(ITEMS)))


def test_with_nothing_added_it_is_ease():
    np.testing.assert_allclose(fitted().scores(csr_matrix(LIKED)), LIKED @ plain.ease(LIKED, 5), atol=1e-4)


def test_it_covers_only_the_most_rated_items():
    head = LIKED[:, :40]
    np.testing.assert_allclose(fitted(max_items=40).scores(csr_matrix(LIKED)), head @ plain.ease(head, 5), atol=1e-4)


def test_it_keeps_each_items_strongest_weights():
    expected = plain.ease(LIKED, 5)
    expected[np.abs(expected) < np.sort(np.abs(expected))[:, -10, None]] = 0
    np.testing.assert_allclose(weights_of(fitted(neighbours=10)), expected, atol=1e-5)


def test_the_weights_against_heavy_users_and_popular_items():
    sizes = LIKED.sum(1)
    weights = np.maximum(sizes, 1) ** -0.5
    weighted = LIKED * np.sqrt(weights / np.average(weights, weights=sizes))[:, None]
    expected = plain.ease(weighted, 5 + 2 * (weighted**2).sum(0)) / (LIKED.sum(0) + 20) ** 0.3
    np.testing.assert_allclose(weights_of(fitted(user_power=0.5, count_l2=2, item_power=0.3)), expected, atol=1e-5)

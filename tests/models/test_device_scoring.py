"""What a GPU runs to make lists and their reasons, on a CPU against the compiled kernels."""

import numpy as np
import pytest
import scipy.sparse
import torch

from mccr_dist.models.encoder_scorer import _credit, credit_plainly
from mccr_dist.models.item_item import kernels
from mccr_dist.models.item_item.device import DeviceWeights

RNG = np.random.default_rng(0)
LIKED = scipy.sparse.random(12, 400, 0.03, "csr", np.float32, RNG)
LIKES = LIKED.indptr.astype(np.int64), LIKED.indices, LIKED.data
LISTED = np.array([np.append(RNG.choice(400, 60, replace=False), -1) for _ in range(12)])


@pytest.mark.parametrize("density", [0, 0.02, 0.5])
def test_the_item_item_scores_and_credits(density):
    weights = scipy.sparse.random(300, 300, density, "csr", np.float32, RNG)
    arrays, device = (weights.indptr, weights.indices, weights.data), DeviceWeights.of(weights, torch.device("cpu"))
    terms = np.minimum((LIKED[:, :300] != 0) @ np.diff(weights.indptr), 300)
    for found in (device.product(*LIKES), kernels.product(*LIKES, *arrays, terms)):
        matrix = scipy.sparse.csr_matrix(found, (12, 300))
        assert matrix.has_sorted_indices
        np.testing.assert_allclose(matrix.toarray(), (LIKED[:, :300] @ weights).toarray(), atol=1e-5)
    np.testing.assert_allclose(device.credit(*LIKES, LISTED), kernels.credit(*LIKES, *arrays, LISTED), atol=1e-6)
    vectors = torch.randn(300, 5)
    np.testing.assert_allclose(device.dots(vectors), kernels.dots(*arrays[:2], vectors.numpy()), atol=1e-5)


def test_the_graph_models_credits():
    shares, gates = RNG.random((LIKED.nnz, 3), np.float32), RNG.random((3, 6), np.float32)
    sent, vectors = torch.randn(2, 400, 6)
    expected = _credit(*LIKES[:2], shares, gates, sent.numpy(), vectors.numpy(), LISTED)
    np.testing.assert_allclose(credit_plainly(*LIKES[:2], shares, gates, sent, vectors, LISTED), expected, atol=1e-4)

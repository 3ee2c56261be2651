"""Choosing among blends on shortlists."""

import numpy as np
import pytest

from mccr_dist.evaluation import validation
from mccr_dist.pipeline.stages import train
from tests.helpers import published, synthetic


@pytest.mark.parametrize("split", ["time", "random"])
def test_a_shortlist_of_every_item_measures_each_blend_as_its_own_lists_do(tmp_path, monkeypatch, split):
    found = []

    def both_ways(*arguments, alike):
        found.extend(validation.measure(*arguments, alike=way) for way in (alike, False))
        return found[0]

    monkeypatch.setattr(train, "measure", both_ways)
    published(tmp_path, synthetic(200, 120, 5000), {"split.kind": split})
    quick, exact = (np.array([tally.ndcg for tally in tallies.values()]) for tallies in found)
    assert np.ptp(exact) > 0.002
    np.testing.assert_allclose(quick, exact, atol=1e-4)

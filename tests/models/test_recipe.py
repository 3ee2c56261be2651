"""A component is added to the default recipe in one file: this one."""

import numpy as np
import pytest

import mccr_dist
from mccr_dist.models.base import Fitted, Model
from mccr_dist.models.default import Default
from mccr_dist.models.mccr.model import Mccr
from mccr_dist.models.registry import MODELS
from mccr_dist.ranking.scorer import OffsetScorer
from tests.helpers import lists_of, settings_for, synthetic

FRAME = synthetic(60, 40, 900)


class Nights(Model):
    """Gives each item a tenth for every training run that has seen it rated."""

    def fit(self, fitting):
        weights = {}
        for which, data in fitting.datasets.items():
            before = fitting.carried(which) or {"nights": 0}
            weights[which] = {"nights": before["nights"] + (data.snapshot.degrees[:, -1] > 0).astype(np.float32)}
        return Fitted(weights)

    def carried_over(self, weights, source, graph, seed):
        places = graph.item_places(source)
        return {"nights": weights["nights"][places] * (places >= 0)}

    def scorer(self, weights, data):
        return OffsetScorer(weights["nights"] / 10)


class WithNights(Default):
    def components(self):
        return super().components() | {"nights": Nights(None)}

    def parts(self, ranker, users):
        return super().parts(ranker, users) | {"nights": ranker.others["nights"].score(users)}


class MccrWithNights(Mccr):
    recipe = f"{__name__}:WithNights"


def explained(result, item):
    recommender = mccr_dist.Recommender.load(result.output)
    first = lists_of(result).query("source == 'model'").iloc[0]
    assert recommender.explain(first.user_id, first.item_id).score == pytest.approx(first.score, abs=1e-4)
    return recommender.explain(first.user_id, item).parts["nights"]


def test_it_is_trained_warm_started_refreshed_and_explained(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "nights", f"{__name__}:MccrWithNights")
    old, late = FRAME.item_id.value_counts().index[[0, -1]]
    own = {"model.encoder": "nights", "split.kind": "auto", "train.warm_start": True}
    cold = mccr_dist.run(settings_for(tmp_path, FRAME[FRAME.item_id != late], own), progress=False)
    assert explained(cold, old) == pytest.approx(0.1)

    warm = mccr_dist.run(settings_for(tmp_path, FRAME, own), progress=False)
    assert warm.metrics["training"]["warm_from"] == cold.run_id
    assert [explained(warm, item) for item in (old, late)] == pytest.approx([0.2, 0.1])

    refreshed = mccr_dist.refresh(output=warm.output, progress=False)
    assert [explained(refreshed, item) for item in (old, late)] == pytest.approx([0.2, 0.1])

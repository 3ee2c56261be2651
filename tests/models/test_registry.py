"""What every registered model does, and how one is added."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from pydantic import Field

import mccr_dist
from mccr_dist.config.model import ModelSettings
from mccr_dist.engines.local import LocalEngine
from mccr_dist.models.base import Fitted, Model
from mccr_dist.models.graph_model import GraphModel
from mccr_dist.models.registry import MODELS, model_class
from mccr_dist.ranking.scorer import OffsetScorer, Scores, combine
from mccr_dist.ratings.synth import synthesize_catalogue
from tests.helpers import assert_same_lists, assert_valid_lists, lists_of, published, settings_for, synthetic
from tests.models.placement import GPU, Misplaced, StandInGpu

FRAME = synthetic()
NO_ALS = pytest.mark.skipif(find_spec("implicit") is None, reason="needs the als extra")
CASES = {name: {"model.encoder": name} for name in MODELS} | {
    "paper": {"preset": "paper"},
    "debiased": {"preset": "debiased"},
    "by time": {"split.kind": "time", "lists.satisfaction": 1},
    "less popular": {"lists.popularity": 0.5, "lists.spread": 0.5, "item_item.weight": 0.5},
    "with rules": {
        "items": synthesize_catalogue(40, 30, 3),
        "lists": {"max_per": {"style": 10}},
        "named_lists.new.new_item_slots": 2,
        "similar.top_n": 3,
    },
    "sharded tables": {"train.shard_above": 0, "items": synthesize_catalogue(40, 30, 3), "train.refit_share": 1},
    "fused": {"lists.fuse_weight": 1, "item_item.weight": 0.5},
    "by a criterion": {"lists.rank_by": "aroma"},
}


# Every comparator publishes in the test of devices. Here one stands for each way of fitting and of scoring.
RUNS = [(name, kind) for name in MODELS if ".comparators." not in MODELS[name] for kind in ("random", "time")]
RUNS += [("dcf", "time"), ("neumf", "time"), ("cfm", "random")]


@pytest.mark.parametrize(("name", "kind"), RUNS)
def test_it_publishes_scores_longer_lists_and_refreshes(tmp_path, name, kind):
    result = published(tmp_path, FRAME, {"model.encoder": name, "split.kind": kind})
    assert_valid_lists(lists_of(result), FRAME, 10)
    longer = mccr_dist.Recommender.load(result.output).recommend(FRAME.user_id, n=12).to_pandas()
    assert_valid_lists(longer, FRAME, 12)
    assert_same_lists(lists_of(mccr_dist.refresh(output=result.output, progress=False)), lists_of(result))


@pytest.mark.parametrize(
    "case", [pytest.param(CASES[name], id=name, marks=[NO_ALS] * (name == "als")) for name in CASES]
)
def test_it_keeps_its_tensors_on_one_device(tmp_path, monkeypatch, case):
    def sampler(workers, name):
        return ThreadPoolExecutor(workers, name, initializer=StandInGpu().__enter__)

    for method in ("device", "task_device"):
        monkeypatch.setattr(LocalEngine, method, lambda self: "cuda")
    monkeypatch.setattr(LocalEngine, "gpu_memory", lambda self: 16 << 30)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr("mccr_dist.training.feed.ThreadPoolExecutor", sampler)
    placed, place = [], StandInGpu.place
    monkeypatch.setattr(StandInGpu, "place", lambda self, result: placed.append(1) or place(self, result))
    with StandInGpu():
        result = published(tmp_path, FRAME, case, {"train.max_steps": 2})
    assert_valid_lists(lists_of(result), FRAME, 10)
    assert placed or not issubclass(model_class(result.metrics["training"]["encoder"]), GraphModel)


def test_the_stand_in_notices_host_indices_into_weights_on_the_gpu():
    with StandInGpu(), pytest.raises(Misplaced):
        torch.nn.functional.embedding(torch.arange(2), torch.ones(3, 2).to(GPU))


class RarestSettings(ModelSettings):
    power: float = Field(default=1, gt=0)


class Rarest(Model):
    Settings = RarestSettings

    def fit(self, fitting):
        counts = {
            which: data.graph.item_degrees(data.with_validation)[:, -1] for which, data in fitting.datasets.items()
        }
        return Fitted({which: {"scores": -(found**self.settings.power)} for which, found in counts.items()})

    def scorer(self, weights, data):
        return OffsetScorer(weights["scores"])


def test_a_model_that_is_no_graph_encoder_is_added_in_one_place(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "rarest", f"{__name__}:Rarest")
    result = published(tmp_path, FRAME, {"model": {"encoder": "rarest", "power": 2}})
    lists = lists_of(result)
    assert_valid_lists(lists, FRAME, 10)
    personal = lists.query("source == 'model'")
    assert personal.score.tolist() == (-(personal.item_id.map(FRAME.item_id.value_counts()) ** 2)).tolist()

    job = settings_for(tmp_path, FRAME)
    rows = mccr_dist.compare(job, variants=["rarest"], seeds=1, progress=False).rows
    assert [row.name for row in rows] == ["popularity", "trending", "ease", "rarest"]
    assert rows[3].mean["ndcg@20"] == pytest.approx(result.metrics["validation"]["systems"]["model"]["ndcg@20"])


def test_combined_scores_are_the_sum_of_their_parts():
    parts = [
        Scores(torch.randn(3, 2), torch.randn(5, 2), torch.randn(5), torch.randn(3, 2)),
        Scores(torch.randn(3, 0), torch.randn(5, 0), None, torch.randn(3, 5)),
        Scores(torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)),
    ]
    np.testing.assert_allclose(combine(*parts).dense(), sum(part.dense() for part in parts), atol=1e-5)

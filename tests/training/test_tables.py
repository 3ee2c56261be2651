"""Sharded tables against whole ones, in this process and on a real process group."""

import multiprocessing
import os

import numpy as np
import pytest
import torch

from mccr_dist import api
from mccr_dist.config import build_job
from mccr_dist.data.shards import GraphStore
from mccr_dist.engines.local import LocalEngine
from mccr_dist.errors import Stopped
from mccr_dist.monitoring.events import Notice, StepDone, ignore
from mccr_dist.params.checkpoints import Checkpoints
from mccr_dist.params.ranks import Ranks
from mccr_dist.params.row_exchange import RowBlocks
from mccr_dist.ratings.synth import synthesize_catalogue
from mccr_dist.store.formats import read_arrays
from mccr_dist.training import tables
from mccr_dist.training.initial import Initializer
from mccr_dist.training.loop import Trainer
from mccr_dist.training.task import TrainingTask
from tests.helpers import assert_valid_lists, folder_of, lists_of, published, settings_for, synthetic
from tests.parts import ALONE

FRAME = synthetic(80, 70, 1200)
SHARDED = {"train.shard_above": 0}
CASES = {
    "a refit afresh": {"train.refit_share": 1},
    "a refit that goes on": {"train.refit_share": 0.5, "model.centre": False},
    "no dense parameter": {"model.criteria": False},
    "by time with categories": {"split.kind": "time", "items": synthesize_catalogue(80, 70, 3)},
    "a table per view": {"model": {"local_vectors": True, "item_criteria": True}, "loss.kind": "cpr"},
}


def assert_alike(one, other, tolerance=2e-5):
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_allclose(other[name], one[name], atol=tolerance, err_msg=name)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_they_reach_the_weights_and_figures_of_whole_tables(tmp_path, monkeypatch, case):
    monkeypatch.setattr(tables, "_CPU_ROWS", 32)
    whole, sharded = (published(tmp_path / str(len(how)), FRAME, case, how) for how in ({}, SHARDED))
    for name in ("selected", "final"):
        assert_alike(*(read_arrays(folder_of(one) / f"model/{name}.safetensors") for one in (whole, sharded)))
    curves = ([point["ndcg@20"] for point in one.metrics["training"]["curve"]] for one in (whole, sharded))
    assert next(curves) == pytest.approx(next(curves), abs=1e-4)


def test_validation_may_rank_only_the_most_rated_items(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "VALIDATED_ITEMS", 40)
    result = published(tmp_path, FRAME, SHARDED, {"split.kind": "time"})
    assert_valid_lists(lists_of(result), FRAME, 10)
    assert all(point["ndcg@20"] > 0 for point in result.metrics["training"]["curve"])


@pytest.mark.parametrize("size", [1, 2, 3, 4, 20])
@pytest.mark.parametrize("rows", [5, 70, 2_000_000])
def test_every_row_has_one_owner_and_the_shares_are_even(rows, size):
    ranks = [RowBlocks(rows, Ranks(ALONE.device, rank, size)) for rank in range(size)]
    held = [blocks.own_rows(torch.arange(rows)) for blocks in ranks]
    assert torch.equal(torch.cat(held).sort().values, torch.arange(rows))
    assert max(map(len, held)) <= rows / size + ranks[0].height
    for blocks, own in zip(ranks, held, strict=True):
        assert all(own[blocks.place(block)][-1] == min((block + 1) * blocks.height, rows) - 1 for block in blocks.own)


def train(settings, run, folder, ranks=ALONE, stop_at=None):
    """Returns the service, the notices and the learner."""
    job, events = build_job(settings), []
    graph, service = GraphStore(run / "graph"), LocalEngine(job, ignore).parameter_service(Checkpoints(run / folder))

    def stopping():
        return stop_at is not None and sum(isinstance(event, StepDone) for event in events) >= stop_at - 1

    trainer = Trainer(TrainingTask(job, graph, service, Initializer(job, graph)), ranks, events.append, stopping)
    try:
        trainer.run()
    except Stopped:
        assert stop_at
    return service, [event.message for event in events if isinstance(event, Notice)], trainer.learner


def rank_of_three(rank, settings, run, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=3)
    _, notices, learner = train(settings, run, "sharded", Ranks(ALONE.device, rank, 3), stop_at=3)
    assert rank or "resuming from the checkpoint of step 2, from storage" in notices
    assert all(len(rows) <= 25 for table in learner.tables.rows.values() for rows in table.values())
    assert not learner.model.tables["item_global"].numel()
    torch.distributed.destroy_process_group()


@pytest.fixture
def site(tmp_path):
    # Four micro-batches, so that two of three ranks have a round in which they only serve rows.
    settings = settings_for(tmp_path, FRAME, {"train": {"micro_batches": 4, "max_steps": 4, "refit_share": 1}})
    return settings, folder_of(api.run_stage("prepare", settings, progress=False))


def sharded(settings):
    return settings | {"train": settings["train"] | {"shard_above": 0}}


def test_one_rank_then_three_and_then_one_reach_the_checkpoint_of_whole_tables(site, tmp_path):
    settings, run = site
    whole = train(settings, run, "whole")[0].newest(ignore)
    train(sharded(settings), run, "sharded", stop_at=2)
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])
    arguments = (sharded(settings), run, tmp_path / "rendezvous")
    torch.multiprocessing.start_processes(rank_of_three, arguments, 3, start_method="forkserver")
    service, notices, _ = train(sharded(settings), run, "sharded")
    assert "resuming from the checkpoint of step 5, from storage" in notices
    assert service.holders[0].held() == []
    assert_alike(whole.arrays, service.newest(ignore).arrays)


@pytest.mark.parametrize("damaged", [[4], [2, 4]])
def test_a_damaged_block_leaves_no_trace_in_a_resumed_run(site, tmp_path, damaged):
    settings, run = sharded(site[0]), site[1]
    expected = train(settings, run, "undisturbed")[0].newest(ignore)
    train(settings, run, "resumed", stop_at=4)
    for version in damaged:
        next(tmp_path.glob(f"**/resumed/v{version:08}/part-009-*.safetensors")).write_bytes(b"lost")
    service, notices, _ = train(settings, run, "resumed")
    assert sum("is damaged" in notice for notice in notices) == len(damaged)
    assert_alike(expected.arrays, service.newest(ignore).arrays, tolerance=0)

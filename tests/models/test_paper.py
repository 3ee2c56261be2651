"""The `paper` preset and the comparators against their equations on dense matrices."""

import pytest
import torch
from torch.nn import functional

from mccr_dist.models.losses import loss_terms
from mccr_dist.params.adam import BETAS
from mccr_dist.training.learner import Learner
from tests import plain
from tests.helpers import VIEWS, small_job
from tests.parts import ALONE, assert_close, compared, encoder_for, in_float64, maker_for, propagated

USERS, ITEMS = 40, 30
VARIANTS = {
    "as published": {},
    "mean for attention": {"model.attention": "mean"},
    "no adjustment": {"model.adjustment": "none"},
    "another gamma": {"model.gamma": 2.5},
    "mlp for the graph": {"model.aggregator": "mlp"},
    "no contrastive loss": {"loss.contrastive_weight": 0},
    "a weight for the mean": {"loss.contrastive_weight": 0.8},
    "no criteria": {"model.criteria": False},
}


def paper_job(*layers):
    chosen = {"model.layers": 4, "loss": {"criteria_weight": 0.6, "temperature": 0.2}, "train.learning_rate": 1e-3}
    return small_job({"preset": "paper", "train.batch_size": 48}, chosen, *layers)


def with_random_w(job, graph):
    """W starts as a multiple of the identity, which would hide a transposed product."""
    encoder, generator = encoder_for(job, graph), torch.Generator().manual_seed(0)
    encoder.transforms.detach().uniform_(-0.6, 0.6, generator=generator)
    return encoder


def test_w_starts_as_six_times_the_identity_but_not_in_an_mlp(tiny):
    graph, identity = tiny()[0], torch.eye(8).expand(4, 8, 8)
    assert torch.equal(encoder_for(paper_job(), graph).transforms, 6 * identity)
    assert encoder_for(paper_job({"model.aggregator": "mlp"}), graph).transforms.abs().max() < 1


def likes(graph, rows, views=VIEWS):
    return plain.adjacency(rows, views, graph.info.users, graph.info.items)


def dense_embeddings(weights, liked, model):
    return plain.mccr(weights, liked, 4, attention=model.attention == "softmax", mlp=model.aggregator == "mlp")


def dense_terms(weights, liked, batch, job, ratings):
    """Equations 10 to 14 on the batch's triples, but for the penalty on the parameters."""
    final = dense_embeddings(weights, liked, job.model)
    scores = functional.leaky_relu(final["user"] @ final["item"].mT, 0.01)
    factors = (plain.distribution(liked) ** job.model.gamma).sigmoid()
    bpr = []
    for view, (group,) in enumerate(batch.comparisons):
        user, i, j = (nodes[:, 0] for nodes in compared(batch, group))
        assert len(user) and liked[view, user, i].all() and not liked[view, user, j].any()
        r = scores[view] * factors[:, view - 1, None] if view and job.model.adjustment == "backdoor" else scores[view]
        bpr.append(-(r[user, i] - r[user, j]).sigmoid().log().mean())
    assert len(bpr) == len(liked)
    terms = {"overall": bpr[0]}
    if len(liked) > 1:
        terms["criteria"] = 0.6 * torch.stack(bpr[1:]).mean()
    if len(liked) > 1 and job.loss.contrastive_weight != 0:
        weight = job.loss.contrastive_weight or 0.8 * (USERS + ITEMS) / ratings  # the sum over nodes, per rating
        sides = [
            final[side][:, batch.blocks.nodes[side][positions]]
            for side, positions in zip(plain.SIDES, batch.contrasted, strict=True)
        ]
        terms["contrastive"] = weight * sum(
            torch.cat([plain.contrastive(side[0], side[view], 0.2) for side in sides]).mean()
            for view in range(1, len(liked))
        )
    return terms


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_losses_and_gradients_equal_the_equations(tiny, changes):
    (graph, rows), job = tiny(), paper_job(changes)
    encoder = with_random_w(job, graph)
    batch, weights = maker_for(job, graph, encoder).make(0, 0), in_float64(encoder)
    found = loss_terms(encoder, batch, job.loss)
    expected = dense_terms(
        weights, likes(graph, rows, VIEWS if job.model.criteria else VIEWS[:1]), batch, job, len(rows)
    )

    assert found.keys() == expected.keys()
    names, parameters = zip(*encoder.named_parameters(), strict=True)
    for term in expected:
        assert_close(found[term], expected[term])
        gradients = torch.autograd.grad(found[term], parameters, retain_graph=True, materialize_grads=True)
        dense = torch.autograd.grad(
            expected[term], [weights[name] for name in names], retain_graph=True, materialize_grads=True
        )
        assert max(gradient.abs().max() for gradient in dense) > 1e-3
        for gradient, reference in zip(gradients, dense, strict=True):
            assert_close(gradient, reference, 2e-6)


@pytest.mark.parametrize("shards", [1, 3])
def test_batch_inference_equals_the_equations(tiny, shards):
    (graph, rows), job = tiny(shards), paper_job()
    encoder = with_random_w(job, graph)
    expected = dense_embeddings(in_float64(encoder), likes(graph, rows), job.model)
    users, items = propagated(encoder, graph)
    assert_close(users, expected["user"])
    assert_close(items, expected["item"])


def test_the_contrastive_loss_runs_over_the_nodes_of_the_batch(tiny):
    (graph, _), job = tiny(), paper_job({"train.batch_size": 6})
    batch = maker_for(job, graph, encoder_for(job, graph)).make(0, 0)
    targets = [compared(batch, group)[:2] for (group,) in batch.comparisons]
    for index, side in enumerate(plain.SIDES):
        nodes = batch.blocks.nodes[side][batch.contrasted[index]].tolist()
        assert len(set(nodes)) == len(nodes) <= 6
        assert set(nodes) >= {node for ends in targets for node in ends[index].flatten().tolist()}


@pytest.mark.parametrize("key", ["l2", "lambda2"])
def test_the_penalty_on_the_parameters_reaches_adam_as_weight_decay(tiny, key):
    graph, rows = tiny()
    job = paper_job({f"loss.{key}": 0.01 * (len(rows) if key == "lambda2" else 1)})
    encoder = with_random_w(job, graph)
    maker, weights, learner = maker_for(job, graph, encoder), in_float64(encoder), Learner(encoder, job, ALONE)
    adam = torch.optim.Adam(weights.values(), 1e-3, betas=BETAS)
    for step in range(3):
        batch = maker.make(step, 0)
        learner.step([batch], per_step=1, averaged=step)
        adam.zero_grad()
        penalty = 0.01 * sum(weight.square().sum() for weight in weights.values())
        (sum(dense_terms(weights, likes(graph, rows), batch, job, len(rows)).values()) + penalty).backward()
        adam.step()
    state = learner.state()
    for name, weight in weights.items():
        assert_close(state[f"adam/exp_avg/{name}"], adam.state[weight]["exp_avg"], 1e-6)
        assert_close(state[f"average/{name}"], weight)


def comparator(tiny, name):
    graph, rows = tiny(2)
    job = small_job({"model": {"encoder": name, "layers": 2, "rating_weights": 0, "criteria": True, "init": 0.5}})
    encoder = encoder_for(job, graph)
    return propagated(encoder, graph), in_float64(encoder), likes(graph, rows)


@pytest.mark.parametrize(("name", "layers", "views"), [("mf", 0, 1), ("lightgcn", 2, 1), ("lightgcn-mc", 2, 4)])
def test_light_gcn_and_its_kin(tiny, name, layers, views):
    (users, items), weights, liked = comparator(tiny, name)
    parts = [
        plain.light_gcn(weights[f"tables.user_view{k}"], weights[f"tables.item_view{k}"], liked[k], layers)
        for k in range(views)
    ]
    assert_close(torch.cat([users[0], items[0]]), torch.cat(parts, dim=1))


def test_ngcf(tiny):
    (users, items), weights, liked = comparator(tiny, "ngcf")
    expected = plain.ngcf(weights["tables.user_view0"], weights["tables.item_view0"], liked[0], weights["transforms"])
    assert_close(torch.cat([users[0], items[0]]), expected)


def test_cpa_lgc(tiny):
    (users, items), weights, liked = comparator(tiny, "cpa-lgc")
    assert_close(torch.cat([users[0], *items]), plain.cpa_lgc(weights, liked, 2))

"""A small network learns the odds of each item that a user has, against all new ones, from the hits that came next."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mccr_dist.data.features import ItemFeatures
from mccr_dist.data.snapshot import Snapshot
from mccr_dist.models.repeats.features import FEATURES, Log
from mccr_dist.store.formats import Arrays

SAMPLED_ROWS = 1_000_000
"""The fit reads the first shards, until it has so many rows."""
MOMENTS = 32
MOMENT_PAIRS = 30_000
STEPS = 400
HIDDEN = 32
LEARNING_RATE = 0.01
NETWORK = ("hidden", "hidden_bias", "output")


def log_odds(network: list[Tensor], features: Tensor, shares: Tensor) -> Tensor:
    """An untrained network leaves each pair's odds at its share of the user's rows."""
    hidden, bias, output = network
    return shares.log() + torch.cat([features, (features @ hidden + bias).tanh()], dim=1) @ output


@dataclass(frozen=True)
class Examples:
    """The listable pairs of some users at a moment, and which were a `hit` in the next window, as were so many `new`
    items of each user."""

    features: Tensor
    shares: Tensor
    user: Tensor
    hit: Tensor
    new: Tensor

    def loss(self, network: list[Tensor]) -> Tensor:
        """A softmax over a user's own items and one class for all new ones. A user weighs the root of their hits."""
        odds, zeros = log_odds(network, self.features, self.shares).clamp(max=20), torch.zeros(len(self.new))
        hits = self.new.index_add(0, self.user, self.hit)
        losses = hits * zeros.index_add(0, self.user, odds.exp()).log1p() - zeros.index_add(
            0, self.user, odds * self.hit
        )
        return (losses * hits.clamp(min=1).rsqrt()).sum() / hits.sqrt().sum().clamp(min=1)


def fit_repeats(snapshot: Snapshot, seed: int) -> Arrays:
    """The network, and the `items`' features at the snapshot's moment. Without times nothing can be learned."""
    if not snapshot.clock.dated:
        return {}
    graph, rng, logs = snapshot.graph, np.random.default_rng(seed), list[Log]()
    while len(logs) < graph.info.shards and sum(len(log.pair) for log in logs) < SAMPLED_ROWS:
        logs.append(Log.of(snapshot, graph.shard(len(logs))))
    moments = snapshot.clock.training_moments
    moments = moments[moments < snapshot.moment][::-1][: 2 * MOMENTS : 2].tolist()
    batches = [found for moment in moments for found in _examples(snapshot.at(moment), logs, rng)]

    starts = rng.standard_normal((FEATURES, HIDDEN)) / FEATURES**0.5, np.zeros(HIDDEN), np.zeros(FEATURES + HIDDEN)
    network = [torch.tensor(start, dtype=torch.float32, requires_grad=True) for start in starts]
    optimiser = torch.optim.AdamW(network, betas=(0.9, 0.99), weight_decay=0.1)
    for step in range(STEPS if batches else 0):
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / STEPS)
        optimiser.zero_grad()
        batches[rng.integers(len(batches))].loss(network).backward()
        optimiser.step()

    state = snapshot.item_state()
    items = np.hstack([ItemFeatures.of(state, snapshot.ages)(state), _rates(snapshot, logs)]).astype(np.float32)
    return {name: weights.detach().numpy() for name, weights in zip(NETWORK, network, strict=True)} | {"items": items}


def _rates(snapshot: Snapshot, logs: list[Log]) -> np.ndarray:
    ages, items = snapshot.ages, snapshot.graph.info.items
    return np.mean([log.before(snapshot.moment).repeat_rates(ages, items) for log in logs], axis=0)


def _examples(past: Snapshot, logs: list[Log], rng: np.random.Generator) -> list[Examples]:
    """Of a sample of each shard's users who had a row before the moment and a hit in the window after it."""
    clock, moment, rates, found = past.clock, past.moment, _rates(past, logs), []
    end = np.searchsorted(clock.elapsed, clock.elapsed[moment] + clock.window)
    for log in logs:
        shard, coming = log.shard, np.zeros(len(log.shard.user), bool)
        coming[log.pair[log.hit & (log.period >= moment) & (log.period < end)]] = True
        known = past.history(shard).period < moment
        had, hits = (np.bincount(shard.user[pairs], minlength=shard.users) for pairs in (known, coming))
        users = rng.permutation(np.flatnonzero(had * hits))
        users = np.sort(users[np.cumsum(had[users]) - had[users] < MOMENT_PAIRS / len(logs)])
        own, theirs = Log.of(past, shard.of_users(users)), np.isin(shard.user, users, kind="table")
        if not len(pairs := own.listable):
            continue
        items, places = np.unique(own.shard.item[pairs], return_inverse=True)
        of_items = np.hstack([past.item_sample.features(past.item_state(items)), rates[items]])[places]
        features = np.hstack([own.features(past.ages, pairs), of_items])
        new = np.bincount(own.shard.user, (coming & ~known)[theirs], len(users))
        features, shares, hit, new = (
            one.astype("f4") for one in (features, own.shares()[pairs], coming[theirs][pairs], new)
        )
        found.append(Examples(*map(torch.from_numpy, (features, shares, own.shard.user[pairs].astype("i8"), hit, new))))
    return found

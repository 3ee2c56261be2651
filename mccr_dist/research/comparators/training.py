"""Training a comparator that is a `Network`: one task on a CPU, with all the ratings in memory and no checkpoints."""

import copy
import math
import time
from collections.abc import Collection
from dataclasses import asdict
from typing import cast

import numpy as np
import torch

from mccr_dist.config import Job
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import InputError, TrainingError
from mccr_dist.evaluation.accuracy import accuracy_sums
from mccr_dist.models.base import Fitted, Which
from mccr_dist.models.losses import Comparisons
from mccr_dist.models.ops.device import denormals_flushed, torch_threads
from mccr_dist.models.registry import model_of
from mccr_dist.params.adam import BETAS
from mccr_dist.ranking.scorer import Scorer, UserBatch
from mccr_dist.research.comparators.network import Batch, NetworkModel
from mccr_dist.research.comparators.ratings import Ratings
from mccr_dist.training.negatives import ranking_rows
from mccr_dist.training.progress import Progress

CUTOFF = 20
_BLOCK_USERS = 1024


class NetworkLearner:
    """A new network, from torch's own random state, and its optimiser."""

    def __init__(self, job: Job, graph: GraphStore) -> None:
        self._job = job
        self.network = cast(NetworkModel, model_of(job.model)).network(job.model, graph.info)
        l2, groups = job.loss.penalty(graph.info.training_ratings), []
        for name, parameter in self.network.named_parameters():
            per_row = job.loss.row_l2 / len(parameter) if name.startswith("tables.") else 0
            groups.append({"params": [parameter], "weight_decay": 2 * (l2 + per_row)})
        self._optimiser = torch.optim.Adam(groups, job.train.learning_rate, betas=BETAS, fused=True)

    def batch(self, ratings: Ratings, step: int) -> Batch:
        """A step's batch, which follows from the seed and the step."""
        job, rng, likes = self._job, np.random.default_rng([self._job.seed, step]), len(ratings.likes)
        size = min(job.train.batch_size or math.ceil(job.train.target_share * likes), likes)

        def comparisons(targets: np.ndarray) -> list[Comparisons]:
            parts = ranking_rows(ratings, targets, np.ones(len(targets), np.float32), 0, ratings.pool, job.loss, rng)
            return [
                Comparisons(
                    ratings.pairs(np.tile(rows.users.ravel(), 2), np.append(rows.liked, rows.unobserved)),
                    rows.users.shape[1],
                    rows.keep,
                    torch.from_numpy(rows.weights),
                )
                for rows in parts
            ]

        targets = np.sort(rng.choice(ratings.likes, size, replace=False))
        return Batch(ratings, size / likes, targets, step * size / likes, rng, comparisons)

    def step(self, ratings: Ratings, step: int) -> float:
        """Learn from one batch, and return its loss.

        Raises:
            TrainingError: The loss is not finite.
        """
        loss = self.network.loss(self.batch(ratings, step))
        if not loss.isfinite():
            raise TrainingError(f"The loss is not finite at step {step + 1}. Lower train.learning_rate.")
        loss.backward()
        self._optimiser.step()
        self._optimiser.zero_grad()
        return loss.item()


def train_network(job: Job, graph: GraphStore, kept: Collection[Which]) -> Fitted:
    """Select a network on the validation rows, and refit it with them, by the rules of the `train` section.

    Raises:
        InputError: The job asks for a correction that only the graph encoders' loss has.
        TrainingError: No training rating is liked, or the loss is not finite.
    """
    if job.loss.popularity != "none":
        raise InputError(f"loss.popularity needs a graph encoder, such as mf, and {job.model.encoder} is none.")
    with torch.random.fork_rng(devices=[]), torch_threads(job.train.threads), denormals_flushed():
        torch.default_generator.manual_seed(job.seed)
        started, progress = time.perf_counter(), Progress(job.train.max_steps)
        learner, ratings = NetworkLearner(job, graph), Ratings.of(graph, with_validation=False)
        if not len(ratings.likes):
            raise TrainingError("No training rating is liked. Lower graph.thresholds.overall, or split.share.")
        while progress.step < progress.phase_end:
            loss = learner.step(ratings, progress.step)
            progress.step += 1
            if progress.sync_is_due(job.train):
                stored = learner.network.stored(ratings)
                scorer = learner.network.scorer(stored, job.model, graph.info)
                figures = _accuracy(scorer, graph, job.train.validation_users)
                point = {"step": progress.step, "seconds": time.perf_counter() - started, "losses": {"overall": loss}}
                progress.curve.append(point | figures)
                if progress.record(figures.get("ndcg@20"), job.train):
                    selected, best = stored, copy.deepcopy(learner.network.state_dict())

        weights: dict[Which, dict[str, np.ndarray]] = {"selected": selected}
        progress.start_refit(job.train)
        if "final" in kept:
            ratings = Ratings.of(graph, with_validation=True)
            if progress.starts_afresh(job.train):
                learner = NetworkLearner(job, graph)
            else:
                learner.network.load_state_dict(best)
            for step in range(progress.phase_end - progress.step):
                learner.step(ratings, step + progress.best_step * (not progress.starts_afresh(job.train)))
            progress.step, weights["final"] = progress.phase_end, learner.network.stored(ratings)
    progress.seconds = time.perf_counter() - started
    return Fitted(weights, asdict(progress))


def _accuracy(scorer: Scorer, graph: GraphStore, most_users: int) -> dict[str, float]:
    """Recall@20 and NDCG@20 on the validation rows; nothing where nobody likes one."""
    info, sums = graph.info, np.zeros(4)
    for index in range(info.shards):
        everyone = UserBatch.of(graph, index, with_validation=False)
        truth = everyone.shard.truth(info.items)
        judges = np.flatnonzero(truth.getnnz(axis=1))[: math.ceil(most_users / info.shards)]
        for start in range(0, len(judges), _BLOCK_USERS):
            users = everyone[judges[start : start + _BLOCK_USERS]]
            lists = scorer.score(users).top(CUTOFF, users.rated, np.arange(info.rated_items))[1]
            sums += accuracy_sums(lists, truth[users.rows], CUTOFF)
    count, _, recall, ndcg = sums.tolist()
    return {"recall@20": recall / count, "ndcg@20": ndcg / count} if count else {}

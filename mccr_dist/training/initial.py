"""The weights that a graph encoder's training starts from."""

from dataclasses import dataclass
from typing import cast

import torch

from mccr_dist.config import Job
from mccr_dist.data.shards import GraphStore
from mccr_dist.models.encoder import Encoder
from mccr_dist.models.graph_model import GraphModel
from mccr_dist.models.registry import model_of
from mccr_dist.models.store import ModelStore
from mccr_dist.store.formats import from_stored
from mccr_dist.training.progress import Progress
from mccr_dist.training.task import steps_per_pass

# A window's validation is noisy, and an early model that wins by luck would cut the refit short.
TIMED_STEPS = 60


@dataclass(frozen=True)
class Initializer:
    """The weights that training starts from: new ones, or those of `source`.

    A warm selection goes on from the selected model, which has seen no validation row, and its refit from the final.
    """

    job: Job
    graph: GraphStore
    source: ModelStore | None = None

    @property
    def model(self) -> GraphModel:
        return cast(GraphModel, model_of(self.job.model))

    def __call__(self, refit: bool = False) -> tuple[Encoder, Progress]:
        job, source = self.job, self.source
        if source is None:
            encoder = self.model.new(self.graph.info, job.seed)
            likes = torch.tensor(self.graph.item_degrees(refit), dtype=torch.float32)
            encoder.start_from(likes, torch.tensor(self.graph.categories[1]))
            self.model.prefit(encoder, self.graph, refit)
            least = max(job.train.min_steps, TIMED_STEPS) * encoder.timed
            first = min(max(least, steps_per_pass(job, self.graph.info.shards)), job.train.max_steps)
            return encoder, Progress(
                job.train.max_steps, cold_ratings=sum(self.graph.info.shard_ratings), first_eligible=first
            )
        info = source.info()
        stored = source.weights("final" if refit else "selected", info)
        assert stored is not None
        weights = self.model.carried_over(stored, source.graph, self.graph, job.seed)
        progress = from_stored(Progress, info.training).warm(job.train, source.run.id)
        return self.model.trained(weights, self.graph.info), progress

"""From a list's settings to its ranker: the dials, the filters and the site's rules."""

from dataclasses import replace

import numpy as np

from mccr_dist.config import Job
from mccr_dist.models.base import Dataset
from mccr_dist.models.store import ModelInfo
from mccr_dist.pipeline.scoring import with_dials
from mccr_dist.ranking.ranker import Ranker
from mccr_dist.ranking.rules import Caps, NewItems


def list_ranker(ranker: Ranker, info: ModelInfo, data: Dataset, job: Job, allowed: np.ndarray) -> Ranker:
    """`allowed` are the items that the filters leave. Of those, the unrated can only fill places for new items."""
    lists, graph = job.lists, data.graph
    new = NewItems.of(graph, allowed, lists.new_item_slots, job.top_n) if lists.new_item_slots else None
    rated = allowed[allowed < graph.info.rated_items]
    caps = Caps.of(graph.catalogue, lists.max_per, allowed if new else rated) if lists.max_per else None
    return replace(with_dials(ranker, info, data, lists), candidates=rated, caps=caps, new_items=new)

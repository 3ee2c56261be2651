"""The files that narrow who gets a list and what may be in it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns
from mccr_dist.config import Job
from mccr_dist.errors import InputError
from mccr_dist.graph.shards import GraphStore
from mccr_dist.ratings import read_ids
from mccr_dist.store import Location


@dataclass(frozen=True)
class Filters:
    allow: pa.Array | None
    deny: pa.Array | None
    users: pa.Array | None

    @classmethod
    def read(cls, job: Job) -> "Filters":
        def ids(uri: str | None, column: str) -> pa.Array | None:
            return None if uri is None else pc.unique(read_ids(Location.of(uri, job.storage), column))

        lists = job.lists
        found = cls(
            ids(lists.allow_items, columns.ITEM), ids(lists.deny_items, columns.ITEM), ids(lists.users, columns.USER)
        )
        if found.users is not None and not len(found.users):
            raise InputError(f"lists.users names {lists.users}, which holds no id. Fill it, or remove the setting.")
        return found

    def candidates(self, graph: GraphStore) -> np.ndarray:
        """The indices of the items that may be listed."""
        ids = graph.items[columns.ITEM]
        kept = np.ones(len(ids), bool) if self.allow is None else pc.is_in(ids, self.allow).to_numpy()
        if self.deny is not None:
            kept = kept & ~pc.is_in(ids, self.deny).to_numpy()
        if not kept.any():
            raise InputError(
                "lists.allow_items and lists.deny_items leave no rated item to list. Check that their ids are spelled "
                "as in the ratings."
            )
        return np.flatnonzero(kept)


def require_rankable(job: Job, views: list[str]) -> None:
    """Refuse a ranking by criteria that the input or the model does not have."""
    lists, model = job.lists, job.model
    if lists.rank_by not in views:
        raise InputError(f"lists.rank_by is {lists.rank_by}, but the input has only {', '.join(views)}.")
    scores_criteria = len(views) > 1 and model.criteria and model.encoder in ("mccr", "cpa-lgc")
    if (lists.rank_by != columns.OVERALL or lists.fuse_weight) and not scores_criteria:
        raise InputError(
            "lists.rank_by and lists.fuse_weight need criterion scores. Use input with criteria, "
            "model.criteria: true, and model.encoder: mccr or cpa-lgc."
        )

"""What the prepare stage makes of the kinds of event, once it has counted them."""

from contextlib import suppress
from typing import Any

import numpy as np

from mccr_dist.data.events import MOST_KINDS
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import DamagedFile
from mccr_dist.pipeline.context import Context
from mccr_dist.pipeline.stages.prepare_tasks import EVENTS, RATINGS, Counted
from mccr_dist.ratings.kinds import KindCounts, overlap_warnings
from mccr_dist.store.runs import RunFolder

# Of the 64 bits of an edge's mask, one is the sign and one may be for dislikes.
_MOST_VIEWS = 62


def kinds_with_views(context: Context, counted: Counted, summary: dict[str, Any]) -> list[str]:
    """The commonest kinds, if there are several; in a refresh, those of its model. Adds all kinds to the `summary`."""
    assert context.reading is not None
    kinds = sum((shard.kinds for shard in counted.shards), KindCounts())
    summary["warnings"] += kinds.review(context.job.input)
    if rows := kinds.commonest():
        rated, other = (counted.items[name].to_numpy() > 0 for name in (RATINGS, EVENTS))
        items = {"ratings": rated, "events": other, "both": rated & other}
        overlap = {
            "users": {name: kinds.users[name] for name in items},
            "items": {name: int(np.count_nonzero(marked)) for name, marked in items.items()},
        }
        summary |= {"kinds": {kind: {"rows": count} for kind, count in rows.items()}, "overlap": overlap}
        summary["warnings"] += overlap_warnings(overlap)
    if context.refreshes:
        with suppress(DamagedFile):
            return GraphStore(RunFolder(context.run.output, context.refreshes) / "graph").info.kinds
    room = min(MOST_KINDS, max(_MOST_VIEWS - len(context.reading.plan.views), 0))
    return sorted(kinds.commonest(room)) if len(rows) > 1 else []

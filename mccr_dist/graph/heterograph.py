"""A shard as a DGL heterograph."""

import os
import sys
import types
from typing import Any

import numpy as np
import torch

from mccr_dist.data.views import in_view
from mccr_dist.graph.edges import ShardEdges
from mccr_dist.graph.wiring import OTHER, SIDES, Side


def _import_dgl() -> Any:
    """DGL without `dgl.distributed`, which fails to import beside a current torch and unpickles what it is sent."""
    os.environ.setdefault("DGLBACKEND", "pytorch")
    if "dgl" not in sys.modules:
        stand_in = types.ModuleType("dgl.distributed")
        vars(stand_in).update({name: type(name, (), {}) for name in ("DistGraph", "DistDataLoader")})
        sys.modules[stand_in.__name__] = stand_in
    threads = torch.get_num_threads()
    import dgl

    torch.set_num_threads(threads)  # importing DGL halves it
    return dgl


dgl = _import_dgl()


def edge_type(receiver: Side, view: int | None) -> tuple[str, str, str]:
    """The edges into one side: those of a view, or with None, all rated ones."""
    return OTHER[receiver], f"{'rated' if view is None else f'view{view}'}_to_{receiver}", receiver


def members(edges: ShardEdges, view: int | None, among: np.ndarray | None = None) -> np.ndarray:
    """The shard's edge behind each of an edge type's ids."""
    among = np.ones(len(edges), bool) if among is None else among
    return np.flatnonzero(among if view is None else among & in_view(edges.message_masks, view))


def heterograph(edges: ShardEdges, views: list[int | None] | None = None, among: np.ndarray | None = None) -> Any:
    """A graph with an edge type per direction and view; by default every view, and the rated edges.

    `among` marks the only edges that it is to have.
    """
    relations: dict[tuple[str, str, str], tuple[torch.Tensor, torch.Tensor]] = {}
    for view in [*range(edges.views), None] if views is None else views:
        chosen = members(edges, view, among)
        ends = {side: torch.from_numpy(edges.ends[side][chosen]) for side in SIDES}
        relations |= {edge_type(side, view): (ends[OTHER[side]], ends[side]) for side in SIDES}
    return dgl.heterograph(relations, num_nodes_dict=edges.counts, idtype=torch.int32)

"""The encoders that MCCR is compared with."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mccr_dist.config.model import ModelSettings
from mccr_dist.model.encoder import SIDES, Embeddings, Encoder, Route, Side, Sizes, State, Wiring, mean


class LightGcn(Encoder):
    """LightGCN on the overall view; `mf` is no layers, and `lightgcn-mc` one LightGCN per view, concatenated."""

    def __init__(self, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        criteria = sizes.criteria if settings.criteria and settings.encoder == "lightgcn-mc" else 0
        layers = 0 if settings.encoder == "mf" else settings.layers
        routes = dict.fromkeys(SIDES, Route(1 + criteria))
        self.wiring = Wiring((SIDES,) * layers, routes, criteria, rating_weights=settings.rating_weights)
        for side in SIDES:
            for view in range(1 + criteria):
                self.add_table(side, f"view{view}")
        self.add_bias()

    def start(self, side: Side, nodes: Tensor) -> State:
        return State(None, [self.rows(side, f"view{view}", nodes) for view in range(1 + self.wiring.criteria)])

    def update(self, layer: int, side: Side, state: State, received: Tensor) -> State:
        return State(None, list(received))

    def combine(self, side: Side, states: list[State]) -> Embeddings:
        by_view = zip(*(state.views for state in states), strict=True)
        return Embeddings(torch.cat([mean(list(layers)) for layers in by_view], dim=1))


class Ngcf(LightGcn):
    """NGCF: a learned layer over the sum and the product of a node and its neighbours; layers are concatenated."""

    def __init__(self, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.transforms = self.matrices(settings.layers, 2)

    def update(self, layer: int, side: Side, state: State, received: Tensor) -> State:
        own, neighbours = state.views[0], received[0]
        on_sum, on_product = self.transforms[layer]
        mixed = (own + neighbours) @ on_sum.T + (own * neighbours) @ on_product.T
        return State(None, [functional.leaky_relu(mixed, 0.2)])

    def combine(self, side: Side, states: list[State]) -> Embeddings:
        return Embeddings(torch.cat([state.views[0] for state in states], dim=1))


class CpaLgc(Encoder):
    """CPA-LGC (Park et al., KDD 2023): a node per item and view, and two LightGCN streams, held side by side.

    The second stream pairs learned user preferences with a fixed random vector per view. PairNorm here scales each
    node by itself and does not centre, since a sampled block has no mean over all nodes.
    """

    prototypes: Tensor

    def __init__(self, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.scored_criteria = sizes.criteria if settings.criteria else 0
        views = 1 + self.scored_criteria
        routes = dict.fromkeys(SIDES, Route(views, degrees="expanded"))
        self.wiring = Wiring((SIDES,) * settings.layers, routes, views - 1, rating_weights=settings.rating_weights)
        self.add_table("user", "global")
        self.add_table("user", "preference")
        for view in range(views):
            self.add_table("item", f"view{view}")
        self.add_bias()
        self.register_buffer("prototypes", nn.init.xavier_uniform_(torch.empty(views, settings.dim)))

    def start(self, side: Side, nodes: Tensor) -> State:
        if side == "user":
            streams = [(self.rows(side, "global", nodes), self.rows(side, "preference", nodes))]
        else:
            streams = [
                (self.rows(side, f"view{view}", nodes), prototype.expand(len(nodes), -1))
                for view, prototype in enumerate(self.prototypes)
            ]
        return State(None, [self._pair_norm(torch.cat(pair, dim=1)) for pair in streams])

    def update(self, layer: int, side: Side, state: State, received: Tensor) -> State:
        return State(
            None, [self._pair_norm(vectors) for vectors in ([received.mean(0)] if side == "user" else received)]
        )

    def combine(self, side: Side, states: list[State]) -> Embeddings:
        by_view = zip(*(state.views for state in states), strict=True)
        final = [self._streams(self._pair_norm(mean(list(layers)))).sum(1) for layers in by_view]
        return Embeddings(final[0], final[1:])

    def _streams(self, vectors: Tensor) -> Tensor:
        return vectors.view(len(vectors), 2, self.settings.dim)

    def _pair_norm(self, vectors: Tensor) -> Tensor:
        return functional.normalize(self._streams(vectors), dim=2).flatten(1)

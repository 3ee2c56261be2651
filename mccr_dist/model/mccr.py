"""The MCCR encoder (Guo et al., ACM TOIS 2025). Equation numbers are the paper's; see docs/method.md."""

import torch
from torch import Tensor, nn

from mccr_dist.config.model import ModelSettings
from mccr_dist.model.encoder import SIDES, Embeddings, Encoder, Route, Side, Sizes, State, Wiring, mean
from mccr_dist.model.mixing import mix
from mccr_dist.model.sparse import centred_rows


def _wiring(settings: ModelSettings, criteria: int) -> Wiring:
    views = 1 + criteria + settings.dislikes
    item_views = views if settings.item_criteria else 1
    routes: dict[Side, Route]
    if settings.normalisation == "mean":
        routes = {"user": Route(views, 1, 0), "item": Route(item_views, 1, 0)}
    elif settings.local_vectors:
        routes = {"user": Route(views, 0.5, settings.popularity_power, unit_gain=True), "item": Route(item_views)}
    else:
        routes = {
            "user": Route(views, 0.5, settings.popularity_power, "rated", unit_gain=True),
            "item": Route(item_views, degrees="rated"),
        }
    layers: list[tuple[Side, ...]] = [
        SIDES if settings.user_vectors else (SIDES[layer % 2],) for layer in range(settings.layers)
    ]
    return Wiring(tuple(layers), routes, criteria, settings.dislikes, settings.rating_weights)


class Mccr(Encoder):
    """Per-view aggregation (6), attention over the criteria (7, 8) and a mean over the layers (9)."""

    def __init__(self, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.scored_criteria = sizes.criteria if settings.criteria else 0
        self.wiring = _wiring(settings, self.scored_criteria)
        views = self.wiring.routes["user"].views
        for side in SIDES if settings.user_vectors else SIDES[1:]:
            self.add_table(side, "global")
            for view in range(views if settings.local_vectors else 0):
                self.add_table(side, f"view{view}")
        self.add_bias()
        if settings.centre:  # each item's weight in the mean
            self.tables["item_share"] = nn.Parameter(torch.ones(sizes.items), requires_grad=False)
        attends = self.scored_criteria > 1 and settings.attention == "softmax"
        self.transforms = self.matrices(settings.layers) if settings.transform else None
        self.attention = self.matrices(settings.layers, 2) if attends else None
        gated = views > 1 and settings.gates
        self.gates = nn.Parameter(torch.zeros(settings.layers, views - 1, settings.dim)) if gated else None

    def start_from(self, likes: Tensor) -> None:
        super().start_from(likes)
        if self.settings.centre:
            self.tables["item_share"].copy_(likes[:, 0] ** 0.75)

    def start(self, side: Side, nodes: Tensor) -> State:
        if f"{side}_global" not in self.tables:
            return State(None)
        if side == "item" and self.settings.centre:
            shares = self.tables["item_share"]
            whole = centred_rows(self.tables["item_global"], nodes, shares / shares.sum().clamp(min=1e-12))
        else:
            whole = self.rows(side, "global", nodes)
        views = range(self.wiring.routes[side].views)
        local = self.settings.local_vectors
        return State(whole, [self.rows(side, f"view{view}", nodes) if local else whole for view in views])

    def messages(self, state: State) -> list[Tensor]:
        assert state.whole is not None
        return state.views if self.settings.local_vectors else [state.whole]

    def update(self, layer: int, side: Side, state: State, received: Tensor) -> State:
        views = torch.stack(state.views) if self.settings.aggregator == "mlp" else received
        if self.transforms is not None:
            views = views @ self.transforms[layer].T
        if state.whole is not None:  # an item always has one
            views = torch.add(state.whole[None], views, alpha=self.settings.item_gain if side == "item" else 1)
        views = self._activate(views)
        if len(views) == 1:
            only = views.squeeze(0)
            return State(only, [only])
        parts = list(views)
        query = torch.zeros_like(parts[0])
        if self.attention is not None:  # (W1 h^k) . (W2 h^0) is h^k . (W1' W2 h^0), which takes one product
            first, second = self.attention[layer]
            query = parts[0] @ (second.T @ first)
        gates = views.new_ones(len(views) - 1, views.shape[2]) if self.gates is None else self.gates[layer]
        whole, attention = mix(views, query, gates, self.scored_criteria)
        return State(self._activate(whole), parts, attention)

    def combine(self, side: Side, states: list[State]) -> Embeddings:
        overall = mean([state.whole for state in states if state.whole is not None])
        criteria = range(1, min(self.wiring.routes[side].views, 1 + self.scored_criteria))
        views = [mean([state.views[view] for state in states if state.views]) for view in criteria]
        if side == "item" or self.settings.user_length is None:
            return Embeddings(overall, views)
        scale = self.settings.user_length * (overall.square().sum(1, keepdim=True) + 1e-6).rsqrt()
        return Embeddings(overall * scale, views, scale=scale)

    def _activate(self, vectors: Tensor) -> Tensor:
        return vectors.relu() if self.settings.transform else vectors

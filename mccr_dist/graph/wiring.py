"""What an encoder asks of the graph, and the sampled blocks that it gets."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from mccr_dist.graph.hops import Hop

Side = Literal["user", "item"]
SIDES: tuple[Side, Side] = ("user", "item")
OTHER: dict[Side, Side] = {"user": "item", "item": "user"}


@dataclass(frozen=True)
class Route:
    """How one side aggregates: its first `views` views, each message divided by both ends' degrees to a power.

    `degrees` says which: those in the `view` at hand; those over all `rated` edges, so that every view has the same
    weights and takes one shared message; or `expanded`, where a user's is the sum over the views.
    `unit_gain` rescales the sender's factor to a mean square of 1 over the edges.
    """

    views: int
    own_power: float = 0.5
    sender_power: float = 0.5
    degrees: Literal["view", "rated", "expanded"] = "view"
    unit_gain: bool = False


@dataclass(frozen=True)
class Wiring:
    """What an encoder needs of the graph. `layers` lists the sides that aggregate at each layer.

    With `timed`, the graph is as it was at a moment, and a user's later ratings weigh more. The last views are
    those of so many `kinds` of event.
    """

    layers: tuple[tuple[Side, ...], ...]
    routes: dict[Side, Route]
    criteria: int = 0
    dislikes: bool = False
    rating_weights: float = 0
    timed: bool = False
    kinds: int = 0


@dataclass(frozen=True)
class Blocks:
    """A sampled neighbourhood. The nodes left after each layer, `counts[layer]`, are a prefix of `nodes`.

    `features` are those of the seeds, for exposure.
    """

    nodes: dict[Side, Tensor]
    hops: list[dict[Side, Hop]]
    counts: list[dict[Side, int]]
    features: dict[Side, Tensor] | None = None

"""What every stage is given."""

import threading
from dataclasses import dataclass, field

from mccr_dist.config import Job
from mccr_dist.graph.shards import GraphStore
from mccr_dist.monitoring.events import Emit, Notice
from mccr_dist.params.service import ParameterService
from mccr_dist.pipeline.engine import Engine
from mccr_dist.store.runs import RunFolder


@dataclass
class StopRequest:
    """SIGTERM ends a stage at once, unless the stage has something to save first and so `defers` it."""

    requested: threading.Event = field(default_factory=threading.Event)
    defers: bool = False


@dataclass
class Context:
    """`service` is the parameter service while it is up."""

    job: Job
    run: RunFolder
    graph: GraphStore
    engine: Engine
    emit: Emit
    stop: StopRequest = field(default_factory=StopRequest)
    service: ParameterService | None = None

    @property
    def shards(self) -> range:
        return range(self.graph.info.shards)

    def warn(self, message: str) -> None:
        self.emit(Notice(message, warning=True))

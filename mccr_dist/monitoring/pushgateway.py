"""Leaving a run's metrics on a Pushgateway, since a batch job can end between two scrapes.

Each pipeline has two groups. `record="last_run"` is replaced by every run. `record="last_success"` is written only
by a run that published, so that no failure erases it.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import Metric, push_to_gateway, pushadd_to_gateway
from prometheus_client.exposition import basic_auth_handler
from prometheus_client.registry import Collector
from tenacity import Retrying, stop_after_attempt, wait_fixed

from mccr_dist.monitoring.metrics import LAST_SUCCESS, STARTED, RunMetrics

log = logging.getLogger(__name__)
_ATTEMPTS = 3


class Pushgateway:
    """Pushes from background threads, so that a gateway that hangs costs the job `seconds` at most."""

    def __init__(self, url: str, pipeline: str, seconds: float, metrics: RunMetrics) -> None:
        self._url = url
        self._pipeline = pipeline
        self._seconds = seconds
        self._metrics = metrics
        self._starting = threading.Thread(target=self._push_start, name="mccr-push-start", daemon=True)

    def start(self) -> None:
        """Leave the start time, by which an alert can tell a driver that was killed before it could push."""
        self._starting.start()

    def finish(self) -> None:
        finishing = threading.Thread(target=self._push_final, name="mccr-push-final", daemon=True)
        finishing.start()
        finishing.join(self._seconds)
        if finishing.is_alive():
            self._warn(f"no answer in {self._seconds:g} s")

    def _push_start(self) -> None:
        try:
            self._push(pushadd_to_gateway, "last_run", lambda name: name == STARTED)
        except Exception as error:
            self._warn(error)

    def _push_final(self) -> None:
        self._starting.join()
        # A single stage has no outcome: it adds to the last run's figures and leaves the rest of them.
        method = push_to_gateway if self._metrics.outcome else pushadd_to_gateway
        retrying = Retrying(stop=stop_after_attempt(_ATTEMPTS), wait=wait_fixed(self._seconds / 15), reraise=True)
        try:
            if self._metrics.outcome == "published":
                retrying(self._push, push_to_gateway, "last_success", lambda name: name == LAST_SUCCESS)
            retrying(self._push, method, "last_run", lambda name: name != LAST_SUCCESS)
        except Exception as error:
            self._warn(error)

    def _push(self, method: Callable[..., None], record: str, wanted: Callable[[str], bool]) -> None:
        method(
            self._url,
            job="mccr",
            grouping_key={"pipeline": self._pipeline, "record": record},
            registry=_Selection(self._metrics, wanted),
            timeout=self._seconds / _ATTEMPTS,
            handler=_authenticated,
        )

    def _warn(self, reason: object) -> None:
        log.warning("metrics were not pushed to %s (%s); the job is not affected", self._url, reason)


class _Selection(Collector):
    def __init__(self, metrics: RunMetrics, wanted: Callable[[str], bool]) -> None:
        self._metrics = metrics
        self._wanted = wanted

    def collect(self) -> Iterable[Metric]:
        return [family for family in self._metrics.registry.collect() if family.samples and self._wanted(family.name)]


def _authenticated(**request: Any) -> Callable[[], None]:
    return basic_auth_handler(
        **request,
        username=os.environ.get("MCCR_PUSHGATEWAY_USERNAME"),
        password=os.environ.get("MCCR_PUSHGATEWAY_PASSWORD"),
    )

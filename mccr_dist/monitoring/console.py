"""Progress on stderr: bars on a terminal, and plain log lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from mccr_dist.monitoring import events
from mccr_dist.monitoring.events import Emit, Event

STEP_LOG_SECONDS = 30


def describe(event: Event) -> str | None:
    """The line that an event deserves in any log."""
    match event:
        case events.Notice(message, warning):
            return f"warning: {message}" if warning else message
        case events.Restarted(component):
            return (
                f"warning: restarted the {'workers' if component == 'workers' else 'parameter actor'} after a failure"
            )
        case events.StageFinished(stage, seconds):
            return f"{stage} took {seconds:.1f} s"
    return None


class LogLines:
    def __init__(self) -> None:
        self._last_step = 0.0

    def __call__(self, event: Event) -> None:
        line = describe(event)
        match event:
            case events.StageStarted(stage):
                line = f"{stage} started"
            case events.StepDone(rank=0) if time.monotonic() - self._last_step > STEP_LOG_SECONDS:
                self._last_step = time.monotonic()
                line = f"step {event.step} of at most {event.most_steps}: loss {sum(event.losses.values()):.4f}"
            case events.Validated(step, ndcg, recall):
                line = f"step {step}: validation NDCG@20 {ndcg:.4f}, Recall@20 {recall:.4f}"
            case events.CheckpointWritten(version):
                line = f"checkpoint {version} written"
            case events.UsersScored(users, _, total):
                line = f"scored {users:,} of {total:,} users"
        if line:
            print(f"{time.strftime('%H:%M:%S')} {line}", file=sys.stderr, flush=True)


class Bars:
    """One bar, for the stage that is running."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task = progress.add_task("starting", total=None, detail="")
        self._accuracy = ""

    def __call__(self, event: Event) -> None:
        progress = self._progress
        match event:
            case events.StageStarted(stage):
                progress.remove_task(self._task)
                self._task = progress.add_task(stage, total=None, detail="")
            case events.StepDone(rank=0):
                detail = f"step {event.step}, loss {sum(event.losses.values()):.3f}{self._accuracy}"
                progress.update(self._task, completed=event.step, total=event.most_steps + 1, detail=detail)
            case events.Validated(_, ndcg, _):
                self._accuracy = f", NDCG@20 {ndcg:.4f}"
            case events.UsersScored(users, _, total):
                progress.update(self._task, completed=users, total=total, detail=f"{users:,} users")
        if line := describe(event):
            style = "yellow" if line.startswith("warning") else None
            progress.console.print(line, style=style, markup=False, highlight=False)


@contextmanager
def console_progress() -> Iterator[Emit]:
    if not sys.stderr.isatty():
        yield LogLines()
        return
    parts = (
        SpinnerColumn(),
        "{task.description}",
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[detail]}"),
    )
    with Progress(*parts, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        yield Bars(progress)

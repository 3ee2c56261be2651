"""The `mccr` command. Results go to stdout and progress to stderr. Commands import what is heavy when they run."""

import errno
import os
import sys
from importlib import metadata
from typing import Annotated

import typer

from mccr_dist.cli import experiments, jobs, outputs, synthetic
from mccr_dist.cli.inspect import inspect
from mccr_dist.cli.outcomes import outcomes
from mccr_dist.cli.results import JobCommand
from mccr_dist.cli.serve import serve
from mccr_dist.cli.submit import submit
from mccr_dist.errors import InputError, MccrError
from mccr_dist.startup import collect_rarely

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)


@app.callback(invoke_without_command=True)
def _top(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Train on multi-criteria ratings and publish every user's Top-N list."""
    if version:
        print(metadata.version("mccr-dist"))


for _name in jobs.COMMANDS:
    app.command(_name, help=jobs.COMMANDS[_name], cls=JobCommand)(jobs.job_command)
_OF_OUTPUTS = (outputs.show, outputs.runs, outcomes, outputs.rollback, outputs.forget)
for _command in (inspect, synthetic.demo, synthetic.synth, *_OF_OUTPUTS, serve, submit):
    app.command()(_command)
for _experiment in experiments.COMMANDS:
    app.command()(_experiment)


def main() -> None:
    # OpenMP threads that spin while they wait make a step tens of times slower when another process wants the cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    collect_rarely()
    try:
        app(prog_name="mccr")
    except MccrError as error:
        print(f"mccr: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:  # the machine's own limits, met outside the store
        if error.errno not in (errno.EFBIG, errno.ENAMETOOLONG):
            raise
        print(f"mccr: {error.strerror}{f': {str(error.filename)[:200]}' if error.filename else ''}.", file=sys.stderr)
        sys.exit(MccrError.exit_code if error.errno == errno.EFBIG else InputError.exit_code)

"""The experiments of MCCR's and CPR's papers: `python -m benchmarks.papers [DATA]... [--only METHOD]...`.

Each method trains once for each of its candidate settings. The one with the best validation NDCG@20 is scored on the
test file, and no other is. Finished trials are kept in `--results`, by their settings, so a second call goes on where
the first stopped. Empty that folder after changing the code.
"""

import argparse
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.common import DEFAULT_DATA, ROOT, hardware, print_table
from benchmarks.jobs import score_on_test
from benchmarks.paper_methods import EXPERIMENTS, Method
from mccr_dist.config import parse_overrides
from mccr_dist.config.loading import merge, read_job_file
from mccr_dist.monitoring.events import ignore
from mccr_dist.research.trials import Workbench, open_workbench, trial_job
from mccr_dist.research.variants import variant_settings


@dataclass(frozen=True)
class Trial:
    """A finished run, whose lists are in `folder`."""

    variant: str
    folder: Path
    validation: dict[str, float]


def trial(bench: Workbench, asked: dict[str, Any], variant: str, results: Path) -> Trial:
    """Run the variant, unless `results` holds a run with its settings."""
    job = trial_job(asked, variant_settings(variant))
    folder = results / hashlib.sha256(job.model_dump_json(exclude={"input": {"uri"}}).encode()).hexdigest()[:16]
    if not (measured := folder / "validation.json").exists():
        outcome = next(bench.measure([job], bench.graph(job).all_user_ids().combine_chunks(), figures=True))
        if outcome.error is not None:
            raise SystemExit(f"{variant} failed: {outcome.error}")
        shown = {key: round(outcome.figures[key], 4) for key in ("recall@20", "ndcg@20", "steps", "seconds")}
        print(results.name, variant, "on validation:", shown, flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        pq.write_table(outcome.lists, folder / "lists.parquet")
        _write(measured, outcome.figures)
    return Trial(variant, folder, json.loads(measured.read_text()))


def choose(bench: Workbench, asked: dict[str, Any], method: Method, results: Path) -> Trial:
    """The method's best trial on validation."""
    inherited = choose(bench, asked, method.base, results).variant if method.base else ""
    variants = (",".join(filter(None, (inherited, method.variant, one))) for one in method.candidates)
    return max((trial(bench, asked, one, results) for one in variants), key=lambda one: one.validation["ndcg@20"])


def row(method: Method, best: Trial, data: Path) -> list[str]:
    """Score the chosen trial on the test file."""
    if not (scored := best.folder / "test.json").exists():
        _write(scored, score_on_test(best.folder / "lists.parquet", data))
    test, chosen = json.loads(scored.read_text()), [one for one in method.candidates if best.variant.endswith(one)]
    figures = f"{test['recall']:.4f}", f"{test['ndcg']:.4f}", f"{test['arp']:.0f}"
    return [method.name, *figures, f"{best.validation['steps']:.0f}", max(chosen, key=len)]


def _write(path: Path, figures: dict[str, float]) -> None:
    """By a rename, so that a call that is killed leaves no half of a file."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(figures))
    partial.replace(path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="*", default=list(EXPERIMENTS), help=f"any of {', '.join(EXPERIMENTS)}")
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA, help="where those folders are")
    parser.add_argument("--results", type=Path, default=ROOT / "out" / "papers", help="where finished trials are kept")
    parser.add_argument("--only", action="append", metavar="METHOD", help="a name from the table's first column")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any job key, for every run")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.sets if name not in EXPERIMENTS]:
        parser.error(f"there is no experiment on {', '.join(unknown)}")
    if unknown := set(options.only or ()) - {method.name for name in options.sets for method in EXPERIMENTS[name][1]}:
        parser.error(f"there is no method {', '.join(sorted(unknown))} on these data sets")

    print(hardware())
    for name in options.sets:
        (job_file, methods), data = EXPERIMENTS[name], options.data / name
        here = {"input": data / "train.parquet", "output": None}
        asked = merge(read_job_file(ROOT / "jobs" / "papers" / job_file), here, parse_overrides(options.set))
        with open_workbench(trial_job(asked), ignore) as bench:
            wanted = [method for method in methods if not options.only or method.name in options.only]
            rows = [row(method, choose(bench, asked, method, options.results / name), data) for method in wanted]
        print_table((name, "Recall@20", "NDCG@20", "ARP@20", "Steps", "Chosen"), rows)


if __name__ == "__main__":
    main()

"""The back-door adjustment, on against off: `python -m benchmarks.adjustment [FOLDER]`.

With no folder, on ratings with a planted criterion confounder, scored on the truly liked items that a user has not
rated. With one, on its train.parquet, scored on the liked ratings of its test.parquet. The item-item signal is off.
Within a seed both arms share the ratings, the split, the first weights and the batches, so differences are paired.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import mccr_dist
from benchmarks.common import hardware, print_table
from benchmarks.confounded import Confounded, confounded
from mccr_dist.columns import ITEM, OVERALL, USER
from mccr_dist.config import parse_overrides

N = 20
WEIGHTS: dict[str, dict[str, Any]] = {
    "default": {},
    "criteria_weight 0.6, fuse_weight 1": {"loss.criteria_weight": 0.6, "lists.fuse_weight": 1},
}
ARMS = ("none", "backdoor")
# The planted set is small, and so are its model and its training.
SMALL = {"model.dim": 32, "train.max_steps": 75}
Figures = dict[str, float]


@dataclass(frozen=True)
class Case:
    """The ratings to train on, and the pairs to find: a `world`'s relevant ones, or else the liked in `test`."""

    train: Path
    test: Path | None = None
    world: Confounded | None = None

    def truth(self, threshold: float) -> pd.DataFrame:
        if self.world is not None:
            return pd.DataFrame(np.argwhere(self.world.relevant), columns=[USER, ITEM])
        rows = pd.read_parquet(self.test)
        return rows.loc[rows[OVERALL] >= threshold, [USER, ITEM]]


def planted(folder: Path, seed: int, exposure: float) -> Case:
    world = confounded(users=600, items=400, per_user=30, exposure=exposure, seed=seed)
    pq.write_table(world.ratings, folder / "ratings.parquet")
    return Case(folder / "ratings.parquet", world=world)


def recall(lists: pd.DataFrame, truth: pd.DataFrame) -> float:
    """The mean over the users in `truth`. One without a list counts as 0."""
    found = truth.merge(lists[[USER, ITEM]], how="left", indicator=True)
    return float((found["_merge"] == "both").groupby(found[USER]).mean().mean())


def measure(case: Case, settings: dict[str, Any]) -> Figures:
    fixed = {"engine": "local", "top_n": N, "force": True, "item_item.enabled": False}
    with tempfile.TemporaryDirectory() as output:
        result = mccr_dist.run(settings | fixed, input=case.train, output=output, progress=False)
        lists = pd.read_parquet(result.topn)
    truth = case.truth(result.metrics["input"]["views"][OVERALL]["threshold"])
    leaning = result.metrics["lists"]["criterion_amplification"]
    if leaning is None:
        raise SystemExit(f"{case.train} has no criteria, so there is nothing to adjust.")
    figures = {f"Recall@{N}": recall(lists, truth), "amplification": leaning["amplification"]}
    if (world := case.world) is not None:
        listed, wanted = (world.item_class[pairs[ITEM]] == world.dominant[pairs[USER]] for pairs in (lists, truth))
        figures["planted class, beyond true taste"] = float(listed.mean() - wanted.mean())
    return figures


def summary(runs: Sequence[Figures], sign: str = "") -> list[str]:
    """Each figure's mean and standard deviation over the seeds."""
    columns = ([run[name] for run in runs] for name in runs[0])
    return [
        f"{statistics.fmean(values):{sign}.4f}" + (f" ± {statistics.stdev(values):.4f}" if len(values) > 1 else "")
        for values in columns
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="holds train.parquet and test.parquet")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--exposure", type=float, default=6, help="the planted odds; 1 is no over-exposure")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any job key, for every run")
    options = parser.parse_args(arguments)
    folder = options.folder
    if folder and not ((folder / "train.parquet").is_file() and (folder / "test.parquet").is_file()):
        parser.error(f"{folder} must hold train.parquet and test.parquet")
    if options.seeds < 1 or options.exposure <= 0:
        parser.error("--seeds and --exposure must be above 0")

    common, started = ({} if folder else SMALL) | parse_overrides(options.set), time.process_time()
    runs: dict[tuple[str, str], list[Figures]] = {(weights, arm): [] for weights in WEIGHTS for arm in ARMS}
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(options.seeds):
            real = folder and Case(folder / "train.parquet", folder / "test.parquet")
            case = real or planted(Path(scratch), seed, options.exposure)
            for weights, arm in runs:
                runs[weights, arm].append(
                    measure(case, common | WEIGHTS[weights] | {"model.adjustment": arm, "seed": seed})
                )

    rows = []
    for weights in WEIGHTS:
        off, on = (runs[weights, arm] for arm in ARMS)
        gains = [{name: after[name] - before[name] for name in before} for before, after in zip(off, on, strict=True)]
        rows += [[weights, arm, *summary(runs[weights, arm])] for arm in ARMS]
        rows.append([weights, "difference", *summary(gains, "+")])
    seconds = (time.process_time() - started) / (len(runs) * options.seeds)
    print(hardware())
    print(f"{folder.name if folder else 'Planted confounder'}, {options.seeds} seeds, {seconds:.1f} CPU seconds a run")
    print_table(["criterion weights", "adjustment", *off[0]], rows)


if __name__ == "__main__":
    try:
        main()
    except mccr_dist.MccrError as error:
        raise SystemExit(str(error)) from None

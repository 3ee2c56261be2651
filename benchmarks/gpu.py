"""Training steps and `top_n` on a GPU beside the CPU, under the local engine. It needs neither Ray nor s3fs."""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.common import hardware, print_table, timed
from benchmarks.scale import ITEMS, synthetic
from benchmarks.top_n import problem
from mccr_dist import run_stage
from mccr_dist.ranking import top_n


def step_seconds(ratings: Path, output: Path, device: str, steps: int) -> float:
    """The clock runs from the first validation to the second, which leaves start-up out."""
    train = {"max_steps": 2 * steps, "validate_every": steps, "validation_users": 1, "refit_share": 0}
    job = {"input": ratings, "output": output, "engine": "local", "device": device, "train": train}
    for stage in ("prepare", "train"):
        result = run_stage(stage, job, run_id=device, item_item={"enabled": False})
    first, second = result.metrics["training"]["curve"]
    return (second["seconds"] - first["seconds"]) / steps


def top_n_seconds(device: str) -> float:
    users, items, ratings = problem(8192, ITEMS, 64)
    users, items = users.to(device), items.to(device)
    return timed(lambda: top_n(users, items, 50, ratings)[1].cpu(), repeats=4).wall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--devices", nargs="+", choices=("cpu", "cuda"), default=["cpu", "cuda"])
    parser.add_argument("--steps", type=int, default=20, help="steps to time")
    arguments = parser.parse_args()
    if "cuda" in arguments.devices and not torch.cuda.is_available():
        print("Skipped: torch finds no CUDA device here.")
        return
    with tempfile.TemporaryDirectory() as name:
        ratings, output = synthetic(Path(name), "rb_extended"), Path(name, "out")
        rows = [
            (device, step_seconds(ratings, output, device, arguments.steps), 1000 * top_n_seconds(device))
            for device in arguments.devices
        ]
    print(hardware(), *([torch.cuda.get_device_name()] if "cuda" in arguments.devices else []), sep="; ")
    print_table(("Device", "A step at 1x, s", "top_n, ms"), rows)


if __name__ == "__main__":
    main()

"""Train RecBole's LightGCN, with its default settings, for a set CPU time and log its validation figures by epoch.

Every item is ranked for every user who has a validation item, with that user's training items masked.
The log goes to the output file after each epoch, and to stdout at the end.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import recbole
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.general_recommender import LightGCN
from recbole.trainer import Trainer
from recbole.utils import init_seed
from threadpoolctl import threadpool_limits

DATASET = "ratings"
REPORTED_SETTINGS = ("embedding_size", "n_layers", "reg_weight", "learner", "learning_rate", "train_batch_size", "seed")


def configure(train: Path, validation: Path) -> Config:
    """Write both files in RecBole's format under the working folder. Only data and evaluation settings are changed."""
    Path(DATASET).mkdir()
    for name, path in (("train", train), ("valid", validation)):
        pairs = pd.read_parquet(path, columns=["user_id", "item_id"]).add_suffix(":token")
        pairs.to_csv(Path(DATASET, f"{DATASET}.{name}.inter"), sep="\t", index=False)
    settings = {
        "data_path": str(Path.cwd()),
        "benchmark_filename": ["train", "valid", "valid"],  # RecBole insists on a test part; it is never scored
        "metrics": ["Recall", "NDCG"],
        "topk": [20],
        "valid_metric": "NDCG@20",
        "metric_decimal_place": 6,
        "eval_batch_size": 2**22,
        "use_gpu": False,
    }
    del sys.argv[1:]  # RecBole would read the command line as settings
    return Config(model="LightGCN", dataset=DATASET, config_dict=settings)


def epochs(config: Config, cpu_limit: float) -> Iterator[dict[str, float]]:
    """Train until training alone has used `cpu_limit` seconds, with no early stop. All seconds are cumulative."""
    init_seed(config["seed"], config["reproducibility"])
    train, validation, _ = data_preparation(config, create_dataset(config))
    trainer = Trainer(config, LightGCN(config, train.dataset))
    spent = {f"{phase}_{clock}_seconds": 0.0 for phase in ("train", "evaluation") for clock in ("wall", "cpu")}

    @contextlib.contextmanager
    def counted(phase: str) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        spent[f"{phase}_wall_seconds"] += time.perf_counter() - wall
        spent[f"{phase}_cpu_seconds"] += time.process_time() - cpu

    epoch = 0
    while spent["train_cpu_seconds"] < cpu_limit:
        with counted("train"):
            trainer._train_epoch(train, epoch)
        with counted("evaluation"):
            figures = trainer.evaluate(validation, load_best_model=False)
        epoch += 1
        yield {"epoch": epoch, **spent, **{name: float(value) for name, value in figures.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="Parquet file with user_id and item_id")
    parser.add_argument("validation", type=Path, help="Parquet file with user_id and item_id")
    parser.add_argument("--seconds", type=float, default=900, help="CPU seconds of training, over all threads")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--output", type=Path, required=True, help="JSON file for the log")
    arguments = parser.parse_args()
    if arguments.seconds <= 0:
        parser.error("--seconds must be positive")
    train, validation, output = (path.resolve() for path in (arguments.train, arguments.validation, arguments.output))
    output.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(arguments.threads)

    # RecBole leaves logs and checkpoints in the working folder.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), threadpool_limits(arguments.threads):
        config = configure(train, validation)
        log: dict[str, Any] = {
            "peer": f"RecBole {recbole.__version__} LightGCN",
            "threads": arguments.threads,
            "settings": {name: config[name] for name in REPORTED_SETTINGS},
            "evaluations": [],
        }
        for evaluation in epochs(config, arguments.seconds):
            log["evaluations"].append(evaluation)
            log["best"] = max(log["evaluations"], key=lambda row: row["ndcg@20"])
            log["finished"] = evaluation["train_cpu_seconds"] >= arguments.seconds
            output.write_text(json.dumps(log, indent=1))
    print(json.dumps(log))


if __name__ == "__main__":
    main()

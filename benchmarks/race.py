"""Training on ratebeer: the time to the best validation NDCG@20 that RecBole's LightGCN reaches, a thread each."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.common import DEFAULT_DATA, hardware, hold_out, print_table, run_peer
from benchmarks.jobs import mccr, published_metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA)
    parser.add_argument("--seconds", type=int, default=900, help="RecBole's training time")
    parser.add_argument("--peer-log", type=Path, help="RecBole's log: written if absent, else read in place of a run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train, validation, log = folder / "train.parquet", folder / "held.parquet", arguments.peer_log or folder / "log"
        hold_out(arguments.data / "ratebeer/train.parquet", train, validation)
        if not log.exists():
            run_peer("recbole_lightgcn", train, validation, "--seconds", arguments.seconds, "--output", log)
        best = json.loads(log.read_text())["best"]
        job = ("run", "--input", train, "--output", folder / "out", "--engine", "local")
        split = {"split__kind": "files", "split__validation": validation}
        mccr(*job, threads=1, train__validate_every=5, train__max_steps=60, item_item__enabled=False, **split)
        curve = published_metrics(folder / "out")["training"]["curve"]

    print(hardware())
    rows = [("RecBole LightGCN", f"epoch {best['epoch']}", f"{best['ndcg@20']:.4f}", best["train_cpu_seconds"], "")]
    reached = next((point for point in curve if point["ndcg@20"] >= best["ndcg@20"]), None)
    ours = reached or curve[-1]
    sooner = f"{best['train_cpu_seconds'] / ours['seconds']:.0f}x" if reached else "not reached"
    rows.append(
        ("mccr, with its validations", f"step {ours['step']}", f"{ours['ndcg@20']:.4f}", ours["seconds"], sooner)
    )
    print_table(("What", "At", "NDCG@20", "Seconds", "Sooner (target 30x)"), rows)


if __name__ == "__main__":
    main()

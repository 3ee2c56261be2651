"""The median time of `Recommender`'s calls on one core, and `mccr serve` under wrk.

python -m benchmarks.serving              # trains on movietweetings, and on ten times as many synthetic ratings
python -m benchmarks.serving OUTPUT ...   # takes finished outputs; the first is also served
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import numpy as np
import psutil
import torch

import mccr_dist
from benchmarks.common import hardware, print_table
from benchmarks.dated import DATA
from mccr_dist.data.shards import GraphStore
from mccr_dist.ratings import synthesize
from mccr_dist.store import Location
from mccr_dist.store.publishing import require_published

CALLS = 300
TOKEN = "benchmark"
# Every request is for another user.
SCRIPT = """
local paths, turn = {}, 0
for path in io.lines("paths.txt") do paths[#paths + 1] = path end
request = function() turn = turn % #paths + 1; return wrk.format("GET", paths[turn]) end
"""


def graph_of(output: Path) -> GraphStore:
    return GraphStore(require_published(Location.of(output)) / "graph")


def median_ms(call: Callable[..., object], *arguments: list) -> float:
    seconds = []
    for given in zip(*arguments, strict=True):
        started = time.perf_counter()
        call(*given)
        seconds.append(time.perf_counter() - started)
    return 1000 * float(np.median(seconds))


def calls(output: Path) -> tuple[object, ...]:
    """Each call is for another user. A visitor has the ten newest ratings of one."""
    graph, rng = graph_of(output), np.random.default_rng(0)
    users = rng.choice(graph.all_user_ids().to_pylist(), CALLS, replace=False).tolist()
    pages = rng.choice(graph.items["item_id"].to_pylist(), (CALLS, 50)).tolist()
    recommender = mccr_dist.Recommender.load(output).warm_up()
    rated = [recommender.ratings(user)[:10].drop_null().to_pydict() for user in users]
    histories = [dict(zip(one["item_id"], one["overall"], strict=True)) for one in rated]
    return (
        f"{sum(graph.info.shard_ratings):,}",
        f"{graph.info.items:,}",
        median_ms(recommender.recommend, users),
        median_ms(recommender.recommend_for, histories),
        median_ms(recommender.predict, users, pages),
        median_ms(lambda user, page: recommender.recommend(user, candidates=page), users, pages),
        median_ms(recommender.similar, [page[0] for page in pages]),
    )


def load(output: Path, folder: Path, connections: int, seconds: int) -> None:
    users = np.random.default_rng(0).permutation(graph_of(output).all_user_ids().to_pylist())
    (folder / "paths.txt").write_text("".join(f"/users/{quote(user, safe='')}/list?n=10\n" for user in users))
    (folder / "users.lua").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mccr_dist", "serve", str(output), "--port", str(port)]
    environment = os.environ | {"MCCR_SERVE_TOKEN": TOKEN}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            if "serving run" not in (line := server.stderr.readline()):
                raise SystemExit(line)
            time.sleep(0.5)
            options = ["--threads=1", f"--connections={connections}", f"--duration={seconds}s", "--latency"]
            options += ["--script=users.lua", "--header", f"Authorization: Bearer {TOKEN}"]
            subprocess.run(["wrk", *options, f"http://127.0.0.1:{port}"], cwd=folder, check=True)
            print(f"The server's memory: {psutil.Process(server.pid).memory_info().rss >> 20} MiB", flush=True)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("outputs", nargs="*", type=Path)
    parser.add_argument("--connections", type=int, default=8)
    parser.add_argument("--seconds", type=int, default=10, help="of load; 0 leaves the server out")
    given = parser.parse_args()
    if given.seconds and not shutil.which("wrk"):
        raise SystemExit("The load comes from wrk. Install it, or pass --seconds 0.")
    with tempfile.TemporaryDirectory() as name:
        outputs = given.outputs or [Path(name, "real"), Path(name, "synthetic")]
        if not given.outputs:
            mccr_dist.run(
                input=DATA / "ratings.parquet", items=DATA / "items.parquet", output=outputs[0], engine="local"
            )
            mccr_dist.run(input=synthesize(30_000, 30_000, 1_420_000), output=outputs[1], engine="local")
        print(hardware(), flush=True)
        if given.seconds:
            load(outputs[0], Path(name), given.connections, given.seconds)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        torch.set_num_threads(1)
        header = ("Stored list, ms", "Visitor's list", "50 predictions", "50 candidates", "Similar items")
        print_table(("Ratings", "Items", *header), [calls(output) for output in outputs])


if __name__ == "__main__":
    main()

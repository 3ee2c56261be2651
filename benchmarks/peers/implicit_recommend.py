"""Time implicit's `recommend` for all users on given embeddings, save its lists and print the seconds as JSON."""

import argparse
import json
import time
from pathlib import Path

import implicit
import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arrays", type=Path, help=".npz with users, items, and the rated items' indptr and indices")
    parser.add_argument("lists", type=Path, help=".npy file to write the lists to")
    parser.add_argument("--top-n", type=int, default=50)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()

    arrays = np.load(arguments.arrays)
    users, items, indptr, indices = (arrays[name] for name in ("users", "items", "indptr", "indices"))
    rated = sparse.csr_matrix((np.ones(len(indices), np.float32), indices, indptr), shape=(len(users), len(items)))
    with threadpool_limits(1, "blas"):  # implicit warns otherwise, for the sake of fitting
        model = AlternatingLeastSquares(factors=users.shape[1], num_threads=arguments.threads)
    model.user_factors, model.item_factors = users, items

    timings = []
    with threadpool_limits(arguments.threads, "blas"):
        for _ in range(arguments.repeats):
            wall, cpu = time.perf_counter(), time.process_time()
            lists, _ = model.recommend(np.arange(len(users)), rated, N=arguments.top_n)
            timings.append((time.perf_counter() - wall, time.process_time() - cpu))
    np.save(arguments.lists, lists)
    wall, cpu = min(timings)
    print(json.dumps({"peer": f"implicit {implicit.__version__}", "wall_seconds": wall, "cpu_seconds": cpu}))


if __name__ == "__main__":
    main()

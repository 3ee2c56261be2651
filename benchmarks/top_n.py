"""Exact Top-N beside implicit's `recommend` and the bare matrix product, on the same arrays and threads."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy import sparse

from benchmarks.common import Timing, hardware, print_table, run_peer, timed
from mccr_dist.ranking import top_n

RATINGS_PER_USER = 73  # as in RB-Extended
PRODUCT_TILES = ((128, 1024), (256, 512), (512, 512), (512, 2048), (1024, 4096))


def problem(user_count: int, item_count: int, width: int) -> tuple[torch.Tensor, torch.Tensor, sparse.csr_matrix]:
    """Normal embeddings, in an order that says nothing of the scores, and ratings that favour the first items."""
    random = np.random.default_rng(0)
    users, items = (random.standard_normal((count, width), np.float32) for count in (user_count, item_count))
    raters = random.integers(0, user_count, user_count * RATINGS_PER_USER)
    rated = (item_count * random.random(len(raters)) ** 3).astype(np.int64)
    ratings = sparse.csr_matrix((np.ones(len(raters), np.float32), (raters, rated)), shape=(user_count, item_count))
    return torch.from_numpy(users), torch.from_numpy(items), ratings


def bare_product(users: torch.Tensor, items: torch.Tensor, tile: tuple[int, int]) -> None:
    """Compute every score into one reused tile, and select nothing."""
    room = torch.empty(tile[0] * tile[1])
    item_tiles = [part.T for part in items.split(tile[1])]
    for rows in users.split(tile[0]):
        for columns in item_tiles:
            torch.mm(rows, columns, out=room[: len(rows) * columns.shape[1]].view(len(rows), -1))


def fastest_tile(users: torch.Tensor, items: torch.Tensor) -> tuple[int, int]:
    """The tile that suits this machine's caches, so that the product is a fair floor."""
    return min(PRODUCT_TILES, key=lambda tile: timed(lambda: bare_product(users[:1024], items, tile), 3).wall)


def implicit_lists(
    users: torch.Tensor, items: torch.Tensor, n: int, ratings: sparse.csr_matrix, repeats: int
) -> tuple[str, Timing, np.ndarray]:
    """implicit's version, its time and its lists."""
    with tempfile.TemporaryDirectory() as folder:
        arrays, lists = Path(folder, "arrays.npz"), Path(folder, "lists.npy")
        np.savez(arrays, users=users.numpy(), items=items.numpy(), indptr=ratings.indptr, indices=ratings.indices)
        options = "--top-n", n, "--threads", torch.get_num_threads(), "--repeats", repeats
        result = run_peer("implicit_recommend", arrays, lists, *options)
        return result["peer"], Timing(result["wall_seconds"], result["cpu_seconds"]), np.load(lists)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--users", type=int, default=8192, help="users to rank for")
    parser.add_argument("--items", type=int, default=110_419, help="items in the catalogue")
    parser.add_argument("--width", type=int, default=64, help="embedding size")
    parser.add_argument("--top-n", type=int, default=50, help="list length")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="threads for every contender")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each, of which the fastest counts")
    arguments = parser.parse_args()
    n, repeats = arguments.top_n, arguments.repeats
    torch.set_num_threads(arguments.threads)
    users, items, ratings = problem(arguments.users, arguments.items, arguments.width)

    lists = top_n(users, items, n, ratings)[1].numpy()  # also compiles the kernel or loads it
    ours = timed(lambda: top_n(users, items, n, ratings), repeats)
    tile = fastest_tile(users, items)
    product = timed(lambda: bare_product(users, items, tile), repeats)
    peer_name, peer, peer_lists = implicit_lists(users, items, n, ratings, repeats)

    print(hardware())
    print(
        f"{len(users):,} users x {len(items):,} items, d = {arguments.width}, N = {n}, "
        f"{ratings.nnz:,} rated items excluded; threads: {arguments.threads}; fastest of {repeats}"
    )
    timings = {"top_n": ours, f"{peer_name} recommend": peer, f"bare product, {tile[0]} x {tile[1]} tiles": product}
    print_table(("What", "Seconds", "CPU seconds"), [(name, t.wall, t.cpu) for name, t in timings.items()])
    print_table(
        ("Ratio", "By the clock", "By CPU time", "Target"),
        [
            ("implicit / top_n", peer.wall / ours.wall, peer.cpu / ours.cpu, ">= 3"),
            ("top_n / bare product", ours.wall / product.wall, ours.cpu / product.cpu, "<= 1.8"),
        ],
    )
    print(f"\nThe lists agree with implicit's in {np.mean(lists == peer_lists):.4%} of places.")


if __name__ == "__main__":
    main()

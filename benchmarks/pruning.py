"""The Top-N of a published run's own scores, with pruning and by the full product."""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import hardware, print_table, timed
from mccr_dist.models.base import Dataset, in_turn
from mccr_dist.models.rankers import load_ranker
from mccr_dist.models.recipe import recipe_of
from mccr_dist.models.store import ModelStore
from mccr_dist.ranking import top_n
from mccr_dist.ranking.scorer import UserBatch
from mccr_dist.store import Location
from mccr_dist.store.jobs import stored_job
from mccr_dist.store.publishing import require_published


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a job's output folder, such as one that `scale --folder` keeps")
    torch.set_num_threads(1)
    run = require_published(Location.of(parser.parse_args().output))
    models, job = ModelStore(run), stored_job(run)
    ranker = load_ranker(recipe_of(job), models, models.info(), Dataset(models.graph, True, in_turn, "cpu"))
    shard = UserBatch.of(models.graph, 0, with_validation=True)
    users = shard[next(ranker.blocks(np.arange(len(shard)), shard))]
    scores = ranker.score(users)

    def pruned() -> np.ndarray:
        return scores.top(job.top_n, users.rated)[1]

    def full() -> np.ndarray:
        parts = {"offset": scores.offset, "additions": scores.sparse}
        return top_n(scores.users, scores.items, job.top_n, users.rated, **parts)[1].numpy()

    lists = pruned(), full()
    gap = float((scores.at(lists[0]) - scores.at(lists[1])).abs().max())
    seconds = [timed(work, 3).wall for work in (pruned, full)]
    print(hardware())
    row = (
        len(users),
        len(scores.items),
        *seconds,
        seconds[0] / seconds[1],
        f"{np.mean(lists[0] == lists[1]):.4%}",
        f"{gap:.0e}",
    )
    print_table(("Users", "Items", "Pruned, s", "Full, s", "Ratio", "Same places", "Largest gap in score"), [row])


if __name__ == "__main__":
    main()

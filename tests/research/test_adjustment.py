import numpy as np
import pandas as pd
import pytest

from benchmarks import adjustment
from benchmarks.confounded import CRITERIA, confounded
from tests import helpers


@pytest.mark.parametrize(("exposure", "low", "high"), [(1, 0.22, 0.28), (6, 0.5, 0.7)])
def test_the_confounder_moves_the_ratings_and_not_the_truth(exposure, low, high):
    world = confounded(300, 400, 30, exposure, seed=0)
    ratings = world.ratings.to_pandas()
    assert low < np.mean(world.dominant[ratings.user_id] == world.item_class[ratings.item_id]) < high
    assert not world.relevant[ratings.user_id, ratings.item_id].any()
    likes = (ratings[list(CRITERIA)] >= 3).groupby(ratings.user_id).sum().to_numpy()
    assert np.mean(likes.argmax(1) == world.dominant) > 0.9
    users, items = np.nonzero(world.relevant)
    assert np.mean(world.dominant[users] == world.item_class[items]) < 0.28


def test_recall_is_a_mean_over_the_users_with_something_to_find():
    truth = pd.DataFrame({"user_id": [1, 1, 2, 3], "item_id": [7, 8, 7, 9]})
    lists = pd.DataFrame({"user_id": [1, 1, 2, 4], "item_id": [7, 9, 7, 9]})
    assert adjustment.recall(lists, truth) == pytest.approx((0.5 + 1 + 0) / 3)


@pytest.mark.parametrize("real", [False, True])
def test_the_benchmark_prints_both_arms_and_their_difference(tmp_path, capsys, real):
    frame = helpers.synthetic(60, 60, 900)
    frame[frame.index % 5 > 0].to_parquet(tmp_path / "train.parquet", index=False)
    frame[frame.index % 5 == 0].to_parquet(tmp_path / "test.parquet", index=False)
    adjustment.main([str(tmp_path)] * real + ["--seeds", "1", "--set", "train.max_steps=1", "--set", "model.dim=4"])
    rows = [line.split("|")[2:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("|")][2:]
    assert [row[0].strip() for row in rows] == ["none", "backdoor", "difference"] * 2
    off, on, difference = np.array([row[1:] for row in rows[3:]], float)
    assert len(off) == 3 - real and off[0] > 0
    assert difference == pytest.approx(on - off, abs=2e-4)

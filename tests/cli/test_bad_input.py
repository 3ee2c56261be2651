"""What cannot work is refused with its cause and fix; what is merely awkward gets its lists."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers import assert_valid_lists, synthetic

PRESETS = ["tuned", "paper", "debiased"]


@pytest.mark.parametrize(
    ("line", "cause", "fix"),
    [
        ("run job.yaml --input absent.csv", "absent.csv", "Give a file"),
        ("run job.yaml --input no-item.csv", "item", "input.columns.item"),
        ("run job.yaml --set input.columns.user=who", "'who'", "Give one of those names"),
        ("run job.yaml --input header.csv", "no rows", "Give a file"),
        ("run job.yaml --input empty.parquet", "no rows", "Give a file"),
        ("run job.yaml --set model.dims=8", "Unknown setting model.dims", "model.dim?"),
        ("run job.yaml --set seed", "--set seed", "key=value"),
        ("run job.yaml --workers 2", "one worker", "--engine ray"),
        ("run job.yaml --engine spark", "engine", "'ray' or 'local'"),
        ("run job.yaml --set lists.rank_by=smell", "smell", "aroma"),
        ("run job.yaml --set lists.fuse_weight=1 --set model.encoder=mf", "criterion scores", "model.encoder"),
        ("run job.yaml --set graph.thresholds.smell=3", "smell", "aroma"),
        ("run absent.yaml", "absent.yaml", "Check the path"),
        ("run ratings.parquet", "not valid YAML", "--input"),
        ("run --output out", "No input", "--input"),
        ("run --input ratings.parquet", "No output", "--output"),
        ("train job.yaml", "no run", "mccr prepare"),
        ("show out someone", "out", "mccr run"),
        ("synth made.txt", "made.txt", ".parquet"),
    ],
)
def test_refused_before_anything_is_written(mccr, line, cause, fix):
    Path("no-item.csv").write_text("user_id,overall\na,5\nb,4\n")
    Path("header.csv").write_text("user_id,item_id,overall\n")
    pd.read_parquet("ratings.parquet")[:0].to_parquet("empty.parquet")
    code, out, err = mccr(line)
    assert (code, out) == (2, "")
    assert cause in err and fix in err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ("--set graph.thresholds.overall=6", "graph.thresholds.overall"),
        ("--set split.min_user_ratings=1000", "split.min_user_ratings"),
        ("--set train.memory_gb=0.01", "train.memory_gb"),
        ("--output ratings.parquet", "folder"),
    ],
)
def test_refused_once_the_data_shows_it(mccr, options, fix):
    code, _, err = mccr(f"run job.yaml {options}")
    assert code == 2 and fix in err.splitlines()[-1]
    assert not Path("out/latest.json").exists()


@pytest.mark.parametrize("steps", [1, 4])
def test_a_loss_that_is_not_finite_publishes_nothing(mccr, steps):
    options = f"--set preset=paper --set train.learning_rate=1e30 --set train.max_steps={steps}"
    code, out, err = mccr(f"run job.yaml {options}")
    assert (code, out) == (1, "")
    assert "not finite" in err and "train.learning_rate" in err
    assert not Path("out/latest.json").exists()


def table(*rows):
    return pd.DataFrame(rows, columns=["user_id", "item_id", "overall", "aroma"])


def with_a_user_who_rated_everything():
    frame = synthetic()
    return pd.concat([frame, frame.drop_duplicates("item_id").assign(user_id="everything", overall=5.0)])


AWKWARD = {
    "a user who rated everything": with_a_user_who_rated_everything,
    "everyone rated everything": lambda: synthetic(5, 4, 20),
    "one user": lambda: synthetic(1, 12, 12),
    "one item": lambda: synthetic(12, 1, 12),
    "one rating": lambda: table(("a", "x", 5, 4)),
    "no two ratings share a node": lambda: table(*((f"u{n}", f"i{n}", 1 + n % 5, 5 - n % 5) for n in range(20))),
    "no criteria": lambda: synthetic(criteria=0),
    "one criterion": lambda: synthetic(criteria=1),
    "a criterion that nobody rated": lambda: synthetic().assign(taste=np.nan),
    "no values at all": lambda: synthetic()[["user_id", "item_id"]],
}


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("ratings", AWKWARD.values(), ids=AWKWARD)
def test_awkward_ratings_get_their_lists_with_n_above_the_catalogue(mccr, ratings, preset):
    frame = ratings()
    frame.to_parquet("ratings.parquet", index=False)
    code, _, err = mccr(f"run job.yaml --run-id a --top-n 1000 --set preset={preset} --set train.max_steps=2")
    lists = pd.read_parquet("out/runs/a/topn")
    assert code == 0 if len(lists) else code == 3 and "no user has a list" in err, err
    assert_valid_lists(lists, frame, 1000)


def test_a_split_that_leaves_nothing_to_train_on_is_refused(mccr):
    table(("a", "x", 5, 4)).to_parquet("ratings.parquet")
    code, _, err = mccr("run job.yaml --set split.kind=random --set split.share=0.9999")
    assert code == 2 and "Lower split.share" in err


def test_more_shards_than_users_and_no_validation_rows(mccr):
    frame = synthetic(5, 12, 25)
    frame.to_parquet("ratings.parquet")
    code, _, err = mccr("run job.yaml --run-id a --set graph.shards=16 --set split.share=0")
    assert code == 0 and "no accuracy figures" in err
    assert_valid_lists(pd.read_parquet("out/runs/a/topn"), frame, 10)


@pytest.mark.parametrize(
    "ids",
    [
        lambda n: n * (2**53 + 1) - 5,
        lambda n: n.astype("uint8"),
        lambda n: n.map("{:04}".format),
        lambda n: n.map(' é,"{}'.format),
    ],
    ids=["int64", "uint8", "leading zeros", "odd characters"],
)
def test_ids_come_out_as_they_went_in(mccr, ids):
    frame = synthetic()
    frame = frame.assign(**{column: ids(frame.groupby(column).ngroup()) for column in ("user_id", "item_id")})
    frame.to_parquet("ratings.parquet")
    assert mccr("run job.yaml --run-id a").code == 0
    lists = pd.read_parquet("out/runs/a/topn")
    assert (lists.user_id.dtype, lists.item_id.dtype) == (frame.user_id.dtype, frame.item_id.dtype)
    assert_valid_lists(lists, frame, 10)

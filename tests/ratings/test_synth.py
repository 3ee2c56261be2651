import numpy as np
import pyarrow.parquet as pq
import pytest

from mccr_dist.errors import InputError
from mccr_dist.ratings import Scale, synthesize


def codes(column):
    return column.combine_chunks().dictionary_encode().indices.to_numpy()


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (1, 9, 9),
        (9, 1, 9),
        (3, 2, 6),
        (30, 40, 1200),
        (30, 40, 1100),
        (50, 20, 50),
        (20, 50, 30),
        (50, 60, 9),
        (300, 900, 8000),
    ],
)
def test_the_shape_is_exact(shape):
    table = synthesize(*shape)
    users, items = codes(table["user_id"]), codes(table["item_id"])
    assert len(table) == len(set(zip(users, items, strict=True))) == shape[2]
    assert (users.max() + 1, items.max() + 1) == (min(shape[0], shape[2]), min(shape[1], shape[2]))


@pytest.mark.parametrize("arguments", [(0, 1, 1), (2, 2, 5), (2, 2, 2, -1), (2, 2, 2, 64), (2, 2, 2, 1, -1)])
def test_impossible_shapes(arguments):
    with pytest.raises(InputError, match=r"must|only 4 pairs"):
        synthesize(*arguments)


def test_the_seed_decides():
    assert synthesize(20, 30, 200, seed=1) == synthesize(20, 30, 200, seed=1) != synthesize(20, 30, 200, seed=2)


@pytest.mark.parametrize("criteria", [0, 4, 12])
def test_the_reader_takes_it_as_it_is(criteria, read, tmp_path):
    table = synthesize(100, 150, 3000, criteria)
    pq.write_table(table, tmp_path / "synth.parquet")
    ratings = read(tmp_path / "synth.parquet", needs_time=True)
    assert ratings.table.select(table.column_names) == table
    assert list(ratings.scales.values()) == [Scale(1, 5, 3)] * (criteria + 1)


def test_degrees_have_long_tails_and_tastes_can_be_learned():
    table = synthesize(600, 800, 20_000)
    users, items, overall = codes(table["user_id"]), codes(table["item_id"]), table["overall"].to_numpy()
    for nodes in (users, items):
        degrees = np.bincount(nodes)
        assert degrees.max() > 5 * np.median(degrees)

    held = np.random.default_rng(0).random(len(table)) < 0.2
    train, test = np.zeros((2, 600, 800), np.float32)
    train[users[~held], items[~held]] = 1
    test[users[held], items[held]] = overall[held] >= 3
    neighbours = train.T @ train / np.sqrt(np.outer(train.sum(0), train.sum(0)) + 1) ** 0.7

    def hits(scores):
        return np.take_along_axis(test, np.argsort(np.where(train, np.inf, -scores))[:, :20], 1).sum()

    assert hits(train @ neighbours) > 1.5 * hits(train.sum(0))
    assert 0.3 < np.corrcoef(overall, table["aroma"].to_numpy())[0, 1] < 0.9

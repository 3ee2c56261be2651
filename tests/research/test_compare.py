import json
import re

import numpy as np
import pytest

import mccr_dist
from mccr_dist import InputError
from mccr_dist.config import build_job
from mccr_dist.config.loading import merge
from mccr_dist.config.presets import PRESETS
from mccr_dist.data.splits import TRAINING, VALIDATION
from mccr_dist.models.registry import MODELS
from mccr_dist.research import trials
from mccr_dist.research.comparators.ease import L2_GRID
from mccr_dist.research.variants import NAMED, variant_settings
from tests import helpers


def compare(job, *variants, seeds=1, ease=False, **settings):
    found = mccr_dist.compare(job, variants=variants, seeds=seeds, ease=ease, progress=False, **settings)
    return found, {row.name: row for row in found.rows}


def test_each_seed_equals_a_whole_run_on_the_one_split(job):
    found, rows = compare(job, seeds=2, seed=5)
    assert found.seeds == [5, 6]
    for seed, figures in zip(found.seeds, rows["tuned"].runs, strict=True):
        validation = mccr_dist.run(job, seed=seed, split={"seed": 5}, progress=False).metrics["validation"]
        assert validation["users"] == found.users
        assert validation["systems"]["model"].items() <= figures.items()
        assert validation["systems"]["popularity"].items() <= rows["popularity"].mean.items()
    values = [run["ndcg@20"] for run in rows["tuned"].runs]
    assert values[0] != values[1]
    assert rows["tuned"].mean["ndcg@20"] == pytest.approx(np.mean(values))
    assert rows["tuned"].spread["ndcg@20"] == pytest.approx(np.std(values, ddof=1))


def test_the_split_seed_defaults_to_the_seed(tmp_path):
    def roles(name, settings):
        return helpers.stored_edges(
            helpers.prepared(tmp_path / name, helpers.synthetic(), helpers.UNDATED, settings)
        ).role.tolist()

    assert roles("a", {"seed": 3}) == roles("b", {"seed": 4, "split.seed": 3}) != roles("c", {"seed": 4})


def test_ease_equals_the_formula_and_no_neighbouring_penalty_is_better(job):
    _, rows = compare(job, ease=True)
    edges = helpers.stored_edges(helpers.graph_of(mccr_dist.run_stage("prepare", job, progress=False)))

    def matrix(chosen):
        dense = np.zeros((edges.user.max() + 1, edges.item.max() + 1))
        dense[edges.user[chosen], edges.item[chosen]] = 1
        return dense

    rated, liked = matrix(edges.role == TRAINING), matrix((edges.role == TRAINING) & edges.likes_overall)
    truth = matrix((edges.role == VALIDATION) & edges.likes_overall)

    def ndcg(l2):
        inverse = np.linalg.inv(liked.T @ liked + l2 * np.eye(liked.shape[1]))
        scores = liked @ (np.eye(len(inverse)) - inverse / np.diag(inverse))
        scores[~liked.any(1)] = liked.sum(0)
        top = np.argsort(np.where(rated > 0, np.inf, -scores), axis=1, kind="stable")[:, :20]
        gains, users = 1 / np.log2(np.arange(20) + 2), truth.any(1)
        ideal = np.cumsum(gains)[np.minimum(truth.sum(1), 20).astype(int) - 1]
        return np.mean((np.take_along_axis(truth, top, 1) @ gains / ideal)[users])

    place = L2_GRID.index(rows["ease"].settings["l2"])
    assert rows["ease"].mean["ndcg@20"] == pytest.approx(ndcg(L2_GRID[place]), abs=1e-4)
    assert all(ndcg(l2) <= rows["ease"].mean["ndcg@20"] + 1e-4 for l2 in L2_GRID[max(place - 1, 0) : place + 2])


def test_every_named_variant_trains_on_the_jobs_split(job):
    _, rows = compare(job, *NAMED, *MODELS, split={"kind": "random"})
    assert {name: row.errors for name, row in rows.items() if len(row.runs) != 1} == {}
    assert {build_job(rows[name].settings).split.kind for name in NAMED} == {"random"}
    assert build_job(rows["paper"].settings).model.transform
    assert not build_job(rows["mf"].settings).item_item.enabled


@pytest.mark.parametrize("preset", PRESETS)
def test_every_named_variant_fits_every_preset(preset):
    for name in [*NAMED, *MODELS]:
        assert build_job({"preset": preset}, variant_settings(name)).preset == (name if name in PRESETS else preset)


def test_parts_of_a_variant_join_and_the_later_wins():
    assert variant_settings("paper, no-adjustment,input.criteria=[a,b],model.dim=4,model.dim=6") == {
        "preset": "paper",
        "model": {"adjustment": "none", "dim": 6},
        "input": {"criteria": ["a", "b"]},
    }


def test_a_resolved_job_leaves_the_variants_preset_its_say(job):
    _, rows = compare(build_job(job), "paper")
    assert build_job(rows["paper"].settings).loss == build_job({"preset": "paper"}).loss


def test_other_shards_criteria_and_training_rows_keep_the_users(job):
    job = merge(job, helpers.UNDATED)
    sampled, _ = compare(job, evaluation={"max_users": 10})
    variants = ("graph.shards=1", "input.criteria=[aroma]", "split.drop_share=0.5")
    found, rows = compare(job, *variants, evaluation={"max_users": 10})
    assert sampled.users == 10 < found.users == compare(job)[0].users
    assert all(len(rows[name].runs) == 1 for name in variants)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("no-critera", "Did you mean no-criteria"),
        ("model.dmi=4", "Variant model.dmi=4: Unknown setting"),
        ("split.share=0.3", "which all rows must share"),
        ("seed=2", "which all rows must share"),
        ("lists.rank_by=smell", "but the input has only"),
        ("input.columns.overall=taste", "changes which validation ratings are liked"),
    ],
)
def test_a_bad_variant_is_refused(job, tmp_path, variant, message):
    with pytest.raises(InputError, match=message):
        compare(job, variant)
    assert not (tmp_path / "out").exists()


def test_a_split_by_time_is_cut_alike_for_every_variant(job):
    _, rows = compare(job, "graph.shards=1", split={"kind": "time"})
    assert build_job(rows["graph.shards=1"].settings).graph.shards == 2


def test_a_task_that_dies_costs_only_its_own_run(job, monkeypatch):
    real = trials._run_trial

    def dying(trial, *shared):
        if trial[0].seed == 1:
            raise ConnectionError("the worker died")
        return real(trial, *shared)

    monkeypatch.setattr(trials, "_run_trial", dying)
    row = compare(job, seeds=3, seed=0)[1]["tuned"]
    assert (len(row.runs), row.errors) == (2, ["ConnectionError: the worker died"])


def test_there_must_be_a_seed_and_something_to_measure(job):
    with pytest.raises(InputError, match="1 or more"):
        compare(job, seeds=0)
    with pytest.raises(InputError, match=r"Raise split\.share"):
        compare(job, split={"share": 0})


def test_nothing_is_left_in_an_output_or_in_the_temporary_folder(job, tmp_path):
    mccr_dist.run(job, progress=False)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    compare(job)
    compare(merge(job, {"output": None}))
    assert contents() == before


def test_the_command_prints_the_table_in_spite_of_a_failed_variant(mccr):
    code, out, err = mccr("compare", "--seeds", "2", "--variant", "train.memory_gb=0.001", "--variant", "mf")
    assert code == 1
    assert re.search(r"^mf +0\.\d{4} ± 0\.\d{4} ", out, re.MULTILINE)
    assert "ease (l2 " in out and "train.memory_gb=0.001 (2 failed)" in out
    assert "Training needs about" in err


def test_the_command_prints_json(mccr):
    code, out, _ = mccr("compare", "--seeds", "1", "--no-ease", "--json")
    assert code == 0
    assert [(row["name"], len(row["runs"])) for row in json.loads(out)["rows"]] == [
        ("popularity", 1),
        ("trending", 1),
        ("tuned", 1),
    ]

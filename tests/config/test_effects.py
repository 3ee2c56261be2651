import pytest

from mccr_dist.config import build_job, load_job
from mccr_dist.config.effects import ineffective
from mccr_dist.config.presets import PRESETS
from mccr_dist.errors import InputError


@pytest.mark.parametrize(
    ("asked", "warning"),
    [
        ({"model": {"encoder": "mf", "layers": 2, "transform": True}}, "is mf: model.layers, model.transform"),
        ({"model.encoder": "ease", "train.max_steps": 5}, "is ease: train.max_steps"),
        ({"loss": {"kind": "bpr", "negatives": 5}}, "loss.kind is bpr: loss.negatives"),
        ({"loss.kind": "cpr", "model.item_bias": True}, "loss.kind is cpr: model.item_bias"),
        ({"preset": "paper", "item_item.l2": 5}, "item_item.enabled is False: item_item.l2"),
        ({"split.kind": "random", "split.last": 3}, "split.kind is random: split.last"),
    ],
)
def test_a_key_that_changes_nothing_is_named_with_the_cause(asked, warning):
    [found] = ineffective(asked, build_job(asked))
    assert found.endswith(warning)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("encoder", ["mccr", "mf", "ease"])
def test_a_job_that_is_spelled_out_gets_no_warning(preset, encoder):
    job = build_job({"preset": preset, "model.encoder": encoder})
    assert ineffective(job.model_dump(mode="json"), job) == []


def test_a_key_that_no_model_has_is_refused():
    with pytest.raises(InputError, match=r"Unknown setting model\.layer\. Did you mean model\.layers"):
        build_job({"model": {"encoder": "mf", "layer": 2}})


def test_another_preset_takes_effect_on_a_runs_job_file_and_keeps_its_own_choices(tmp_path):
    (tmp_path / "job.yaml").write_text(build_job({"top_n": 7, "model.dim": 12}).to_yaml())
    assert load_job(tmp_path / "job.yaml", {"preset": "paper"}) == build_job(
        {"preset": "paper", "top_n": 7, "model.dim": 12}
    )

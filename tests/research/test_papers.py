import json

import pytest

from benchmarks import papers
from benchmarks.common import ROOT
from benchmarks.paper_methods import EXPERIMENTS, Method
from mccr_dist.config import build_job
from mccr_dist.config.loading import read_job_file
from mccr_dist.research.variants import variant_settings
from tests import helpers


@pytest.mark.parametrize(("job_file", "methods"), dict(EXPERIMENTS.values()).items(), ids=["mccr", "cpr"])
def test_every_candidate_is_a_valid_job_and_no_method_has_more_than_two(job_file, methods):
    asked = read_job_file(ROOT / "jobs/papers" / job_file)
    for method in methods:
        variants = [method.base.variant if method.base else "", method.variant]
        layers = [[variant_settings(part) for part in (*variants, one) if part] for one in method.candidates]
        assert len({build_job(asked, *parts).to_yaml() for parts in layers}) == len(method.candidates) <= 2


def test_only_the_best_on_validation_is_tested_and_a_second_call_trains_nothing(tmp_path, monkeypatch, capsys):
    (tmp_path / "tiny").mkdir()
    helpers.synthetic().to_parquet(tmp_path / "tiny/train.parquet", index=False)
    first = Method("first", "ubpr", ("model.dim=2", "model.dim=3"))
    monkeypatch.setattr(papers, "EXPERIMENTS", {"tiny": ("mccr.yaml", (first, Method("same", "", base=first)))})
    monkeypatch.setattr(papers, "score_on_test", lambda lists, data: {"recall": 0.5, "ndcg": 0.25, "arp": 7})
    arguments = ["--data", str(tmp_path), "--results", str(tmp_path / "results"), "--set", "train.max_steps=2"]
    papers.main(arguments)
    printed = capsys.readouterr().out
    trials = {file.parent: json.loads(file.read_text())["ndcg@20"] for file in tmp_path.rglob("validation.json")}
    assert len(set(trials.values())) == printed.count("on validation") == 2
    assert [file.parent for file in tmp_path.rglob("test.json")] == [max(trials, key=trials.get)]

    papers.main(arguments)
    repeated = capsys.readouterr().out
    assert "on validation" not in repeated and repeated.partition("|")[2] == printed.partition("|")[2]

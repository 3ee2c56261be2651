import html
import re
from pathlib import Path

import pytest

import mccr_dist
from mccr_dist.evaluation.report import writing as report
from mccr_dist.evaluation.report.charts import bars, lines, ticks
from mccr_dist.monitoring.events import Notice
from mccr_dist.store import Location
from tests import helpers


def page_of(result):
    return (Path(result.topn).parent / "report.html").read_text()


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.DOTALL)).split())


def charts_of(page):
    return [title.partition(":")[0] for title in re.findall(r"<figure>\s*<h3>(.*?)</h3>", page)]


def test_the_report_shows_the_runs_own_figures(hostile_run):
    result, _ = hostile_run
    page, metrics = page_of(result), result.metrics
    assert charts_of(page) == [
        *("Beside the baselines", "Validation during training"),
        *("Accuracy against popularity", "Will try against will enjoy", "Accuracy against sameness"),
        *("Popular items", "Criterion amplification"),
        *("Loss", "Attention over the criteria", "Time by stage"),
    ]
    text = text_of(page)
    for label, system in (("This model", "model"), ("Popularity", "popularity")):
        figures = metrics["validation"]["systems"][system]
        assert f"{label} {figures['hr@20']:.4f} {figures['recall@20']:.4f} {figures['ndcg@20']:.4f}" in text
    groups = metrics["lists"]["popularity_groups"]
    assert f"({groups['items'][3]} items) {groups['lists'][3]:.1%} {groups['data'][3]:.1%}" in text
    assert f"Ratings kept 900 training {metrics['input']['training']}" in text
    assert "No check failed" in text and "No lists were published before this run" in text


def test_the_report_and_the_log_name_the_same_best_step_and_say_why_earlier_ones_do_not_count(tmp_path):
    seen = []
    result = mccr_dist.run(helpers.settings_for(tmp_path, helpers.synthetic()), progress=seen.append)
    assert "the model of step 4 is best (steps before 4 are a warm-up" in str(seen)
    assert "step 4, at the dashed line, is best. Steps before 4 are a warm-up" in text_of(page_of(result))


def test_examples_hold_the_users_own_ratings_and_lists(hostile_run):
    result, frame = hostile_run
    examples, lists = report.gather_examples(helpers.folder_of(result)), helpers.lists_of(result)
    assert len(examples) == 3 and examples[0].ratings < examples[2].ratings
    for example in examples:
        own = frame[frame.user_id == example.user].set_index("item_id")
        assert (example.ratings, example.likes) == (len(own), (own.overall >= 3).sum())
        shown = own.loc[[entry.item for entry in example.history]]
        assert shown.overall.tolist() == own.overall.nlargest(6).tolist()
        assert shown.item_name.tolist() == [entry.name for entry in example.history]
        assert [entry.note == "liked" for entry in example.history] == (shown.overall >= 3).tolist()
        assert [entry.item for entry in example.listed] == lists[lists.user_id == example.user].item_id[:6].tolist()


def test_examples_come_from_one_shard_and_from_those_who_were_scored(tmp_path, monkeypatch):
    frame = helpers.synthetic()
    frame = frame.assign(user_id=frame.user_id.str[1:].astype(int), item_id=frame.item_id.str[1:].astype(int))
    (tmp_path / "users.txt").write_text("7\n")
    result = helpers.published(tmp_path, frame, {"graph.shards": 4, "lists.users": str(tmp_path / "users.txt")})
    read, real = [], Location.call
    monkeypatch.setattr(Location, "call", lambda self, action: read.append(self.name) or real(self, action))
    assert [example.user for example in report.gather_examples(helpers.folder_of(result))] == ["7"]
    assert len({found[0] for name in read if (found := re.search(r"\d{5}", name))}) == 1


def test_a_run_that_is_held_back_and_then_forced_says_so(tmp_path):
    strict = {"run_id": "a", "checks": {"min_users": 1, "min_popularity_ratio": 1000}}
    with pytest.raises(mccr_dist.HeldBack):
        helpers.published(tmp_path, helpers.synthetic(), strict)
    text = text_of((tmp_path / "out/runs/a/report.html").read_text())
    assert "Held back" in text and "beats_popularity failed: NDCG@20 is" in text and "passed valid_lists" in text
    forced = mccr_dist.run_stage("recommend", output=tmp_path / "out", force=True, progress=False)
    assert "Let through by force" in text_of(page_of(forced))


def test_a_refresh_names_its_model_and_has_no_curves(tmp_path):
    first = helpers.published(tmp_path, helpers.synthetic())
    page = page_of(mccr_dist.refresh(output=tmp_path / "out", progress=False))
    assert f"applies the model of run {first.run_id}" in text_of(page)
    assert f"new since run {first.run_id}" in text_of(page)
    assert not {"Loss", "Validation during training"} & set(charts_of(page))


def test_no_criteria_and_no_validation_users_are_explained(tmp_path):
    page = page_of(helpers.published(tmp_path, helpers.synthetic(criteria=0), {"split.share": 0}))
    assert charts_of(page) == ["Popular items", "Loss", "Time by stage"]
    assert "The ratings have no criteria" in text_of(page) and "no accuracy figures" in text_of(page)


def test_rejected_rows_are_counted_by_reason(tmp_path):
    frame = helpers.synthetic()
    frame.loc[:2, "user_id"] = None
    result = helpers.published(tmp_path, frame, {"graph.criteria_threshold": "user_mean"})
    [reason] = result.metrics["input"]["reasons"]
    assert f"listed in rejected/ 3 {reason} 3" in text_of(page_of(result))
    assert "user's mean" in text_of(page_of(result))


def test_a_report_that_fails_does_not_block_publishing(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render_report", lambda *_: 1 / 0)
    seen = []
    result = mccr_dist.run(helpers.settings_for(tmp_path, helpers.synthetic()), progress=seen.append)
    assert result.run_id in (tmp_path / "out/latest.json").read_text()
    assert Notice("report.html was not written: ZeroDivisionError: division by zero", warning=True) in seen


@pytest.mark.parametrize(("low", "high"), [(0, 0), (0.3, 0.3), (0.0213, 4.68), (0.44, 0.45), (0, 20_000), (1e-9, 2e-9)])
def test_a_few_round_ticks_enclose_the_values(low, high):
    found = ticks(low, high)
    assert 2 <= len(found) <= 7 and 0 <= found[0] <= low + 1e-12 and found[-1] >= high - 1e-12
    labels = [text for _, text in lines({"a": [(1, low), (2, high)]}).y_ticks]
    assert len(set(labels)) == len(labels)


def test_marks_lie_in_proportion_to_their_values():
    assert [bar.length for bar in bars(["a", "b"], {"x": [1, 4]}, "{}").groups[0][1]] == [25, 100]
    assert [bar.length for bar in bars(["a"], {"x": [0]}, "{}").groups[0][1]] == [0]
    chart = lines({"a": [(0, 0), (25, 1), (100, 5)], "empty": []}, marked=25)
    assert (chart.legend, chart.lines, chart.marked) == (["a"], [[(0, 100), (25, 80), (100, 0)]], 25)

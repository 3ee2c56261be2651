import json

import numpy as np
import pandas as pd
import pytest

import mccr_dist
from mccr_dist import InputError
from tests import helpers

FRAME = helpers.synthetic(120, 80, 3000)
DAYS, DAY = 30, 86_400
CUTS = [int(FRAME.time.max()) + 1 - count * DAYS * DAY for count in (2, 1)]
DATED = {"split.kind": "auto", "top_n": 20}


def next_likes(cut):
    rows = FRAME[FRAME.time.between(cut, cut + DAYS * DAY - 1) & (FRAME.overall >= 3)]
    return rows[rows.user_id.isin(FRAME[FRAME.time < cut].user_id)]


def ndcgs(lists, cut):
    found = []
    for user, likes in next_likes(cut).groupby("user_id").item_id:
        ranks = lists[(lists.user_id == user) & lists.item_id.isin(likes)]["rank"]
        found.append(sum(1 / np.log2(ranks + 1)) / sum(1 / np.log2(np.arange(min(len(likes), 20)) + 2)))
    return found


def backtest(folder, frame=FRAME, **options):
    settings = helpers.settings_for(folder, frame, DATED)
    return mccr_dist.backtest(settings, **{"nights": 2, "days": DAYS, "ease": False, "progress": False} | options)


def test_it_agrees_with_whole_runs_on_the_ratings_before_each_cut(tmp_path):
    runs = [helpers.published(tmp_path / str(cut), FRAME[FRAME.time < cut], DATED) for cut in CUTS]
    expected = [ndcgs(helpers.lists_of(result), cut) for result, cut in zip(runs, CUTS, strict=True)]
    found = backtest(tmp_path, ease=True, variants=["model.time=false"])
    systems = {system.name: system for system in found.systems}
    assert list(systems) == ["trending", "ease", "job", "model.time=false"]
    assert [(night.cut, night.users) for night in found.nights] == list(zip(CUTS, map(len, expected), strict=True))
    assert [night["ndcg@20"] for night in systems["job"].by_night] == pytest.approx(list(map(np.mean, expected)))
    assert systems["job"].mean["ndcg@20"] == pytest.approx(np.mean(np.concatenate(expected)))
    for system in found.systems:
        low, high = system.interval["ndcg@20"]
        assert low < system.mean["ndcg@20"] < high < 2 * low + 0.1
        assert system.against_job[0] == pytest.approx(system.mean["ndcg@20"] - systems["job"].mean["ndcg@20"])
    assert not (tmp_path / "out").exists()


def test_another_systems_lists_are_scored_by_night_and_named_as_text(tmp_path):
    dates = [f"{pd.Timestamp(cut, unit='s'):%Y-%m-%d}" for cut in CUTS]
    oracle = [next_likes(cut).assign(date=date, score=1) for cut, date in zip(CUTS, dates, strict=True)]
    pd.concat(oracle).to_csv(tmp_path / "oracle.csv", index=False)
    for date, rows in zip(dates, oracle, strict=True):
        rows[rows.user_id == rows.user_id.iloc[0]].drop(columns="date").to_parquet(tmp_path / f"{date}.parquet")
    others = {"<b>oracle": str(tmp_path / "oracle.csv"), "one user": str(tmp_path / "{date}.parquet")}
    found = backtest(tmp_path, others=others, report=tmp_path / "report.html")
    best, sparse = found.systems[-2:]
    assert best.mean["ndcg@20"] == pytest.approx(1) and best.against_job[1] > 0
    assert (sparse.without_list, sparse.mean["hr@20"]) == (found.cases - 2, pytest.approx(2 / found.cases))
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;oracle" in page and "<b>oracle" not in page and page.count("<polyline") == 8


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (FRAME.drop(columns="time"), {}, "time"),
        (FRAME, {"nights": 0}, "at least 1 night"),
        (FRAME, {"nights": 40}, "Nobody who had rated before"),
        (FRAME, {"others": {"job": "x.csv"}}, "a system of the backtest already"),
    ],
)
def test_what_cannot_be_replayed_is_refused(tmp_path, frame, options, message):
    with pytest.raises(InputError, match=message):
        backtest(tmp_path, frame, **options)


def test_the_command_prints_json_or_a_table_and_writes_the_report(mccr, tmp_path):
    options = ("--no-ease", "--days", "90", "--cut", "2024-09-01")
    code, out, _ = mccr("backtest", *options, "--json")
    assert code == 0 and json.loads(out)["nights"][0]["cut"] == 1_725_148_800
    assert "95% intervals" in mccr("backtest", *options)[1] and (tmp_path / "backtest.html").exists()

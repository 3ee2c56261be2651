import json

import numpy as np
import pandas as pd
import pytest

import mccr_dist
from mccr_dist import InputError
from mccr_dist.ratings.times import Spelling
from mccr_dist.research.backtest_nights import read_cuts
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
    lift = systems["job"].mean["ndcg@20"] / systems["trending"].mean["ndcg@20"] - 1
    assert systems["trending"].job_lift[1] < lift < systems["trending"].job_lift[2]
    assert f"trending, with a lift of {lift:+.0%} (95% interval" in found.sentences[1]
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


def test_the_command_prints_json_or_a_table_and_writes_the_report(mccr, tmp_path, monkeypatch):
    options = ("--no-ease", "--days", "90", "--cut", "2024-09-01")
    code, out, _ = mccr("backtest", *options, "--json")
    assert code == 0 and json.loads(out)["nights"][0]["cut"] == 1_725_148_800
    monkeypatch.setattr("mccr_dist.research.backtest.PROGRESS_SECONDS", 0.01)
    _, out, err = mccr("backtest", *options)
    assert "95% intervals" in out and "night 1 of 1 (2024-09-01), job: still training" in err
    for text in (out.splitlines()[-1], (tmp_path / "backtest.html").read_text()):
        assert "From 2024-09-01 to 2024-11-29, the job" in text and "trending, with a lift of" in text


@pytest.fixture
def untrained(monkeypatch):
    """For tests of the nights and of other systems' lists: the job and trending list nothing."""
    nothing = pd.DataFrame({"user_id": ["nobody"], "item_id": ["nothing"], "rank": [1]})
    monkeypatch.setattr("mccr_dist.research.backtest._replay", lambda *_: [("job", nothing)])


def test_no_system_gains_by_what_a_user_already_has(tmp_path, untrained):
    cut, likes = CUTS[0], next_likes(CUTS[0])
    history = FRAME[FRAME.time < cut].assign(rank=1)
    repeats = [history[::2].assign(time=cut + 1, overall=5), likes[::2].assign(time=FRAME.time.max())]
    history.to_csv(tmp_path / "own.csv", index=False)
    pd.concat([history, likes.assign(rank=2)]).to_csv(tmp_path / "both.csv", index=False)
    others = {name: str(tmp_path / f"{name}.csv") for name in ("own", "both")}
    found = backtest(tmp_path, pd.concat([FRAME, *repeats])[list(FRAME)], cuts=[cut], others=others)
    assert found.cases == likes.user_id.nunique()
    assert [system.mean["ndcg@20"] for system in found.systems[1:]] == pytest.approx([0, 1])


def test_ids_that_became_floats_match_and_others_are_counted_or_refused(tmp_path, untrained):
    def numbered(frame):
        return frame.assign(user_id=frame.user_id.str[1:].astype(int), item_id=frame.item_id.str[1:].astype(int))

    likes, said = next_likes(CUTS[1]).assign(rank=1), []
    floats = pd.concat([numbered(likes), numbered(likes)[:1].assign(user_id=10**6)])
    floats.astype({"user_id": float, "item_id": float}).to_csv(tmp_path / "theirs.csv", index=False)
    options = {"nights": 1, "others": {"theirs": str(tmp_path / "theirs.csv")}, "progress": said.append}
    theirs, users = backtest(tmp_path, numbered(FRAME), **options).systems[-1], likes.user_id.nunique()
    assert theirs.mean["ndcg@20"] == pytest.approx(1)
    assert theirs.matched == pytest.approx({"users": users / (users + 1), "items": 1})
    assert f"{users / (users + 1):.1%} of the users and 100.0% of the items" in str(said)
    with pytest.raises(InputError, match=r"None of the users in .* is in the ratings"):
        backtest(tmp_path, FRAME, **options)


def test_a_stray_late_date_does_not_move_the_nights(tmp_path, untrained):
    stray, said = FRAME[:1].assign(item_id="stray", time=FRAME.time.max() + 200 * DAY), []
    found = backtest(tmp_path, pd.concat([FRAME, stray])[["user_id", "item_id", "time"]], progress=said.append)
    assert str(said).count("no overall rating") == 1
    assert [night.cut for night in found.nights] == CUTS and "long after the others" in str(said)


def test_cuts_are_read_as_the_inputs_times_are():
    day = pd.Timestamp("2024-09-01")
    alike = [1_725_148_800, 1_725_148_800_000, "1725148800000", 1.7251488e12, 20240901, "2024-09-01T02:00+02:00"]
    assert read_cuts([*alike, day, day.date(), day.to_datetime64()], Spelling()) == [1_725_148_800]
    assert read_cuts(["01/09/2024", "2024-09-01"], Spelling("%d/%m/%Y")) == [1_725_148_800]
    with pytest.raises(InputError, match="The cut soon is no time"):
        read_cuts(["soon"], Spelling())

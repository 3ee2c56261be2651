"""Replaying past nights: each system gets the ratings before a cut, and is scored on what users liked next."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mccr_dist.columns import ITEM, RANK, USER
from mccr_dist.config import Job
from mccr_dist.data.shards import GraphStore
from mccr_dist.data.timeline import UNKNOWN_TIME
from mccr_dist.data.views import in_view
from mccr_dist.errors import InputError, MccrError
from mccr_dist.monitoring.events import Emit, Notice
from mccr_dist.research.compare import baseline_job, variant_job
from mccr_dist.research.given_lists import read_given_lists
from mccr_dist.research.trials import Workbench, open_workbench, require_readable, trial_job

DAY = 86_400
CUTOFF = 20
FIGURES = ("ndcg@20", "recall@20", "hr@20")
RESAMPLES = 1000
OWN = "job"


@dataclass(frozen=True)
class Night:
    """`cut` is in Unix seconds, and `users` is how many of those who had rated before it then liked something."""

    cut: int
    date: str
    users: int


@dataclass(frozen=True)
class System:
    """One system's figures, by name.

    Attributes:
        mean: Over all cases. A case is one user on one night.
        interval: The 95% bootstrap interval of the mean, drawn over users.
        against_job: The mean NDCG@20 less the job's, and its interval over the same draws.
        by_night: The means of each night.
        without_list: The cases for which it had no list, and so no hit.
    """

    name: str
    mean: dict[str, float]
    interval: dict[str, list[float]]
    against_job: list[float]
    by_night: list[dict[str, float]]
    without_list: int


@dataclass(frozen=True)
class Backtest:
    days: float
    nights: list[Night]
    cases: int
    systems: list[System]


@dataclass(frozen=True)
class Plan:
    """What to replay. With no `cuts`, the last night ends with the newest rating."""

    nights: int
    days: float
    cuts: Sequence[int]
    variants: Sequence[str]
    lists: Mapping[str, str]
    ease: bool


def backtest(asked: Mapping[str, Any], plan: Plan, emit: Emit) -> Backtest:
    if plan.nights < 1 or not 0 < plan.days < 36_500:
        raise InputError("A backtest needs at least 1 night, of more than 0 days and less than a century.")
    base = trial_job(asked)
    require_readable(trial_job(asked, {"split.kind": "time", "split.validation": None}))
    jobs = {OWN: base} | {name: variant_job(asked, base, name, same_split=False) for name in plan.variants}
    jobs = {name: baseline_job(base, name) for name in ("trending", "ease")[: 1 + plan.ease]} | jobs
    if taken := jobs.keys() & plan.lists.keys():
        raise InputError(f"--lists names {min(taken)}, which is a system of the backtest already. Give another name.")
    given = {name: read_given_lists(uri, base.storage) for name, uri in plan.lists.items()}

    nights, cases = [], []
    with open_workbench(base, emit) as bench:
        whole = bench.graph(_at(base, base.split.before, kind="random", share=0, validation=None))
        span, last = round(plan.days * DAY), (whole.info.summary["times"] or {}).get("last")
        if last is None:
            raise InputError("A backtest needs times, and no rating has a usable one. See `mccr inspect`.")
        cuts = sorted(set(plan.cuts)) or [last + 1 - span * count for count in range(plan.nights, 0, -1)]
        truths = {cut: _truth(bench, whole, cut, span, base.evaluation.max_users) for cut in cuts}
        for cut, truth in truths.items():
            if not len(truth):
                raise InputError(
                    f"Nobody who had rated before {_date(cut)} liked anything in the {plan.days:g} days after. "
                    "Give fewer --nights, or other --days."
                )
        others = {cut: {name: lists.of_night(_date(cut), emit) for name, lists in given.items()} for cut in cuts}
        for cut, truth in truths.items():
            nights.append(Night(cut, _date(cut), truth[USER].nunique()))
            for name, lists in (_replay(bench, jobs, cut, truth) | others[cut]).items():
                cases.append(score(lists, truth).assign(system=name, cut=cut))
                emit(Notice(f"{_date(cut)}, {name}: NDCG@20 {cases[-1][FIGURES[0]].mean():.4f}"))
    return Backtest(plan.days, nights, sum(night.users for night in nights), _summarise(pd.concat(cases), base.seed))


def score(lists: pd.DataFrame, truth: pd.DataFrame) -> pd.DataFrame:
    """The `FIGURES` of each user in `truth`, and whether they are `listed`."""
    wanted, gains = truth.groupby(USER).size(), 1 / np.log2(np.arange(CUTOFF) + 2)
    hits = lists[lists[RANK] <= CUTOFF].merge(truth, on=[USER, ITEM])
    found = hits.assign(gain=gains[hits[RANK].to_numpy(int) - 1]).groupby(USER).gain.agg(["sum", "size"])
    found = found.reindex(wanted.index, fill_value=0)
    ideal = np.cumsum(gains)[wanted.clip(upper=CUTOFF) - 1]
    figures = found["sum"] / ideal, found["size"] / wanted, (found["size"] > 0) * 1.0
    return pd.DataFrame(dict(zip(FIGURES, figures, strict=True)) | {"listed": wanted.index.isin(lists[USER])})


def _date(cut: int) -> str:
    return f"{datetime.fromtimestamp(cut, UTC):%Y-%m-%d}"


def _at(job: Job, cut: int | None, **split: Any) -> Job:
    return trial_job(job.model_dump(mode="json"), {"split": {"before": cut, **split}})


def _replay(bench: Workbench, jobs: Mapping[str, Job], cut: int, truth: pd.DataFrame) -> dict[str, pd.DataFrame]:
    users, lists = pa.array(truth[USER].unique(), pa.string()), {}
    for name, outcome in zip(jobs, bench.measure([_at(job, cut) for job in jobs.values()], users), strict=True):
        if outcome.lists is None:
            raise MccrError(f"{name} failed on the night of {_date(cut)}: {outcome.error}")
        lists[name] = outcome.lists.to_pandas()
    return lists


def _truth(bench: Workbench, graph: GraphStore, cut: int, span: int, most_users: int) -> pd.DataFrame:
    shards = graph.info.shards
    parts = bench.engine.map(_liked_next, range(shards), graph, cut, cut + span, math.ceil(most_users / shards))
    return pa.concat_tables(parts).to_pandas()


def _liked_next(index: int, graph: GraphStore, cut: int, end: int, most_users: int) -> pa.Table:
    """The likes from `cut` to `end` of the first users of a shard who had rated before."""
    shard = graph.shard(index)
    time = np.full(len(shard.user), UNKNOWN_TIME) if shard.time is None else shard.time
    returning = np.bincount(shard.user[time < cut], minlength=shard.users) > 0
    liked = (cut <= time) & (time < end) & in_view(shard.masks, 0) & returning[shard.user]
    liked &= np.isin(shard.user, np.unique(shard.user[liked])[:most_users])
    return pa.table(
        {USER: graph.user_ids(index).take(shard.user[liked]), ITEM: graph.items[ITEM].take(shard.item[liked])}
    )


def _summarise(cases: pd.DataFrame, seed: int) -> list[System]:
    """A draw takes or leaves all of a user's nights together, since those are not independent."""
    by_system = dict(iter(cases.groupby("system", sort=False)))
    sums = {name: rows.groupby(USER)[list(FIGURES)].sum().to_numpy() for name, rows in by_system.items()}
    counts, rng = by_system[OWN].groupby(USER).size().to_numpy(), np.random.default_rng(seed)
    draws = {name: np.empty((RESAMPLES, len(FIGURES))) for name in sums}
    for draw in range(RESAMPLES):
        times = np.bincount(rng.integers(len(counts), size=len(counts)), minlength=len(counts))
        for name in sums:
            draws[name][draw] = times @ sums[name] / (times @ counts)

    def system(name: str, rows: pd.DataFrame) -> System:
        intervals = np.quantile(draws[name], (0.025, 0.975), axis=0).T.tolist()
        lead = float((sums[name] - sums[OWN])[:, 0].sum() / counts.sum())
        return System(
            name,
            rows[list(FIGURES)].mean().to_dict(),
            dict(zip(FIGURES, intervals, strict=True)),
            [lead, *np.quantile((draws[name] - draws[OWN])[:, 0], (0.025, 0.975)).tolist()],
            rows.groupby("cut")[list(FIGURES)].mean().to_dict("records"),
            int((~rows.listed).sum()),
        )

    return [system(name, rows) for name, rows in by_system.items()]

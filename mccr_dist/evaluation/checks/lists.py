"""Checks of the lists: each on its own, and all of them against the published run's."""

from collections import Counter

import numpy as np
import scipy.sparse

from mccr_dist.evaluation.accuracy import contains
from mccr_dist.evaluation.checks.base import NOT_COMPARED, Check, Evidence, counts, fall, worst
from mccr_dist.evaluation.checks.ratings import DAY

# A short deny list halves whenever an item or two come back.
_FEW_ITEMS = 10
# The keys and sections that change every list on purpose.
_RANKING = ("preset", "items.categories", "seed", "split", "graph", "model", "loss", "item_item", "train", "lists")


def list_faults(
    scores: np.ndarray, items: np.ndarray, rated: scipy.sparse.csr_matrix, candidates: np.ndarray, n: int
) -> Counter[str]:
    """How many users' lists [users, places] break each promise, worked out apart from the code that ranked them."""
    listed = items >= 0
    allowed = np.zeros(rated.shape[1], np.int32)
    allowed[candidates] = 1
    ordered = np.sort(items, axis=1)
    broken = {
        "short lists": listed.sum(1) != np.minimum(len(candidates) - rated @ allowed, n),
        "gaps": (listed[:, 1:] & ~listed[:, :-1]).any(1),
        "rated items": contains(rated, items).any(1),
        "repeated items": ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(1),
        "filtered items": (listed & (allowed[items] == 0)).any(1),
        "scores not finite": (listed & ~np.isfinite(scores)).any(1),
        "scores out of order": (listed[:, 1:] & (scores[:, 1:] > scores[:, :-1])).any(1),
    }
    return +Counter({name: int(users.sum()) for name, users in broken.items()})


def valid_lists(evidence: Evidence, _: bool) -> Check:
    lists = evidence.now["lists"]
    if not lists["rows"]:
        return Check(False, "no user has a list, since each has rated every item that may be listed")
    faults = ", ".join(f"{count:,} with {name}" for name, count in lists["faults"].items())
    return Check(
        not faults, f"{lists['users']:,} users' lists, {faults or 'all valid'}", sum(lists["faults"].values()), 0
    )


def fallback_share(evidence: Evidence, limit: float) -> Check:
    if "lists" not in evidence.before:
        return NOT_COMPARED
    now, before = (one["lists"]["fallback"] / max(one["lists"]["users"], 1) for one in (evidence.now, evidence.before))
    detail = f"{now:.0%} of the users get the fallback list, against {before:.0%} in the published run"
    return evidence.asked_for("lists.unknown_users") or worst([(now - before, detail)], limit)


def list_count(evidence: Evidence, limit: float) -> Check:
    if "lists" not in evidence.before:
        return NOT_COMPARED
    both = (evidence.now["lists"], evidence.before["lists"])
    users = [lists["users"] - lists.get("without_items", 0) for lists in both]
    shorter = min(lists["top_n"] for lists in both)
    now, before = (min(lists["rows"] / max(count, 1), shorter) for lists, count in zip(both, users, strict=True))
    findings = [
        (fall(users[0], users[1]), counts(users[0], users[1], "users have a list")),
        (fall(now, before), f"a list has {now:.1f} items on average, against {before:.1f} in the published run"),
    ]
    return worst(findings, limit)


def list_turnover(evidence: Evidence, limit: float) -> Check:
    now = evidence.now["lists"]
    if skipped := evidence.asked_for(*_RANKING):
        return skipped
    if not now.get("change"):
        return Check(None, "no list of the published run could be compared with")
    times = [one["input"].get("times") for one in (evidence.now, evidence.before)]
    if all(times):  # lists that follow the times keep less of themselves over a longer gap
        limit = 1 - (1 - limit) / max((times[0]["last"] - times[1]["last"]) / DAY, 1)
    share = now["change"]["new_share"]
    return worst([(share, f"{share:.0%} of the listed items are new to their user's list")], limit)


def item_filters(evidence: Evidence, limit: float) -> Check:
    """A filter file that was cut short, emptied or respelled. Taking the setting out of the job is deliberate."""
    now, before, findings = evidence.now["lists"], evidence.before.get("lists", {}), []
    for key, name, words in (("deny", "denied", "are denied"), ("allow", "listable", "may be listed")):
        if key in now.get("filters", {}) and before.get(name) and (key == "deny" or key in before.get("filters", {})):
            telling = not now[name] or before[name] - now[name] >= _FEW_ITEMS
            detail = f"by lists.{key}_items, {counts(now[name], before[name], f'rated items {words}')}"
            findings.append((fall(now[name], before[name]) if telling else 0, detail))
    return worst(findings, limit) if findings else Check(None, "no item filter is in both runs")

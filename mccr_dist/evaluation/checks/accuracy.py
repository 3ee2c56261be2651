"""Checks of the models' accuracy. Each allows for the sampling noise of its validation users."""

import math

from mccr_dist.config.serving import DIALS
from mccr_dist.evaluation.checks.base import PATIENCE, Check, Evidence, Metrics

FIGURE = "ndcg@20"
STANDARD_ERRORS = 2
TOO_FEW = "validation users"
# Splits whose validation rows stay the same from night to night.
_STEADY_SPLITS = ("random", "balanced")
# Ratings after one cut in time are one draw of what happened next, however many users there are.
_NIGHT_NOISE = 0.2
# However hard the newest ratings are to predict, a night keeps this share of the accuracy that is expected of it.
_FLOOR = 0.5


def _less_noise(mean: float, *users: int) -> float:
    """A mean NDCG, less the allowance for comparing it between samples of so many users.

    A figure between 0 and 1 with the mean m has a variance of at most m (1 - m).
    """
    variance = sum(max(mean * (1 - mean), 0) / count for count in users)
    return max(mean - STANDARD_ERRORS * math.sqrt(variance), 0)


def _figure(validation: Metrics, system: str = "model") -> float:
    return validation["systems"][system][FIGURE]


def baseline_of(*validations: Metrics) -> str:
    """The strongest baseline that all of them have measured."""
    shared = (name for name in ("most_bought", "trending") if all(name in one["systems"] for one in validations))
    return next(shared, "popularity")


def _measured(metrics: Metrics, least: int) -> bool:
    """Whether a run's accuracy counts. Once it has, half the users will do, so that 201 and then 199 are no event."""
    users, verdict = metrics["validation"]["users"], metrics.get("checks", {}).get("beats_popularity", {})
    return users >= least or (verdict.get("passed") is not None and users >= least / 2)


def _too_few(evidence: Evidence) -> Check | None:
    """A check that ran for the published run and cannot run now has failed, unless the change is asked for or lasts."""
    users, least = evidence.now["validation"]["users"], evidence.settings.min_users
    ran = bool(evidence.before) and _measured(evidence.before, least)
    if users >= (least / 2 if ran else least):
        return None
    if not ran or evidence.exports >= PATIENCE or evidence.asked_for("split", "preset", "evaluation"):
        return Check(None, f"only {users:,} {TOO_FEW}")
    return Check(False, f"only {users:,} validation users, against {evidence.before['validation']['users']:,} before")


def beats_popularity(evidence: Evidence, ratio: float) -> Check:
    if skipped := _too_few(evidence):
        return skipped
    validation = evidence.now["validation"]
    baseline = baseline_of(validation)
    # The dials give up accuracy on purpose, so it is enough that the model has it to give.
    model = max(_figure(validation, name) for name in ("model", "without_dials") if name in validation["systems"])
    bar = _figure(validation, baseline)
    least = _less_noise(ratio * bar * (1 - _NIGHT_NOISE * (evidence.now["split"] == "time")), validation["users"])
    detail = f"NDCG@20 is {model:.4f} against {baseline}'s {bar:.4f}; allowing for noise, {least:.4f} will do"
    return Check(model >= least, detail, model, least)


def accuracy_held(evidence: Evidence, drop: float) -> Check:
    now, before = evidence.now, evidence.before
    if (before["preset"], before["split"]) != (now["preset"], now["split"]):
        unasked = evidence.comparison and not evidence.asked_for("split", "preset")
        if before["split"] == "time" and unasked and evidence.exports < PATIENCE:
            return Check(False, f"the split is {now['split']}, where the same settings split the published run by time")
        return Check(None, "the published run has another preset or kind of split")
    if skipped := _too_few(evidence) or evidence.asked_for(
        *(f"lists.{key}" for key in (*DIALS, "repeats")), "input.hits", "input.keep_out"
    ):
        return skipped
    new, old = now["validation"], before["validation"]
    if not _measured(before, evidence.settings.min_users):
        return Check(None, f"only {old['users']:,} validation users in the published run")
    model, expected, baseline = _figure(new), _figure(old), baseline_of(new, old)
    detail = f"NDCG@20 is {model:.4f} against {expected:.4f} in the published run"
    if now["split"] not in _STEADY_SPLITS and _figure(new, baseline) < _figure(old, baseline):
        # The newest ratings are harder to predict on some nights, for every system alike.
        kept = _figure(new, baseline) / _figure(old, baseline)
        expected *= max(kept, _FLOOR / evidence.nights)
        detail += f", and {baseline}'s is {1 - kept:.0%} lower"
    least = _less_noise((1 - evidence.widened(drop)) * expected, new["users"], old["users"])
    return Check(model >= least, f"{detail}; allowing for noise, {least:.4f} will do", model, least)


def final_model(evidence: Evidence, ratio: float) -> Check:
    """The final model has been fitted to the validation rows, so a sound one finds them at least as well.

    It is also measured without the item-item model, which would hide a broken encoder.
    """
    if skipped := _too_few(evidence):
        return skipped
    final, selected = evidence.now["lists"].get("final"), evidence.now["validation"]
    if not final or not final["users"]:
        return Check(None, "the final model was not measured")
    verdicts = []
    for system in sorted(final["systems"].keys() & selected["systems"].keys()):
        found, bar = _figure(final, system), _figure(selected, system)
        least = _less_noise(ratio * bar, final["users"])
        detail = (
            f"the final model's NDCG@20{'' if system == 'model' else ' without the item-item signal'} is {found:.4f} "
            f"on rows that it has seen, against the selected model's {bar:.4f}; {least:.4f} will do"
        )
        verdicts.append(Check(found >= least, detail, found, least))
    return next((verdict for verdict in verdicts if not verdict.passed), verdicts[0])

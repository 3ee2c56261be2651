"""The reference exports give their expected values, or a warning that names the cause."""

import json

from mccr_dist.config.loading import load_job, parse_overrides
from mccr_dist.ratings import read_ratings
from mccr_dist.store import Location, list_inputs


def holds(found, expected):
    if isinstance(expected, dict):
        return all(holds(found[key], value) for key, value in expected.items())
    return list(found) == expected if isinstance(expected, list) else found == expected


def test_the_reference_exports(shared):
    failed = {}
    for name, case in json.loads((shared / "exports" / "expected.json").read_text()).items():
        job = load_job(None, parse_overrides(case.get("set", [])))
        summary = read_ratings(list_inputs(Location.of(shared / "exports" / name)), job.input).summary()
        is_named = "or_names" in case and any(case["or_names"] in warning for warning in summary["warnings"])
        if not (holds(summary, case["expect"]) or is_named):
            failed[name] = summary
    assert not failed

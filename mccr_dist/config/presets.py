"""Named sets of settings. A job's own keys override its preset's; `tuned` is the sections' defaults."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "tuned": {},
    "paper": {
        "graph": {"shards": 1},
        "model": {
            "dim": 64,
            "layers": 4,
            "init": "xavier",
            "item_bias": False,
            "negative_slope": 0.01,
            "user_vectors": True,
            "local_vectors": True,
            "item_criteria": True,
            "dislikes": False,
            "rating_weights": 0,
            "transform": True,
            "gates": False,
            "centre": False,
            "item_gain": 1,
            "user_length": None,
            "normalisation": "mean",
        },
        "loss": {
            "kind": "bpr",
            "user_power": 0,
            "criteria_weight": 0.6,
            "criteria_targets": None,
            "contrastive_weight": 0.8,
            "l2": 1e-5,
            "row_l2": 0,
        },
        "train": {
            "batch_size": 2048,
            "hold_out": False,
            "user_fanout": None,
            "item_fanout": None,
            "learning_rate": 1e-3,
            "averaging": 0,
            "max_steps": 20_000,
            "validate_every": 100,
            "patience": 5,
            "refit_share": 0,
        },
        "item_item": {"enabled": False},
    },
    "debiased": {
        "split": {"kind": "balanced"},
        "model": {"item_bias": False},
        "loss": {"kind": "cpr", "row_l2": 0.04},
        "train": {"validate_every": 10, "min_steps": 40},
        "item_item": {"enabled": False},
    },
}

"""Measures of lists, as sums that add up over shards."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from mccr_dist.evaluation import accuracy, bias, satisfaction

CUTOFFS = (20, 50)


@dataclass(frozen=True)
class ListTally:
    """By cutoff, the `accuracy` sums (none without a truth) and how often each item is `listed`.

    `top_ten` is how many of the `lists` hold each item in their first ten places.
    """

    accuracy: np.ndarray
    listed: np.ndarray
    amplification: np.ndarray
    enjoyment: np.ndarray
    top_ten: np.ndarray
    lists: np.ndarray

    @classmethod
    def of(
        cls,
        lists: np.ndarray,
        liked: scipy.sparse.csr_matrix,
        classes: np.ndarray,
        truth: scipy.sparse.csr_matrix | None = None,
        verdicts: satisfaction.Verdicts | None = None,
    ) -> "ListTally":
        return cls(
            np.array([] if truth is None else [accuracy.accuracy_sums(lists, truth, cutoff) for cutoff in CUTOFFS]),
            np.array([bias.listed_counts(lists[:, :cutoff], liked.shape[1]) for cutoff in CUTOFFS]),
            bias.amplification_sums(lists[:, : CUTOFFS[0]], liked, classes),
            np.zeros(5) if verdicts is None else verdicts.sums(lists),
            bias.listed_counts(lists[:, :10], liked.shape[1]),
            np.array(np.count_nonzero(lists[:, :1] >= 0)),
        )

    def __add__(self, other: "ListTally") -> "ListTally":
        return ListTally(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def users(self) -> int:
        return int(self.accuracy[0, 0])

    @property
    def ndcg(self) -> float:
        """NDCG@20; 0 with no users."""
        return float(self.accuracy[0, 3] / max(self.users, 1))

    def figures(self, counts: np.ndarray) -> dict[str, float]:
        """Such as `ndcg@20` and `arp@50`. `counts` is each item's number of ratings."""
        figures: dict[str, float] = {}
        for index, cutoff in enumerate(CUTOFFS):
            found = bias.exposure(self.listed[index], counts)
            if len(self.accuracy):
                found = dict(zip(accuracy.NAMES, self.accuracy[index, 1:] / self.users, strict=True)) | found
            figures |= {f"{name}@{cutoff}": float(value) for name, value in found.items()}
        return figures | bias.sameness(self.top_ten, int(self.lists)) | satisfaction.figures(self.enjoyment)

    def bias_metrics(self, counts: np.ndarray, criteria: list[str]) -> dict[str, Any]:
        """The popularity groups and the criterion amplification of the first 20 places."""
        groups = bias.popularity_groups(counts)
        return {
            "popularity_groups": {
                "items": np.bincount(groups, minlength=bias.GROUPS).tolist(),
                "data": bias.group_shares(counts, groups),
                "lists": bias.group_shares(self.listed[0], groups),
            },
            "criterion_amplification": bias.amplification(self.amplification, criteria),
        }

"""The files that narrow who gets a list and what may be in it."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mccr_dist import columns
from mccr_dist.config import Job
from mccr_dist.config.serving import UnknownUsers
from mccr_dist.data.catalogue import Values, column_named, require_columns
from mccr_dist.data.shards import GraphStore
from mccr_dist.errors import InputError
from mccr_dist.models.graph_model import GraphModel
from mccr_dist.models.registry import model_of
from mccr_dist.operations.erasing import is_forgotten
from mccr_dist.ratings import read_ids
from mccr_dist.store import Location
from mccr_dist.store.forgotten import Forgotten
from mccr_dist.store.id_types import id_type
from mccr_dist.store.lists import typed_users, unknown_users_error


@dataclass(frozen=True)
class Filters:
    allow: pa.Array | None
    deny: pa.Array | None
    users: pa.Array | None
    require: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, job: Job) -> "Filters":
        def ids(uri: str | None, column: str) -> pa.Array | None:
            return None if uri is None else pc.unique(read_ids(Location.of(uri, job.storage), column))

        lists = job.lists
        found = cls(
            ids(lists.allow_items, columns.ITEM),
            ids(lists.deny_items, columns.ITEM),
            ids(lists.users, columns.USER),
            lists.require,
        )
        for key, uri, given in (("allow_items", lists.allow_items, found.allow), ("users", lists.users, found.users)):
            if given is not None and not len(given):
                raise InputError(f"lists.{key} names {uri}, which holds no id. Fill it, or remove the setting.")
        return found

    def digests(self) -> dict[str, str]:
        """A hash of the ids in each file that is set, by which lists that were made under other filters are known."""
        given = {name: sorted(ids.to_pylist()) for name, ids in vars(self).items() if isinstance(ids, pa.Array)}
        return {name: hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16] for name, ids in given.items()}

    def without(self, forgotten: Forgotten) -> "Filters":
        """A forgotten user gets no list, not even the fallback."""
        if self.users is None:
            return self
        return replace(self, users=self.users.filter(~is_forgotten(self.users, forgotten)))

    def denied(self, graph: GraphStore) -> int:
        """How many rated items are denied."""
        return 0 if self.deny is None else pc.sum(pc.is_in(graph.items[columns.ITEM], self.deny)).as_py()

    def candidates(self, graph: GraphStore) -> np.ndarray:
        """The indices of the items that may be listed."""
        ids = graph.items[columns.ITEM]
        kept = np.ones(len(ids), bool) if self.allow is None else pc.is_in(ids, self.allow).to_numpy()
        if self.deny is not None:
            kept = kept & ~pc.is_in(ids, self.deny).to_numpy()
        for column, wanted in self.require.items():
            values = Values.of(graph.catalogue, column)
            matching = [values.matching(one) for one in (wanted if isinstance(wanted, list) else [wanted])]
            kept = kept & (values.members @ np.any([np.zeros(len(values.names), bool), *matching], axis=0))
            if not kept[: graph.info.rated_items].any():
                some = ", ".join(repr(name[:40]) for name in values.names[:10])
                raise InputError(
                    f"lists.require leaves no rated item with {column} {wanted!r}. It has values such as {some}."
                )
        if not kept[: graph.info.rated_items].any():
            raise InputError(
                "lists.allow_items and lists.deny_items leave no rated item to list. Check that their ids are spelled "
                "as in the ratings."
            )
        return np.flatnonzero(kept)

    def audience(self, graph: GraphStore, policy: UnknownUsers) -> tuple[pa.Array | None, pa.Array]:
        """The known users to score (None for all), and the unknown ones who get the fallback list."""
        nobody = pa.array([], pa.string())
        if self.users is None:
            return None, nobody
        known = pc.is_in(self.users, graph.all_user_ids())
        unknown = self.users.filter(pc.invert(known))
        if len(unknown) and policy == "error":
            raise unknown_users_error(unknown, "Correct lists.users, or set lists.unknown_users to fallback or skip.")
        if len(unknown) == len(self.users) and policy == "skip":
            raise unknown_users_error(unknown, "That leaves nobody to score. Check the ids in lists.users.")
        if policy == "skip":
            return self.users.filter(known), nobody
        typed_users(unknown, id_type(graph.info.user_type))
        return self.users.filter(known), unknown

    def review(self, graph: GraphStore, policy: UnknownUsers) -> list[str]:
        """Refuse what the recommend stage would, before any training. Returns the warnings."""
        self.candidates(graph)
        wanted, _ = self.audience(graph, policy)
        warnings = [
            f"no item has {column} {one!r}, which lists.require asks for"
            for column, values in self.require.items()
            for one in (values if isinstance(values, list) else [])
            if not Values.of(graph.catalogue, column).matching(one).any()
        ]
        if self.users is not None and wanted is not None and (unknown := len(self.users) - len(wanted)):
            warnings.append(f"{unknown:,} users in lists.users have no ratings; the policy for them is {policy}")
        if self.deny is not None and not len(self.deny):
            warnings.append("the file of lists.deny_items holds no id, so nothing is denied")
        elif self.deny and not self.denied(graph):
            warnings.append("no id in lists.deny_items is a rated item; check that they are spelled as in the ratings")
        return warnings


def require_rankable(job: Job, views: list[str]) -> None:
    """Refuse a ranking by criteria that the input or the model does not have."""
    model = model_of(job.model)
    for name in (None, *job.named_lists):
        lists, where = job.for_list(name).lists, f"named_lists.{name}" if name else "lists"
        if lists.rank_by not in views:
            raise InputError(f"{where}.rank_by is {lists.rank_by}, but the input has only {', '.join(views)}.")
        for view in lists.criteria_weights.keys() - set(views):
            raise InputError(f"{where}.criteria_weights names {view}, but the input has only {', '.join(views)}.")
        backdoor = lists.rank_by != columns.OVERALL and lists.criterion_score == "backdoor"
        if (backdoor or lists.fuse_weight) and not (len(views) > 1 and model.scores_criteria):
            raise InputError(
                "lists.rank_by and lists.fuse_weight need criterion scores. Use input with criteria, "
                "model.criteria: true, and a model.encoder that scores them, such as mccr."
            )
    if job.similar.top_n and not isinstance(model, GraphModel):
        raise InputError(f"similar.top_n needs a model with item vectors, such as mccr, not {job.model.encoder}.")


def require_rule_columns(job: Job, catalogue: pa.Table) -> None:
    """Refuse a rule on a column that the catalogue does not have."""
    for name in (None, *job.named_lists):
        lists, where = job.for_list(name).lists, f"named_lists.{name}" if name else "lists"
        for key, named in (("require", lists.require), ("max_per", lists.max_per)):
            require_columns(named, catalogue.column_names, f"{where}.{key}")


def dropped_requirements(job: Job) -> list[str]:
    """A warning for each named list whose own `require` leaves out a column of the job's. An empty one is meant to."""
    return [
        f"named_lists.{name}.require replaces lists.require, so that list ignores {', '.join(dropped)}. "
        "Repeat it there if it should hold."
        for name in job.named_lists
        if (own := job.for_list(name).lists.require)
        and (dropped := [column for column in job.lists.require if column_named(column, [*own]) is None])
    ]


def filters_of(job: Job) -> dict[str | None, Filters]:
    """Those of each named list, and then under None those of the main list."""
    return {name: Filters.read(job.for_list(name)) for name in (*job.named_lists, None)}

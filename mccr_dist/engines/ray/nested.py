"""Finding and replacing values inside nested dataclasses, lists, tuples and dicts."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any


def parts_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, dict) else {}


def rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    """A copy with these parts, or the value itself where they are its own."""
    if all(parts[key] is part for key, part in parts_of(value).items()):
        return value
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(parts.values())
    if isinstance(value, dict):
        return parts
    vars(other := copy.copy(value)).update(parts)
    return other


def replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """With each value of this `kind` changed. What was one object in several places still is."""
    done: dict[int, Any] = {}

    def visit(one: Any) -> Any:
        if id(one) not in done:
            inner = {key: visit(part) for key, part in parts_of(one).items()}
            done[id(one)] = change(one) if isinstance(one, kind) else rebuilt(one, inner)
        return done[id(one)]

    return visit(value)

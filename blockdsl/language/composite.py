"""Composite values (tuples and records), which loops and branches carry one leaf at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from blockdsl.language.constants import like_tuple


class Composite:
    """The base of immutable records, such as descriptors, whose attributes are kernel values."""


def members(value: Any) -> list[Any] | None:
    """Return the direct members of a tuple or a `Composite`, or None for any other value."""
    if isinstance(value, tuple):
        return list(value)
    return list(vars(value).values()) if isinstance(value, Composite) else None


def with_members(model: Any, parts: Iterable[Any]) -> Any:
    """Return a value of the same type as `model`, with `parts` as its members."""
    if isinstance(model, tuple):
        return like_tuple(model, parts)
    made = copy.copy(model)
    vars(made).update(zip(vars(model), parts))
    return made


def leaves(value: Any) -> list[Any]:
    """Return the tensors and compile-time values nested in `value`, in order."""
    parts = members(value)
    return [value] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def map_leaves(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """Rebuild `value` with `function` applied to each leaf and the matching leaves of `others`."""
    parts = members(value)
    if parts is None:
        return function(value, *others)
    columns = zip(parts, *(members(other) or () for other in others), strict=True)
    return with_members(value, [map_leaves(function, *column) for column in columns])


def same_structure(a: Any, b: Any) -> bool:
    """Return whether two values have their leaves in the same places."""
    left, right = members(a), members(b)
    if left is None or right is None:
        return left is right
    return type(a) is type(b) and len(left) == len(right) and all(map(same_structure, left, right))

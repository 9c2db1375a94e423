"""Values made of several tensors, which loops and branches carry leaf by leaf."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from blockdsl.language.constants import like_tuple


class Composite:
    """The base of immutable records, such as descriptors, whose attributes are kernel values."""


def members(value: Any) -> list[Any] | None:
    """The direct parts of a tuple or a `Composite`; None for anything else."""
    if isinstance(value, tuple):
        return list(value)
    return list(vars(value).values()) if isinstance(value, Composite) else None


def with_members(model: Any, parts: Iterable[Any]) -> Any:
    """A value like `model`, made of `parts`."""
    if isinstance(model, tuple):
        return like_tuple(model, parts)
    made = copy.copy(model)
    vars(made).update(zip(vars(model), parts))
    return made


def leaves(value: Any) -> list[Any]:
    """The tensors and compile-time values in `value`, in order."""
    parts = members(value)
    return [value] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def map_leaves(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """`value` with `function` applied to each leaf, and to the same leaf of each of `others`."""
    parts = members(value)
    if parts is None:
        return function(value, *others)
    columns = zip(parts, *(members(other) or () for other in others), strict=True)
    return with_members(value, [map_leaves(function, *column) for column in columns])


def same_structure(a: Any, b: Any) -> bool:
    """Whether two values have leaves in the same places."""
    left, right = members(a), members(b)
    if left is None or right is None:
        return left is right
    return type(a) is type(b) and len(left) == len(right) and all(map(same_structure, left, right))

"""Fingerprints: keys that are equal only for compile-time values that compile to the same code.

They are stricter than `==`, and hashable for any value.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import struct
import types
from collections.abc import Hashable, Iterable, Mapping, MutableSequence, Set
from typing import Any

import numpy as np

from blockdsl.ir.dtypes import DType
from blockdsl.language.composite import Composite
from blockdsl.language.constants import constexpr, constexpr_function

_NO_OWNER = (types.ModuleType, type(None))
_BUILT_IN_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
_IMMUTABLE = (tuple, frozenset, slice, constexpr_function, types.MethodType, *_BUILT_IN_METHODS)


def fingerprint(value: Any) -> Hashable:
    """Return the fingerprint of `value`. Those of 1, 1.0 and True all differ."""
    kind: Any = type(value)
    if value is None or isinstance(value, int | str | DType):
        return kind, value
    if isinstance(value, constexpr):
        return fingerprint(value.value)
    if isinstance(value, float):
        return float, struct.pack("d", value)
    if isinstance(value, np.ndarray | np.generic):
        return kind, str(value.dtype), value.shape, value.tobytes()
    if (parts := contents(value)) is not None:
        return kind, *map(fingerprint, parts)
    # An object that compares by value but does not hash, or the reverse, is keyed by identity.
    if kind.__hash__ is None or hasattr(kind, "shape"):
        return kind, _Identity(value)
    if kind.__eq__ is object.__eq__:
        return kind, value
    # Its `==` may ignore an attribute, or treat 1 as 1.0, so its scalar attributes count too.
    own = getattr(value, "__dict__", {}).values()
    return kind, value, *(fingerprint(x) for x in own if isinstance(x, int | float | str | DType))


def contents(value: Any) -> Iterable[Any] | None:
    """Return the parts of a container, or of a record that its fields define; otherwise None."""
    if isinstance(value, tuple | MutableSequence | Set):
        return value
    if isinstance(value, Mapping) and value is not os.environ:
        return (*value, *value.values())
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, constexpr_function):
        return (value.fn,)
    if isinstance(value, _BUILT_IN_METHODS) and not isinstance(value.__self__, _NO_OWNER):
        return value.__name__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, Composite):
        return vars(value).values()
    if _is_frozen(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def can_change(value: Any) -> bool:
    """Return whether this same object may have another fingerprint later."""
    if isinstance(value, constexpr | np.ndarray):
        return True
    if (parts := contents(value)) is None:
        return False
    immutable = isinstance(value, _IMMUTABLE) or _is_frozen(value)
    return not immutable or any(map(can_change, parts))


def _is_frozen(value: Any) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    return options is not None and options.frozen and options.eq


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

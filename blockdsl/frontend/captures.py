"""The values from outside that a compilation read, and whether they are still the same."""

from __future__ import annotations

import enum
import struct
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from blockdsl.language.composite import Composite
from blockdsl.language.constants import constexpr

_MISSING = object()


def fingerprint(value: Any) -> Hashable:
    """Equal only for compile-time values that compile alike: 1, 1.0 and True all differ."""
    kind: Any = type(value)
    if value is None or isinstance(value, int | str):
        return kind, value
    if isinstance(value, constexpr):
        return fingerprint(value.value)
    if isinstance(value, float):
        return float, struct.pack("d", value)
    if isinstance(value, tuple | list | set):
        return kind, *map(fingerprint, value)
    if isinstance(value, dict):
        return kind, *map(fingerprint, value.items())
    # An object that compares by value but does not hash, or the reverse, is known by identity.
    plain = kind.__hash__ is not None and not hasattr(value, "shape")
    return kind, value if plain else _Identity(value)


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def home_module(value: Any) -> str:
    """The top-level package that a module, class or function comes from."""
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(name).partition(".")[0]


def is_library(value: Any) -> bool:
    """Whether a module, class or function is blockdsl's or Python's, and so never changes."""
    home = (
        home_module(value)
        if hasattr(value, "__module__") or isinstance(value, types.ModuleType)
        else ""
    )
    return home in ("blockdsl", "triton", "numpy") or (
        home in sys.stdlib_module_names and home != "__main__"
    )


class Capture(NamedTuple):
    """`holder[name]` for a namespace, else the attribute of that name, and what it was."""

    holder: Any
    name: str
    fingerprint: Hashable

    def read(self) -> Any:
        if type(self.holder) is dict:
            return self.holder.get(self.name, _MISSING)
        return getattr(self.holder, self.name, _MISSING)

    def holds(self) -> bool:
        return fingerprint(self.read()) == self.fingerprint


class Captures:
    """Globals, closure variables, and attributes of the user's objects."""

    def __init__(self) -> None:
        self.found: dict[tuple[int, str], Capture] = {}

    def hold(self) -> bool:
        return all(capture.holds() for capture in self.found.values())

    def note(self, holder: Any, name: str, value: Any) -> Any:
        if not (isinstance(value, types.ModuleType) and is_library(value)):
            self.found[id(holder), name] = Capture(holder, name, fingerprint(value))
        return value

    def note_attribute(self, holder: Any, name: str, value: Any) -> None:
        """Note an attribute, if its holder is something of the user's that can change."""
        if isinstance(holder, types.ModuleType | type):
            changeable = not is_library(holder)
        else:
            fixed = isinstance(holder, tuple | enum.Enum | Composite) or is_library(type(holder))
            changeable = not fixed or isinstance(holder, types.SimpleNamespace)
        if changeable:
            self.note(holder, name, value)

    def lookup(self, function: Callable[..., Any], name: str) -> Any:
        """A closure variable or global of `function`. Raises KeyError if it has none so named."""
        free = function.__code__.co_freevars
        if name not in free:
            return self.note(function.__globals__, name, function.__globals__[name])
        cell = (function.__closure__ or ())[free.index(name)]
        if not hasattr(cell, "cell_contents"):
            raise KeyError(name)
        return self.note(cell, "cell_contents", cell.cell_contents)

    def note_function(self, function: Any) -> None:
        """Note what a plain Python function, and those that it names, can read."""
        pending, seen = [function], set()
        while pending:
            function = getattr(item := pending.pop(), "__wrapped__", item)
            if isinstance(function, types.FunctionType) and function not in seen:
                seen.add(function)
                names = [
                    name for name in function.__code__.co_names if name in function.__globals__
                ]
                if not is_library(function):
                    names += function.__code__.co_freevars
                    pending += [self.lookup(function, name) for name in names]

"""The values from outside that a compilation read, and whether they are still the same.

For `settings.size` in a kernel, the front end notes two `Capture`s: the global `settings`, and the
attribute `size` of that object. Each keeps a fingerprint of what it read. A launch reads them all
again, and compiles anew if one differs.

Plain Python that a kernel calls reads out of the front end's sight, so `note_call` notes all that
its code could have read.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import inspect
import sys
import sysconfig
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from blockdsl.frontend.fingerprints import can_change, contents, fingerprint
from blockdsl.language.composite import Composite
from blockdsl.language.constants import constexpr, unwrap

MISSING = object()
_LIBRARIES = ("blockdsl", "triton", "numpy")  # with Python's own, taken never to change
_LINKS = ("__wrapped__", "__func__", "__self__", "fget")  # from a wrapper to what it calls


def _package(value: Any) -> str:
    """The top-level package that a module, class or function comes from."""
    is_module = isinstance(value, types.ModuleType)
    return str(getattr(value, "__name__" if is_module else "__module__", "")).partition(".")[0]


def is_library(value: Any) -> bool:
    """Whether a module, class or function is of Python itself or of `_LIBRARIES`."""
    package = _package(value)
    return package in _LIBRARIES or (package in sys.stdlib_module_names and package != "__main__")


def _is_users(function: types.FunctionType, package: str) -> bool:
    """Whether a function is of `package`, or of no installed one."""
    installed = function.__code__.co_filename.startswith(sysconfig.get_path("purelib"))
    return not is_library(function) and (_package(function) == package or not installed)


def _has_changeable_attributes(holder: Any) -> bool:
    """Whether the user may set an attribute of `holder` between launches."""
    if isinstance(holder, types.ModuleType | type):
        return not is_library(holder)
    if isinstance(holder, tuple | enum.Enum | Composite) or _package(type(holder)) in _LIBRARIES:
        return False
    return hasattr(holder, "__dict__") or not is_library(type(holder))


def _is_stored(holder: Any, name: str, part: Any) -> bool:
    """Whether reading an attribute gives `part` as it is, which a method or a property does not."""
    own = not isinstance(holder, type) and name in getattr(holder, "__dict__", ())
    return own or not hasattr(type(part), "__get__")


@functools.lru_cache(maxsize=256)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that code may read, in its lambdas and comprehensions too."""
    variables = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    attributes = set(code.co_names)
    for part in code.co_consts:
        if isinstance(part, str):  # for `getattr`
            attributes.add(part)
        elif isinstance(part, types.CodeType):
            variables |= _names_in(part)[0]
            attributes |= _names_in(part)[1]
    return frozenset(variables), frozenset(attributes)


class Capture(NamedTuple):
    """`holder[name]` for a namespace, else the attribute of that name, and what it was."""

    holder: Any
    name: str
    fingerprint: Hashable

    def read(self) -> Any:
        if type(self.holder) is dict:
            return self.holder.get(self.name, MISSING)
        return getattr(self.holder, self.name, MISSING)

    def holds(self) -> bool:
        return fingerprint(self.read()) == self.fingerprint

    def holds_by_identity(self) -> bool:
        """Whether it will hold for as long as it reads the object that it does now."""
        value = self.read()
        return value is not MISSING and value is self.read() and not can_change(value)


class Captures:
    """Globals, closure variables, and attributes of the user's objects."""

    def __init__(self) -> None:
        self.found: dict[tuple[int, str], Capture] = {}
        self._seen: dict[tuple[int, str], Any] = {}

    def hold(self) -> bool:
        """Whether everything is still as the compilation read it."""
        return all(capture.holds() for capture in self.found.values())

    def note(self, holder: Any, name: str, value: Any) -> Any:
        """Record that `value` was read, and give it back."""
        if not (isinstance(value, types.ModuleType) and is_library(value)):
            self.found[id(holder), name] = Capture(holder, name, fingerprint(value))
            self._seen.pop((id(holder), name), None)
        return value

    def attribute(self, holder: Any, name: str, value: Any) -> Any:
        """An attribute's value as kernels see it. It is noted if the user can change it."""
        if _has_changeable_attributes(holder):
            return self._once(holder, name, value)
        return unwrap(value)

    def variable(self, function: Callable[..., Any], name: str) -> Any:
        """A closure variable or global of `function`. Raises KeyError if it has none so named."""
        return self._once(*_find(function, name))

    def _once(self, holder: Any, name: str, value: Any) -> Any:
        """A long table that is read in every trip of a loop is walked only in the first."""
        key = id(holder), name
        if key not in self.found or key not in self._seen:
            self._seen[key] = unwrap(self.note(holder, name, value))
        return self._seen[key]

    def note_call(self, function: Any, arguments: Any) -> None:
        """Note what plain Python can have read.

        That is its variables, and each attribute that its code names, of each object within its
        reach; and the same for the functions among those, unless another package installed them.
        """
        reached = {id(x): x for x in (function, arguments)}
        names = {"__call__", "__init__"}
        known = 0
        while known < len(reached) + len(names):  # a new name may lead on from an old object
            known = len(reached) + len(names)
            for value in list(reached.values()):
                if not isinstance(value, types.FunctionType):
                    reached |= {id(x): x for x in self._parts(value, names)}
                elif _is_users(value, _package(function)):
                    names |= _names_in(value.__code__)[1]
                    reached |= {id(x): x for x in self._variables(value)}

    def _variables(self, function: types.FunctionType) -> Iterator[Any]:
        """The defaults, globals and closure variables of a function, noted on the way."""
        yield from (function.__defaults__, function.__kwdefaults__)
        for name in (*_names_in(function.__code__)[0], *function.__code__.co_freevars):
            with contextlib.suppress(KeyError):
                yield self.note(*_find(function, name))

    def _parts(self, value: Any, names: set[str]) -> Iterator[Any]:
        """The objects that `value` leads to. No property runs: its function is followed."""
        if value is None or isinstance(value, int | float | str):
            return
        yield from [value.value] if isinstance(value, constexpr) else contents(value) or ()
        if isinstance(value, types.ModuleType | type) and is_library(value):
            return
        for name in (*names, *_LINKS):
            part = inspect.getattr_static(value, name, MISSING)
            if isinstance(part, types.MemberDescriptorType):  # a slot
                part = getattr(value, name, MISSING)
            if part is not MISSING:
                if _has_changeable_attributes(value) and _is_stored(value, name, part):
                    self.note(value, name, part)
                yield part


def _find(function: Callable[..., Any], name: str) -> tuple[Any, str, Any]:
    """The holder of a function's variable, its name there, and its value."""
    free = function.__code__.co_freevars
    if name not in free:
        return function.__globals__, name, function.__globals__[name]
    cell = (function.__closure__ or ())[free.index(name)]
    try:
        return cell, "cell_contents", cell.cell_contents
    except ValueError:  # it is not bound yet
        raise KeyError(name) from None

"""Captured values: what a compilation read from outside the kernel, and whether it has changed.

A launch reads each `Capture` again, and recompiles if one differs. There are three kinds, from the
cheapest to check to the most general:
1. A variable or an attribute. For `settings.size` these are the global `settings` and the attribute
   `size` of that object. Plain Python that purity.py can analyse gives one for each name it uses.
2. An operation that purity.py cannot analyse, such as `float(tensor)` or a call that reads the
   environment. It is repeated with the same operands.
3. The whole front end, which runs again if such an operation works on run-time values, or makes a
   new object each time.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from blockdsl.errors import CompilationError, Location
from blockdsl.frontend.fingerprints import can_change, fingerprint
from blockdsl.frontend.inert import Inlined, is_inert, is_own_module
from blockdsl.frontend.purity import MISSING, find_variable, reads_of
from blockdsl.ir.uop import current_graph
from blockdsl.language.constants import unwrap

_OWN_NAMES = ("bl", "tl", "blockdsl", "triton")  # a launch assumes these stay the same modules


class Capture(NamedTuple):
    """A captured value: `holder[name]` of a dict, else an attribute, with its fingerprint."""

    holder: Any
    name: Any
    fingerprint: Hashable

    def read(self) -> Any:
        """Return the value, or MISSING if reading fails. Recompiling will then report why."""
        if type(self.holder) is dict:
            return self.holder.get(self.name, MISSING)
        try:
            return getattr(self.holder, self.name)
        except Exception:
            return MISSING

    def holds(self) -> bool:
        return fingerprint(self.read()) == self.fingerprint

    def holds_by_identity(self) -> bool:
        """Return whether the capture stays valid as long as it reads the same object as now."""
        value = self.read()
        if value is MISSING and type(self.holder) is not dict:
            return False
        steady = value is self.read() and not can_change(value)
        return steady and fingerprint(value) == self.fingerprint


class _Repeated:
    """The holder of a capture whose value is recomputed at each check, not stored anywhere."""

    def __init__(self, compute: Callable[[], Any], location: Location | None) -> None:
        self._compute, self.location = compute, location

    @property
    def result(self) -> Any:
        return self._compute()


def _has_fixed_attributes(holder: Any, name: str) -> bool:
    if isinstance(holder, types.ModuleType):
        return is_own_module(holder) or holder.__name__ == "math"
    if isinstance(holder, enum.Enum) and name in ("name", "value"):
        return not can_change(holder.value)
    return type(holder) is dict or (is_inert(holder) and not isinstance(holder, Inlined))


class Captures:
    """Everything that one compilation depends on, besides its arguments and its source."""

    def __init__(self) -> None:
        self.found: dict[Hashable, Capture] = {}
        self._seen: dict[Hashable, Any] = {}  # what the kernel itself read, raw and unwrapped
        self._unrepeatable: list[Location | None] = []  # operations that no capture can check

    def hold(self) -> bool:
        """Return whether everything is still as the compilation read it."""
        return all(capture.holds() for capture in self.found.values())

    def record(self, holder: Any, name: Any, value: Any) -> Any:
        """Record that the kernel read `value`, and return it as kernels see it.

        If an unrolled loop reads a long table in every iteration, only the first read fingerprints
        it.
        """
        key = id(holder), name
        if key not in self._seen or self._seen[key][0] is not value:
            capture = Capture(holder, name, fingerprint(value))
            if key in self._seen and capture.fingerprint != self.found[key].fingerprint:
                self.require_front_end()  # it has had two values in one compilation
            self.found[key], self._seen[key] = capture, (value, unwrap(value))
        return self._seen[key][1]

    def attribute(self, holder: Any, name: str, value: Any) -> Any:
        """Return an attribute's value as kernels see it, recording it if the user can change it."""
        if _has_fixed_attributes(holder, name):
            return unwrap(value)
        return self.record(holder, name, value)

    def variable(self, function: Callable[..., Any], name: str) -> Any:
        """Return a closure variable or global of `function`, or raise KeyError."""
        read = find_variable(function, name)
        if name in _OWN_NAMES and is_own_module(read.value):
            return read.value
        if (value := self.record(*read)) is MISSING:
            raise KeyError(name)
        return value

    def record_reads(self, operands: Iterable[Any], names: Iterable[str] = ()) -> bool:
        """Record all that an operation on `operands` can read. Return False if it is impure."""
        reads = reads_of(operands, names)
        for holder, name, value in reads or ():
            if (key := (id(holder), name)) not in self._seen:
                self.found[key] = Capture(holder, name, fingerprint(value))
        return reads is not None

    def record_repeated(self, operation: Hashable, compute: Callable[[], Any], result: Any) -> None:
        """Record that `compute` must keep returning `result`. Equal operations share a capture."""
        capture = Capture(
            _Repeated(compute, current_graph().location), "result", fingerprint(result)
        )
        self.found.setdefault((operation, capture.fingerprint), capture)

    def require_front_end(self) -> None:
        """Record that only running the front end again can tell whether the code is current."""
        self._unrepeatable.append(current_graph().location)

    def finalize(self, digest: Callable[[], str], rebuild_digest: Callable[[], str]) -> None:
        """End the compilation. If the captures cannot check it, launches rerun the front end."""
        self._seen.clear()
        failing = [capture for capture in self.found.values() if not capture.holds()]
        if not failing and not self._unrepeatable:
            return
        whole = Capture(_Repeated(rebuild_digest, None), "result", fingerprint(digest()))
        # Read twice more, since another thread may have changed a value just once.
        if not whole.holds() and whole.read() != whole.read():
            places = [x.holder.location for x in failing if isinstance(x.holder, _Repeated)]
            raise CompilationError(
                "the kernel reads a compile-time value that is different each time",
                "Each launch would compile anew. Pass the value as an argument.",
                next(iter(places + self._unrepeatable), None),
            )
        callees = {key: x for key, x in self.found.items() if isinstance(x.holder, Inlined)}
        self.found = {key: x for key, x in callees.items() if x.holds()} | {None: whole}

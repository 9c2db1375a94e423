"""The exceptions that users see, and the source locations that they quote."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple


class Location(NamedTuple):
    """A place in a kernel's source, and the call that led there.

    `start` and `end` are character columns of the expression in its first line; an empty span
    means the whole line.
    """

    file: str
    line: int
    start: int = 0
    end: int = 0
    caller: Location | None = None

    def __str__(self) -> str:
        ipython = sys.modules.get("IPython")  # IPython names a notebook's cells, as in "Cell In[3]"
        shell = ipython and ipython.get_ipython()
        cell = shell and shell.compile.format_code_name(self.file)
        return f"{' '.join(cell) if cell else os.path.basename(self.file)}:{self.line}"

    def quote(self) -> list[str]:
        """Return the source line, and a line of carets under the expression."""
        text = linecache.getline(self.file, self.line).rstrip()
        shown = text.lstrip()
        if not shown:
            return []
        lines = [f"    {shown}"]
        if self.end > self.start:
            indent = len(text) - len(shown)
            width = min(self.end, len(text)) - self.start
            lines.append(" " * (4 + self.start - indent) + "^" * width)
        return lines


def checked_name(name: str, what: str, known: Sequence[str]) -> str:
    """Return `name` if it is one of `known`, or else raise an error that suggests the nearest."""
    if name not in known:
        import difflib

        nearest = difflib.get_close_matches(str(name), known, n=1)
        guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"there is no {what} {name!r}.{guess} They are: {', '.join(known)}")
    return name


class KernelError(Exception):
    """A problem with a kernel: where it is, its cause, and what to do about it."""

    def __init__(self, cause: str, advice: str = "", location: Location | None = None) -> None:
        super().__init__(cause, advice, location)
        self.cause = cause
        self.advice = advice
        self.location = location

    def __str__(self) -> str:
        where = self.location
        lines = [self.cause] if where is None else [f"{where}: {self.cause}", *where.quote()]
        lines += [f"  {line}" for line in self.advice.splitlines()]
        while where is not None and (where := where.caller) is not None:
            lines += [f"called from {where}:", *where.quote()]
        return "\n".join(lines)


class CompilationError(KernelError):
    """The kernel was refused before it ran."""


class OutOfResources(CompilationError):
    """The kernel needs more of something (shared memory, threads) than the target has."""


class KernelFault(KernelError):
    """The kernel failed while it ran, as by an access out of bounds or a false assertion."""


class DeviceError(RuntimeError):
    """A driver, device or tool is missing, or refused a request."""


def valid_offsets(address: int, low: int, high: int, itemsize: int) -> range:
    """Return the element offsets from `address` that lie wholly in bytes `low` to `high`."""
    return range(-((address - low) // itemsize), (high - address) // itemsize)


def out_of_bounds(
    access: str,
    argument: str,
    offset: int,
    extent: range,
    program_id: tuple[int, int, int],
    location: Location | None,
) -> KernelFault:
    """Build the fault for a "load", "store" or "atomic" outside its argument, on any back end.

    `offset` and `extent` count elements from the argument's first element.
    """
    holds = f"offsets {extent.start} to {extent.stop - 1}" if extent else "no elements"
    return KernelFault(
        f"{access} out of bounds: offset {offset} of `{argument}`, in program {program_id}",
        f"The memory behind `{argument}` has size {len(extent)}: it holds {holds}. "
        "Check the offsets and the mask.",
        location,
    )


def failed_assertion(
    message: str, program_id: tuple[int, int, int], location: Location | None
) -> KernelFault:
    """Build the fault for a false `device_assert`, on any back end."""
    detail = f": {message}" if message else ""
    return KernelFault(f"assertion failed in program {program_id}{detail}", "", location)

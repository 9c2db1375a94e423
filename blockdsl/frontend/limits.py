"""Limits on the size of a kernel, so that a huge one is refused before memory runs out."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir.uop import UOp
from blockdsl.language.composite import members
from blockdsl.language.ranges import MAX_UNROLL

MAX_CALL_DEPTH = 32
MAX_NESTING = 128  # run-time loops and branches around a statement; back ends recurse on these
MAX_STEPS = 400_000  # statements, expressions and iterations, after unrolling and inlining
MAX_OPERATIONS = 250_000  # nodes requested, whether or not the graph has them already
MAX_INTEGER_BITS = 4096
MAX_MEMBERS = MAX_UNROLL  # in a tuple, nested ones included; a character counts as one

# The cost of other work in steps, so that the count of steps tracks compile time.
STEPS_PER_CALL = 10
STEPS_PER_REGION = 10  # a run-time loop's body, or one side of a run-time branch
MEMBERS_PER_STEP = 8  # tuple members that are made or passed


class BoundedNodes(dict[tuple[Any, ...], UOp]):
    """A graph's table of nodes, with a limit: one library call can make any number of them."""

    lookups = 0

    def get(self, key: tuple[Any, ...], default: Any = None) -> Any:
        self.lookups += 1
        if self.lookups > MAX_OPERATIONS:
            raise CompilationError(
                f"the kernel unrolls to over {MAX_OPERATIONS} operations",
                "Work on whole blocks, and loop with `range`, which runs at run time.",
            )
        return dict.get(self, key, default)


def _check_bits(bits: int) -> None:
    if bits > MAX_INTEGER_BITS:
        raise CompilationError(f"this compile-time integer has over {MAX_INTEGER_BITS} bits")


def _check_members(count: int) -> None:
    if count > MAX_MEMBERS:
        raise CompilationError(f"this compile-time value has over {MAX_MEMBERS} members")


def checked_size(value: Any) -> int:
    """Count the members of a compile-time value, within the limit. Shared ones count each time."""
    count, pending = 0, [value]
    while pending:
        value = pending.pop()
        if isinstance(value, int):
            _check_bits(value.bit_length())
        elif isinstance(value, str | bytes):
            count += len(value)
        else:
            parts = list(value.items()) if isinstance(value, dict) else members(value) or []
            count += len(parts)
            pending += parts
        _check_members(count)
    return count


def bounded_tuple(values: Iterable[Any]) -> tuple[Any, ...]:
    """Return the members of `values` as a tuple, unless there are too many."""
    found = tuple(itertools.islice(values, MAX_MEMBERS + 1))
    if len(found) > MAX_MEMBERS:
        raise CompilationError(f"this sequence unrolls to over {MAX_MEMBERS} values")
    return found


def checked_binary(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Apply a binary operator, first checking those that can make huge constants of small ones."""
    if function is operator.mul:
        sequence, times = (b, a) if isinstance(a, int) else (a, b)
        if isinstance(sequence, tuple | str | bytes) and isinstance(times, int):
            _check_members(checked_size(sequence) * times)
    elif isinstance(a, int) and isinstance(b, int) and a != 0:
        if function is operator.pow:
            _check_bits((a.bit_length() - 1) * b)
        elif function is operator.lshift:
            _check_bits(b)
    result = function(a, b)
    checked_size(result)
    return result

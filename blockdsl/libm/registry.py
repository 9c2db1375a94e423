"""The table from a function's name to the Python function that builds its ALU ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

from blockdsl.ir.dtypes import fp64
from blockdsl.ir.uop import UOp

Expansion = TypeVar("Expansion", bound=Callable[..., UOp])

EXPANSIONS: dict[str, Callable[..., UOp]] = {}


def expansion(function: Expansion) -> Expansion:
    """Register `function` for the MATH nodes of its name. It is called with their sources."""
    EXPANSIONS[function.__name__] = function
    return function


def in_fp64(function: Callable[[UOp], UOp]) -> Callable[[UOp], UOp]:
    """Make `function` compute in fp64, whatever the operand's type."""

    @functools.wraps(function)
    def widened(x: UOp) -> UOp:
        return function(x.cast(fp64)).cast(x.dtype)

    return widened

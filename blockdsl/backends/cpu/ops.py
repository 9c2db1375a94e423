"""The ops that the CPU's passes add to block UOps."""

from __future__ import annotations

from typing import Literal, NamedTuple

from blockdsl.errors import Location
from blockdsl.ir.ops import EFFECT, PURE, OpKind


class CpuOp(OpKind):
    # (int32 scalars: a lower and an upper limit for each axis). The bool block that is true where
    # lower <= index < upper on every axis.
    BOX = PURE
    # (origin, an int64 scalar stride for each axis). The pointers origin + Σ index · stride. The
    # origin is a scalar, or a block that is broadcast.
    STRIDED = PURE
    # (bool scalar, a STRIDED, any pointers). A WHERE whose condition is nearly always true.
    GUARDED = PURE
    EXTENT = PURE  # arg: Extent. A uint64 address.
    # (a, b, acc): a DOT of one dtype whose b has shape (..., panels, k, columns of a panel).
    MATMUL = PURE
    SCALE = PURE  # a * 2**b, of fp32, where b holds an integer.
    FAULT = EFFECT  # (bool block, uint64 block), arg: Site. Faults at the first true element.


class Extent(NamedTuple):
    """One end of the allocation behind a PARAM."""

    position: int
    end: Literal["low", "high"]


class Site(NamedTuple):
    """A check that can fail: an assertion, or an access through the PARAMs at `positions`."""

    kind: str  # "assert", "load", "store" or "atomic"
    location: Location | None
    positions: tuple[int, ...] = ()
    message: str = ""
    certain: bool = False  # only a program that is going to fault gets this far

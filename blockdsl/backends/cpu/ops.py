"""The ops that the CPU's passes add to block UOps."""

from __future__ import annotations

from typing import Literal, NamedTuple

from blockdsl.ir.ops import EFFECT, PURE, Combine, Op, OpKind
from blockdsl.ir.uop import VOID, Type, UOp, region, results_of
from blockdsl.libm.unlikely_branch import UNLIKELY

STRIDE_LIMIT = 1 << 36  # Up to it, no sum of bytes over a block's axes can overflow.


class CpuOp(OpKind):
    # (int32 scalars: a lower and an upper limit for each axis). The bool block that is true where
    # lower <= index < upper on every axis.
    BOX = PURE
    # (origin, an int64 scalar stride for each axis). The pointers origin + Σ index · stride. The
    # origin is a scalar, or a block that is broadcast.
    STRIDED = PURE
    # (guard, usual, general). A WHERE whose condition is broadcast, and is nearly always true.
    GUARDED = PURE
    EXTENT = PURE  # arg: Extent. A uint64 address.
    WORDS = PURE  # The bytes of a block of narrow elements, read as int32 along its last axis.
    # (a, b, acc): a DOT whose b has shape (..., panels, k, columns of a panel). With an arg, a
    # DotInstruction, b holds several values of k in each int32.
    MATMUL = PURE
    LDEXP = PURE  # a * 2**b, of fp32, where b holds an integer.
    PREFETCH = EFFECT  # (a STRIDED). Advice; its pointers need not be valid.
    FAULT = EFFECT  # (bool block, uint64 block), arg: Site. Faults at the first true element.


def reduce_with(op: Op, block: UOp, axis: int) -> UOp:
    """A REDUCE by one plain op."""
    left, right = UOp(Op.ARG, Type(block.dtype)), UOp(Op.ARG, Type(block.dtype))
    combiner = region([left, right], [], [left.alu(op, right)])
    return results_of(UOp(Op.REDUCE, VOID, (block, combiner), Combine(axis)))[0]


def unlikely_operand(node: UOp) -> int | None:
    """The position of the source, if any, that is computed only under a branch."""
    return 2 if node.op is CpuOp.GUARDED else 1 if node.arg is UNLIKELY else None


class Extent(NamedTuple):
    """One end of the allocation behind a PARAM."""

    position: int
    end: Literal["low", "high"]

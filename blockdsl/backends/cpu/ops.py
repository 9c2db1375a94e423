"""The ops that the CPU's passes add to block UOps."""

from __future__ import annotations

from typing import Literal, NamedTuple

from blockdsl.backends.cpu import type_rules as rules
from blockdsl.backends.cpu.runtime.abi import Site
from blockdsl.backends.cpu.target import DotInstruction
from blockdsl.ir.declaration import OpKind, effect, pure
from blockdsl.ir.dtypes import fp32
from blockdsl.ir.ops import Combine, Op
from blockdsl.ir.type_rules import arithmetic
from blockdsl.ir.uop import VOID, Type, UOp, region, results_of
from blockdsl.ir.verify import BLOCK
from blockdsl.libm.unlikely_branch import UNLIKELY

STRIDE_LIMIT = 1 << 36  # Up to it, no sum of bytes over a block's axes can overflow.


class Extent(NamedTuple):
    """One end of the allocation behind a PARAM."""

    position: int
    end: Literal["low", "high"]


class CpuOp(OpKind):
    # The bool block that is true where lower <= index < upper on every axis. The limits are int32
    # scalars: a lower and an upper one for each axis.
    BOX = pure("*limits", rules.box)
    # The pointers origin + Σ index · stride, with an int64 scalar stride for each axis. The origin
    # is a scalar, or a block that is broadcast.
    STRIDED = pure("origin *strides", rules.strided)
    # A WHERE whose condition is broadcast, and is nearly always true.
    GUARDED = pure("guard usual general", rules.guarded)
    EXTENT = pure("", rules.extent, Extent)  # A uint64 address.
    WORDS = pure("x", rules.words)  # Reads the bytes of narrow elements as int32, on the last axis.
    # A DOT whose b has the shape (..., panels, k, columns of a panel). With a DotInstruction, b
    # holds several values of k in each int32.
    MATMUL = pure("a b acc", rules.matmul, DotInstruction | None)
    LDEXP = pure("x exponent", arithmetic([fp32]))  # x * 2**exponent, for a whole exponent.
    PREFETCH = effect("pointer", rules.prefetch)  # Advice on a STRIDED, which need not be valid.
    FAULT = effect("condition address", rules.fault, Site)  # Faults at the first true element.


CPU = BLOCK.extended("CPU", CpuOp)


def reduce_with(op: Op, block: UOp, axis: int) -> UOp:
    """A REDUCE by one plain op."""
    left, right = UOp(Op.ARG, Type(block.dtype)), UOp(Op.ARG, Type(block.dtype))
    combiner = region([left, right], [], [left.alu(op, right)])
    return results_of(UOp(Op.REDUCE, VOID, (block, combiner), Combine(axis)))[0]


def unlikely_operand(node: UOp) -> int | None:
    """The position of the source, if any, that is computed only under a branch."""
    return 2 if node.op is CpuOp.GUARDED else 1 if node.arg is UNLIKELY else None

"""The ops that the CPU's passes add to block UOps, and the levels that the verifier checks."""

from __future__ import annotations

from typing import Literal, NamedTuple

from blockdsl.backends.cpu import type_rules as rules
from blockdsl.backends.cpu.runtime.abi import Site
from blockdsl.backends.cpu.target import DotInstruction
from blockdsl.ir.declaration import OpKind, effect, pure
from blockdsl.ir.dtypes import FP8S, bf16, fp16, fp32
from blockdsl.ir.ops import Combine, Group, Op
from blockdsl.ir.type_rules import arithmetic
from blockdsl.ir.uop import VOID, Type, UOp, region, results_of
from blockdsl.ir.verify import BLOCK
from blockdsl.libm.unlikely_branch import UNLIKELY

STRIDE_LIMIT = 1 << 36  # Up to this stride, no sum of bytes over a block's axes can overflow.
NARROW_FLOATS = (fp16, bf16, *FP8S)  # The CPU computes on these in fp32.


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
    # The next three describe runs along the last axis (passes/runs.py). Their blocks are *sampled*:
    # they are evaluated only at the element where a run starts, and `length` counts from there.
    # The pointers `general`, which within a run are an int64 scalar `stride` apart. If the scalar
    # `long` is false, the runs are too short to be worth following.
    RUNS = pure("general length stride long", rules.runs)
    # The mask `general`, which within a run is true from `lower` elements on, up to `upper`.
    SPAN = pure("general length lower upper", rules.span)
    # A scalar: whether `condition` holds at the start of any of the runs that tile the block.
    ANY_RUN = pure("length condition", rules.any_run)
    EXTENT = pure("", rules.extent, Extent)  # A uint64 address.
    WORDS = pure("x", rules.words)  # Reads the bytes of narrow elements as int32, on the last axis.
    # A DOT whose b has the shape (..., panels, k, columns of a panel). With a DotInstruction, b
    # holds several values of k in each int32.
    MATMUL = pure("a b acc", rules.matmul, DotInstruction | None)
    LDEXP = pure("x exponent", arithmetic([fp32]))  # x * 2**exponent, for a whole exponent.
    PREFETCH = effect("pointer", rules.prefetch)  # Advice on a STRIDED, which need not be valid.
    FAULT = effect("condition address", rules.fault, Site)  # Faults at the first true element.


SAMPLING = (CpuOp.RUNS, CpuOp.SPAN)  # the blocks whose operands are sampled


def is_legal(node: UOp) -> bool:
    """Return whether the code generator has this form of the node's op."""
    if node.op is Op.SCAN:
        return not node.arg.reverse
    if node.op is Op.MOD:
        return node.dtype.is_int()
    computes = node.op in Group.UNARY or node.op in Group.BINARY or node.op is Op.MULACC
    return not (computes and node.src[0].dtype in NARROW_FLOATS)


# After `lower_accesses`, which also turns each assertion into a FAULT.
CPU = BLOCK.extended("CPU", CpuOp, without=[Op.ASSERT, Op.ASSUME, Op.CUSTOM, Op.CUSTOM_EFFECT])
# After `legalize`: what the fusion plan and the code generator accept.
LEGAL_CPU = CPU.extended(
    "legal CPU", without=[*Group.DOT, Op.MATH, Op.HINT, Op.EXP2, Op.LOG2, Op.RSQRT], check=is_legal
)


def reduce_with(op: Op, block: UOp, axis: int) -> UOp:
    """Return the REDUCE of `block` along `axis`, with one plain op as the combiner."""
    left, right = UOp(Op.ARG, Type(block.dtype)), UOp(Op.ARG, Type(block.dtype))
    combiner = region([left, right], [], [left.alu(op, right)])
    return results_of(UOp(Op.REDUCE, VOID, (block, combiner), Combine(axis)))[0]


def origin_of(access: UOp) -> UOp:
    """Return the origin of an access whose pointer is a STRIDED."""
    return access.operand("pointer").operand("origin")


def has_contiguous_rows(pointer: UOp) -> bool:
    """Return whether `pointer` is a STRIDED whose last axis has the stride 1."""
    return pointer.op is CpuOp.STRIDED and pointer.operands("strides")[-1].is_const(1)


def has_scalar_origin(pointer: UOp) -> bool:
    """Return whether `pointer` is a STRIDED with one origin, and so is evenly spaced."""
    return pointer.op is CpuOp.STRIDED and not pointer.operand("origin").shape


def unlikely_operand(node: UOp) -> int | None:
    """Return the position of any operand that is computed only under an unlikely branch."""
    return 2 if node.op is CpuOp.GUARDED else 1 if node.arg is UNLIKELY else None

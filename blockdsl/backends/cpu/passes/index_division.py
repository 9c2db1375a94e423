"""Divides a flat index in fp32, where its quotient or remainder is needed in every lane.

However large the index is, its elements lie within a block's length of the first. So scalar code
divides the first, and what is left for the vectors is small enough to be exact in fp32:

    (first + lane) // n   =   first // n  +  (first % n + lane) // n

That takes 5 instructions for any width of integer, and 3 more for the remainder. A quotient is
again a scalar plus a small block, so it can be divided in the same way.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from blockdsl.analysis.splats import as_scalar
from blockdsl.backends.cpu.ops import SAMPLING, CpuOp
from blockdsl.ir.dtypes import fp32, i32, i64, u1
from blockdsl.ir.numerics import bits_of
from blockdsl.ir.ops import Op, Rounding
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Program, Type, UOp, const
from blockdsl.passes.arithmetic import log2_of
from blockdsl.passes.simplify import Simplifier

_LONGEST = 1 << 16  # Up to this length, rounding errors stay far below half a step.
_ROUNDER = 1.5 * 2**23  # Adding this leaves a small fp32's nearest integer in the low bits.


class _Nearby(NamedTuple):
    """If the scalar `guard` is true, a block is `first` plus int32 `offsets` from 0 to `size`."""

    first: UOp
    offsets: UOp
    size: int
    guard: UOp


def divide_flat_indices(program: Program, context: object = None) -> Program:
    wanted = {x for x in toposort([program.body], _usual_sources) if _is_costly_division(x)}
    known: dict[UOp, _Nearby] = {}
    simplify = Simplifier()

    def change(old: UOp, node: UOp) -> UOp | None:
        if not node.shape or node.dtype not in (i32, i64):
            return None
        if (found := _moved(node, known)) is not None:
            known[node] = found
        if node.op not in (Op.IDIV, Op.MOD) or (dividend := known.get(node.src[0])) is None:
            return None
        if (divisor := as_scalar(node.src[1])) is None:
            return None
        quotient = _quotient(dividend, divisor)
        if old in wanted:
            steps = quotient.offsets.cast(node.dtype)
            left = dividend.first % divisor + dividend.offsets.cast(node.dtype) - steps * divisor
            usual = simplify(quotient.first + steps if node.op is Op.IDIV else left)
            guard = simplify(quotient.guard)
            node = (
                usual
                if guard.is_const(True)
                else UOp(CpuOp.GUARDED, node.type, (guard, usual, node))
            )
        if old.op is Op.IDIV:
            known[node] = quotient
        return node

    return program.with_body(transform(program.body, change)) if wanted else program


def _usual_sources(node: UOp) -> Iterable[UOp]:
    """Return the sources that are computed as vectors when no edge or fault is near."""
    if node.op in (*SAMPLING, CpuOp.ANY_RUN):
        return ()
    if node.op is Op.IF and [x.op for x in node.regions[0].effects] == [CpuOp.FAULT]:
        return node.src[::2]
    return node.src[:2] if node.op is CpuOp.GUARDED else node.src


def _is_costly_division(node: UOp) -> bool:
    is_division = node.op in (Op.IDIV, Op.MOD) and node.dtype in (i32, i64)
    return is_division and node.numel > 1 and log2_of(node.src[1]) is None


def _moved(node: UOp, known: dict[UOp, _Nearby]) -> _Nearby | None:
    """Return the form of an IOTA, or of a view, a widening or a scalar sum of a known block."""
    if node.op is Op.IOTA and node.numel <= _LONGEST:
        return _Nearby(const(0, i32), node, node.numel, const(True, u1))
    if node.op is Op.ADD:
        for block, other in (node.src, node.src[::-1]):
            if block in known and (term := as_scalar(other)) is not None:
                return known[block]._replace(first=known[block].first + term)
    if node.op not in (Op.RESHAPE, Op.EXPAND, Op.HINT, Op.CAST) or node.src[0] not in known:
        return None
    found = known[node.src[0]]
    if node.op is Op.CAST:
        return found._replace(first=found.first.cast(node.dtype), guard=_without_wrapping(found))
    if node.op is Op.HINT:
        return found
    return found._replace(offsets=node.replace(type=Type(i32, node.shape), src=[found.offsets]))


def _without_wrapping(block: _Nearby) -> UOp:
    return block.guard & block.first.le(block.first.dtype.max - block.size + 1)


def _quotient(dividend: _Nearby, divisor: UOp) -> _Nearby:
    first, offsets, size, _ = dividend
    # Within the block, a longer row is no different from one of the block's length.
    period, room = (x.minimum(size).cast(i32) for x in (divisor, divisor - first % divisor))
    reciprocal = const(1.0, fp32).alu(Op.FDIV, period.cast(fp32), arg=Rounding.NEAREST)
    # Half a step up keeps a quotient between two integers, and half of 1 down makes it round down.
    scaled = (offsets + (period - room)).cast(fp32) * reciprocal + (reciprocal * 0.5 - 0.5)
    rounded = scaled.alu(Op.ADD, _ROUNDER, arg=Rounding.NEAREST)
    steps = rounded.bitcast(i32) - bits_of(_ROUNDER, fp32)
    guard = _without_wrapping(dividend) & first.ge(0) & divisor.gt(0)
    return _Nearby(first // divisor, steps, size, guard)

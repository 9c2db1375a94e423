"""Bessel functions of any integer order, computed by recurrences that loop over the order.

Both kinds obey f(k + 1) = 2k / x * f(k) - f(k - 1). The upward recurrence is stable for Y, and for
J while k <= x. Beyond that, J continues with the ratios J(k) / J(k - 1), which are stable
downwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import nan

from blockdsl.errors import CompilationError
from blockdsl.ir.dtypes import DType, fp32, fp64, i32
from blockdsl.ir.ops import Loop, Op
from blockdsl.ir.uop import VOID, Type, UOp, region, results_of
from blockdsl.language import reductions, semantic
from blockdsl.language.builder import emit
from blockdsl.language.tensors import Value, node, tensor


def _repeat(
    trip_count: UOp, step: Callable[..., Sequence[UOp]], initial: Sequence[UOp]
) -> tuple[UOp, ...]:
    """Apply `step(counter, *values)` to each element, as often as its `trip_count` says."""
    most = node(reductions.max(tensor(trip_count))) if trip_count.shape else trip_count
    counter, *values = (UOp(Op.ARG, type) for type in (Type(i32), *(x.type for x in initial)))
    stepped = step(counter.expand(trip_count.shape), *values)
    results = [counter.lt(trip_count).where(new, old) for new, old in zip(stepped, values)]
    body = region([counter, *values], [], results)
    return results_of(emit(UOp(Op.FOR, VOID, (most.maximum(0), *initial, body), Loop())))


def _upward(kind: str, order: UOp, x: UOp) -> UOp:
    def step(counter: UOp, current: UOp, following: UOp) -> tuple[UOp, UOp]:
        beyond = ((counter + 1).cast(fp64) * 2 / x).mulacc(following, -current)
        overflowed = abs(following).gt(fp64.format.largest)
        return following, overflowed.where(following, beyond)

    return _repeat(order, step, [x.alu(Op.MATH, arg=f"{kind}{first}") for first in (0, 1)])[0]


def _operands(name: str, order: Value, x: Value) -> tuple[UOp, UOp, DType]:
    n, point = semantic.broadcast(node(order), node(x))
    if n.dtype is not i32 or point.dtype not in (fp32, fp64):
        raise CompilationError(
            f"`{name}` takes (int32, fp32) or (int32, fp64), not ({n.dtype}, {point.dtype})",
            "Cast first, as in `x.to(bl.float32)`.",
        )
    return n, point.cast(fp64), point.dtype


def jn(arg0: Value, arg1: Value) -> tensor:
    """Return the Bessel function of the first kind, of int32 order `arg0`; NaN if `arg0 < 0`."""
    order, x, dtype = _operands("jn", arg0, arg1)
    turn = abs(x).cast(i32).minimum(order)
    margin = order // 8 + 32  # extra steps, so that the ratio's starting value no longer matters

    def step(counter: UOp, ratio: UOp, product: UOp) -> tuple[UOp, UOp]:
        k = (order - counter).cast(fp64) + margin.cast(fp64)
        ratio = x / (-x).mulacc(ratio, k * 2)
        return ratio, counter.lt(margin).where(product, product * ratio)

    trip_count = turn.lt(order).where(order - turn + margin, 0)
    value = _repeat(trip_count, step, [x.const_like(0), _upward("j", turn, x)])[1]
    return tensor(order.lt(0).where(nan, value).cast(dtype))


def yn(arg0: Value, arg1: Value) -> tensor:
    """Return the Bessel function of the second kind, of int32 order `arg0`; NaN if `arg0 < 0`."""
    order, x, dtype = _operands("yn", arg0, arg1)
    return tensor(order.lt(0).where(nan, _upward("y", order, x)).cast(dtype))

"""Tensor map inference: recovers the tensor that a tile is cut from, out of its pointers and mask.

TMA takes a tensor's sizes and strides from a tensor map, and a box's coordinates from the kernel.
It clips the box to the tensor, so the sizes must come from the mask. With `n = start + arange`,

    load(k + head * length * 64 + n[:, None] * 64 + arange(0, 64), mask=n[:, None] < length)

is the box at (0, start, head) of a tensor with the sizes (64, length, heads). An axis with no mask
is as long as the tile. The terms of the address that belong to neither axis become batch
dimensions, one for each distinct stride. The result is an ordinary map of the user's array. TMA
also reads near a map's base when it fills in zeros, so that base must be real memory.

TMA clips below 0 too. Unless the mask does the same, a coordinate must be one that only an overflow
or a negative divisor could make negative. The launch rules those out if it can. Otherwise the
kernel tests the sign, and fallback.py does the copy.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

from blockdsl.analysis.axis_info import hinted_divisor
from blockdsl.analysis.conjuncts import conjuncts
from blockdsl.analysis.masks import Limit
from blockdsl.analysis.ranges import range_of
from blockdsl.analysis.signs import is_nonnegative, params_proving_sign, sign_sources
from blockdsl.gpu.tma.polynomials import Polynomial, Term, expand_polynomial
from blockdsl.gpu.tma.tensor_map import LARGEST_SIZE
from blockdsl.ir.dtypes import i32, i64, u1, u32
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp, const


class Axis(NamedTuple):
    """One of the tile's two dimensions. The box is at `start`, which `coordinate` computes."""

    size: Polynomial
    start: Polynomial
    coordinate: UOp
    may_be_negative: bool = False  # whether the mask clips below 0, as TMA does


class Batch(NamedTuple):
    """A dimension beyond the tile's two. A box is one element long in it."""

    stride: Polynomial
    start: Polynomial


class Signs(NamedTuple):
    """No coordinate is negative if none of `at_launch` is, and the bool `in_kernel` is true."""

    at_launch: list[Polynomial]
    in_kernel: UOp


def clipped_axis(limits: Sequence[Limit], length: int) -> Axis | None:
    """Return the tensor's dimension for an axis of that length, from the mask's limits on it."""
    if not limits:
        return Axis(Polynomial.constant(length), Polynomial(), const(0, i32))
    *lowers, upper = sorted(limits, key=lambda limit: limit.upper)
    origin, bound = expand_polynomial(upper.origin), expand_polynomial(upper.bound)
    if not upper.upper or upper.step != 1 or origin is None or bound is None:
        return None
    if lowers:
        from_zero = upper._replace(bound=upper.bound.const_like(0), upper=False)
        if lowers != [from_zero] or not upper.strict or bound.varying.terms:
            return None
        return Axis(bound, origin, upper.origin, may_be_negative=True)
    # `start + i < K`, `i < K - start` and `start + i <= K - 1` all describe the same tensor.
    inclusive = int(not upper.strict)
    room = bound - origin + Polynomial.constant(inclusive)
    if not room.fixed.terms:
        return None
    coordinate = upper.origin
    if room.fixed != bound or inclusive:
        # A size minus an int32 fits in a uint32, in which a negative start is past the tensor.
        wide = u32 if upper.origin.is_const(0) and upper.bound.dtype is i32 else i64
        left = upper.bound.cast(wide) - upper.origin.cast(wide) + inclusive
        coordinate = room.fixed.node(wide) - left
    return Axis(room.fixed, -room.varying, coordinate)


def narrowed(axis: Axis, length: int, *, storing: bool) -> UOp | None:
    """Return the coordinate as an int32. A box wholly outside the tensor may be moved nearer."""
    coordinate = axis.coordinate
    if axis.may_be_negative and not storing:
        coordinate = coordinate.maximum(-length)
    elif axis.may_be_negative and range_of(coordinate).low < 0:  # a TMA store refuses that
        if range_of(coordinate).divisor % length:
            return None
        coordinate = coordinate.lt(0).where(LARGEST_SIZE, coordinate)
    return coordinate.minimum(LARGEST_SIZE).cast(i32)


def batches(offset: Polynomial) -> list[Batch]:
    """Return batch dimensions that add up to the varying terms of `offset`, one per stride."""
    groups: dict[tuple[UOp, ...], list[Term]] = {}
    for term in offset.varying.terms:
        groups.setdefault(term.arguments, []).append(term)
    found = []
    for arguments, terms in groups.items():
        step = math.gcd(*(term.factor for term in terms))
        start = Polynomial(tuple(Term(t.factor // step, (), t.variables) for t in terms))
        found.append(Batch(Term(step, arguments).coefficient, start))
    return found


def alignments(axis: Axis, unit: int) -> list[Polynomial] | None:
    """Return what the launch must check to be multiples of `unit`, for the box to start at one."""
    if hinted_divisor(axis.coordinate) % unit == 0:
        return []
    uncertain = [term for term in axis.start.terms if term.divisor % unit]
    return [term.coefficient for term in uncertain] if all(t.arguments for t in uncertain) else None


def signs(starts: Sequence[Polynomial], wanted: UOp, counters: Collection[UOp]) -> Signs | None:
    """Return the checks that no start is negative. They matter only if `wanted` is true."""
    terms = [term for start in starts for term in start.terms]
    if any(term.factor < 0 for term in terms):
        return None
    tests = conjuncts(wanted)

    def is_certain(node: UOp) -> bool:
        if not node.dtype.is_int():
            return False
        return node in counters or is_nonnegative(node) or node.ge(0) in tests

    variables = dict.fromkeys(variable for term in terms for variable in term.variables)
    uncertain = [variable for variable in variables if not is_certain(variable)]
    at_launch = [term.coefficient for term in terms if term.arguments]
    for node in sign_sources(uncertain):
        if is_certain(node):
            continue
        if node.op is not Op.PARAM or not node.dtype.is_int():
            return None
        at_launch.append(Term(1, (node,)).coefficient)
    unproved = []
    for variable in uncertain:
        if (arguments := params_proving_sign(variable, LARGEST_SIZE)) is None:
            unproved.append(variable)
        for argument in arguments or ():
            value = Term(1, (argument,)).coefficient
            at_launch += [value, Polynomial.constant(LARGEST_SIZE) - value]
    holds = functools.reduce(operator.and_, (x.ge(0) for x in unproved), const(True, u1))
    return Signs(list(dict.fromkeys(at_launch)), holds | ~wanted)

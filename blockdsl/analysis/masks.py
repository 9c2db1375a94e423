"""A mask as a box: for each axis, the range of indices that its comparisons allow.

`first + arange(0, 128) < n` holds for indices below `n - first`, provided that the sum does not
wrap. Mostly that is known (`first` is a multiple of 128); where it is not, it is the guard.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.analysis.affine.forms import without_wrapping
from blockdsl.analysis.affine.inference import Linearity, Question, every_bit
from blockdsl.analysis.conjuncts import conjuncts
from blockdsl.analysis.ranges import range_of
from blockdsl.ir.dtypes import INTS, SIGNED, i32, integer, u1
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import axis_bits
from blockdsl.ir.uop import UOp, const


class Bounds(NamedTuple):
    """`mask[i, j] == (lower[0] <= i < upper[0]) & (lower[1] <= j < upper[1]) & rest[i, j]`.

    The limits are int32 scalars from 0 to the axis' size; a lower one may exceed its upper one.
    """

    lower: tuple[UOp, ...]
    upper: tuple[UOp, ...]
    rest: UOp


class Limit(NamedTuple):
    """`origin + index * step` is below `bound`, or no more than it if not `strict`.

    With `upper` false, it is the opposite. The index is that of `axis`, and `step` is positive.
    """

    axis: int
    origin: UOp
    step: int
    bound: UOp
    strict: bool
    upper: bool

    def cut(self, size: int) -> UOp:
        """How many of the first `size` indices come before the bound."""
        dtype = self.origin.dtype
        unsigned = integer(dtype.bits, signed=False)
        gap = (self.bound.maximum(self.origin) - self.origin).cast(unsigned)
        if self.strict and self.step == 1:
            return gap.minimum(min(size, unsigned.max)).cast(i32)
        last = ((gap - int(self.strict)) // self.step).minimum(min(size - 1, unsigned.max))
        some = self.origin.lt(self.bound) if self.strict else self.origin.le(self.bound)
        return some.where(last.cast(i32) + 1, 0)


class Limits(NamedTuple):
    """Where `guard` is true, a mask is the AND of `limits`, the scalar `uniform`, and `rest`."""

    limits: tuple[Limit, ...]
    uniform: UOp
    rest: UOp
    guard: UOp


def find_limits(mask: UOp, linearity: Linearity) -> Limits:
    limits: list[Limit] = []
    uniform = guard = const(True, u1)
    rest, parts = mask.const_like(True), conjuncts(mask)
    fenced = _fenced(parts, linearity)
    for part in parts:
        flat = linearity[Question(part, every_bit(mask))]
        if mask.shape and flat is not None and flat.is_flat and flat.guard.is_const(True):
            uniform &= flat.origin
        elif (found := _compare(part, linearity, part in fenced)) is not None:
            limits += found[0]
            guard &= found[1]
        else:
            rest &= part
    if not limits and uniform.is_const(True):
        rest = mask
    return Limits(tuple(limits), *map(linearity.simplify, (uniform, rest, guard)))


def _fenced(parts: list[UOp], linearity: Linearity) -> set[UOp]:
    """Pairs of tests `0 <= x` and `x < n`, which need no guard if the signed `x` goes upwards.

    An element that has wrapped fails the first, and would fail the second if it had not wrapped.
    """

    def is_flat(x: UOp) -> bool:
        form = linearity[Question(x, every_bit(x))]
        return form is not None and form.is_flat

    tests = [t for t in parts if t.op in (Op.CMPLT, Op.CMPLE) and t.src[0].dtype in SIGNED]
    floors = {t.src[1]: t for t in tests if range_of(t.src[0]).low >= 0 and is_flat(t.src[0])}
    ceilings = [t for t in tests if t.src[0] in floors and is_flat(t.src[1])]
    return {*ceilings, *(floors[ceiling.src[0]] for ceiling in ceilings)}


def _compare(test: UOp, linearity: Linearity, fenced: bool) -> tuple[list[Limit], UOp] | None:
    """The limits that a comparison sets on one axis, and their guard."""
    if test.op not in (Op.CMPLT, Op.CMPLE, Op.CMPEQ) or test.src[0].dtype not in INTS:
        return None
    forms = [linearity[Question(side, every_bit(test))] for side in test.src]
    a, b = (form and without_wrapping(form) for form in forms)
    if a is None or b is None or a.is_flat == b.is_flat:
        return None
    varying = b if a.is_flat else a
    strides = [varying.stride(axis_bits(test.shape, axis)) for axis in range(len(test.shape))]
    axes = [axis for axis, stride in enumerate(strides) if stride is None or stride.factor]
    stride = strides[axes[0]]
    if len(axes) > 1 or stride is None or stride.unit is not None:
        return None
    if abs(stride.factor) * test.shape[axes[0]] > varying.origin.dtype.max:
        return None
    # a + i * step < b, or else a < b + i * step, which is the opposite of b + i * step <= a.
    upper = (stride.factor > 0) == (varying is a)
    origin, bound = (a.origin, b.origin) if upper else (b.origin, a.origin)
    limit = Limit(axes[0], origin, abs(stride.factor), bound, (test.op is Op.CMPLT) == upper, upper)
    sure = [form for form in forms if form] if fenced and stride.factor > 0 else [a, b]
    guard = sure[0].guard & sure[1].guard
    if test.op is Op.CMPEQ:
        return [limit._replace(strict=not side, upper=side) for side in (False, True)], guard
    return [limit], guard


def box(limits: Limits, linearity: Linearity) -> Bounds:
    shape = limits.rest.shape
    lower, upper = [const(0, i32)] * len(shape), [const(size, i32) for size in shape]
    for limit in limits.limits:
        count = limit.cut(shape[limit.axis])
        if limit.upper:
            upper[limit.axis] = upper[limit.axis].minimum(count)
        else:
            lower[limit.axis] = lower[limit.axis].maximum(count)
    if shape:
        upper[0] = limits.uniform.where(upper[0], 0)
    lower, upper = ([linearity.simplify(x) for x in side] for side in (lower, upper))
    return Bounds(tuple(lower), tuple(upper), limits.rest)

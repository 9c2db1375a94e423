"""Turns a mask into bounds: for each axis, the range of indices that its comparisons allow.

`first + arange(0, 128) < n` holds for indices below `n - first`, provided that the sum does not
wrap. Usually that is known, since `first` is a multiple of 128. Where it is not, the result has a
guard that tests it at run time.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.analysis.affine.forms import without_wrapping
from blockdsl.analysis.affine.inference import AffineInference, AffineQuery, every_bit
from blockdsl.analysis.conjuncts import conjuncts
from blockdsl.analysis.ranges import range_of
from blockdsl.ir.dtypes import INTS, SIGNED, i32, integer, u1
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import axis_bits
from blockdsl.ir.uop import UOp, const


class Bounds(NamedTuple):
    """A mask as a box of indices, and the rest of it:

        mask[i, j] == (lower[0] <= i < upper[0]) & (lower[1] <= j < upper[1]) & rest[i, j]

    The limits are int32 scalars from 0 to the axis' size; a lower one may exceed its upper one.
    """

    lower: tuple[UOp, ...]
    upper: tuple[UOp, ...]
    rest: UOp


class Limit(NamedTuple):
    """A bound on one axis: `origin + index * step < bound`, or `<=` if it is not `strict`.

    If `upper` is false, the limit is the negation of that test. `index` counts along `axis`, and
    `step` is positive.
    """

    axis: int
    origin: UOp
    step: int
    bound: UOp
    strict: bool
    upper: bool

    def count_before(self, size: int) -> UOp:
        """Return how many of the first `size` indices come before the bound."""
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


def find_limits(mask: UOp, inference: AffineInference) -> Limits:
    """Split a mask into limits on single axes, a uniform part, and the rest."""
    limits: list[Limit] = []
    uniform = guard = const(True, u1)
    rest, parts = mask.const_like(True), conjuncts(mask)
    two_sided = _two_sided(parts, inference)
    for part in parts:
        form = inference[AffineQuery(part, every_bit(mask))]
        if mask.shape and form is not None and form.is_uniform and form.guard.is_const(True):
            uniform &= form.origin
        elif (found := _compare(part, inference, part in two_sided)) is not None:
            limits += found[0]
            guard &= found[1]
        else:
            rest &= part
    if not limits and uniform.is_const(True):
        rest = mask
    return Limits(tuple(limits), *map(inference.simplify, (uniform, rest, guard)))


def _two_sided(parts: list[UOp], inference: AffineInference) -> set[UOp]:
    """Return the pairs of tests `0 <= x` and `x < n`. They need no guard if `x` increases.

    `x` is signed. An element that has wrapped fails the first test, and would have failed the
    second if it had not wrapped.
    """

    def is_uniform(x: UOp) -> bool:
        form = inference[AffineQuery(x, every_bit(x))]
        return form is not None and form.is_uniform

    tests = [t for t in parts if t.op in (Op.CMPLT, Op.CMPLE) and t.src[0].dtype in SIGNED]
    lower = {t.src[1]: t for t in tests if range_of(t.src[0]).low >= 0 and is_uniform(t.src[0])}
    upper = [t for t in tests if t.src[0] in lower and is_uniform(t.src[1])]
    return {*upper, *(lower[test.src[0]] for test in upper)}


def _compare(
    test: UOp, inference: AffineInference, two_sided: bool
) -> tuple[list[Limit], UOp] | None:
    """Return the limits that a comparison sets on one axis, and their guard."""
    if test.op not in (Op.CMPLT, Op.CMPLE, Op.CMPEQ) or test.src[0].dtype not in INTS:
        return None
    forms = [inference[AffineQuery(side, every_bit(test))] for side in test.src]
    a, b = (form and without_wrapping(form) for form in forms)
    if a is None or b is None or a.is_uniform == b.is_uniform:
        return None
    varying = b if a.is_uniform else a
    strides = [varying.axis_stride(axis_bits(test.shape, axis)) for axis in range(len(test.shape))]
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
    guarded = [form for form in forms if form] if two_sided and stride.factor > 0 else [a, b]
    guard = guarded[0].guard & guarded[1].guard
    if test.op is Op.CMPEQ:
        return [limit._replace(strict=not side, upper=side) for side in (False, True)], guard
    return [limit], guard


def box(limits: Limits, inference: AffineInference) -> Bounds:
    """Return the `Bounds` that `limits` give wherever their guard is true."""
    shape = limits.rest.shape
    lower, upper = [const(0, i32)] * len(shape), [const(size, i32) for size in shape]
    for limit in limits.limits:
        count = limit.count_before(shape[limit.axis])
        if limit.upper:
            upper[limit.axis] = upper[limit.axis].minimum(count)
        else:
            lower[limit.axis] = lower[limit.axis].maximum(count)
    if shape:
        upper[0] = limits.uniform.where(upper[0], 0)
    lower, upper = ([inference.simplify(x) for x in side] for side in (lower, upper))
    return Bounds(tuple(lower), tuple(upper), limits.rest)

"""The linear form of a block: an origin, and a step for each bit of its index (see linear.py)."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from blockdsl.ir.dtypes import DType, i64, integer
from blockdsl.ir.numerics import fit
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp, const

# A factor below this, times an int32 and summed over a block's bits, fits in an int64.
_LARGEST_FACTOR = 1 << 24


class Affine(NamedTuple):
    """`x[i, j] == origin + i * strides[0] + j * strides[1]`, wherever `guard` is true.

    Strides are scalars. For an integer they have its dtype, and the sum wraps as it does; for a
    pointer they count elements, in int64. An axis of size 1 has stride 0.
    """

    origin: UOp
    strides: tuple[UOp, ...]
    guard: UOp


class Step(NamedTuple):
    """`factor` times an int64 scalar, or times 1. Keeping them apart shows when a step doubles."""

    factor: int
    unit: UOp | None = None

    def times(self, scale: int) -> Step:
        count = int(fit(self.factor * scale, i64))
        return Step(count, self.unit if count else None)

    def scaled(self, scale: UOp) -> Step:
        if scale.op is Op.CONST or not self.factor:
            return self.times(scale.arg if self.factor else 0)
        scale = scale.cast(i64)
        return Step(self.factor, scale if self.unit is None else self.unit * scale)

    def plus(self, other: Step) -> Step:
        if not self.factor or not other.factor:
            return self if self.factor else other
        if self.unit is other.unit:
            return Step(self.factor + other.factor, self.unit).times(1)
        common = math.gcd(self.factor, other.factor)
        a, b = (Step(step.factor // common, step.unit).node(i64) for step in (self, other))
        return Step(common, a + b)

    def node(self, dtype: DType) -> UOp:
        count = const(self.factor, dtype)
        return count if self.unit is None else self.unit.cast(dtype) * count


class Linear(NamedTuple):
    origin: UOp  # a scalar if all its elements are one
    steps: dict[int, Step]
    guard: UOp
    whole: bool = False  # the sum is right in whole numbers too: it does not wrap

    @property
    def is_flat(self) -> bool:
        return not any(step.factor for step in self.steps.values())

    def reach(self) -> tuple[int, int] | None:
        """How far below and above the origin the block goes, if every step is a constant."""
        if any(step.unit is not None for step in self.steps.values()):
            return None
        counts = [step.factor for step in self.steps.values()]
        return sum(min(count, 0) for count in counts), sum(max(count, 0) for count in counts)

    def stride(self, bits: Iterable[int]) -> Step | None:
        """The step of the lowest of `bits`, if each of the others doubles it."""
        steps = [self.steps[bit] for bit in bits] or [Step(0)]
        doubles = all(step == steps[0].times(1 << place) for place, step in enumerate(steps))
        return steps[0] if doubles else None


def without_wrapping(form: Linear) -> Linear | None:
    """The same block, with a guard that keeps its sum inside its dtype."""
    if form.whole or form.is_flat:
        return form
    origin, dtype = form.origin, form.origin.dtype
    signed = integer(dtype.bits, signed=True)
    steps = {
        bit: Step(int(fit(count, signed)), unit and unit.cast(signed).cast(i64)).times(1)
        for bit, (count, unit) in form.steps.items()
    }
    form = Linear(origin, steps, form.guard, whole=True)
    if (reach := form.reach()) is not None:
        down, up = reach
        if up - down > dtype.max - dtype.min:
            return None
        return form._replace(
            guard=form.guard & origin.ge(dtype.min - down) & origin.le(dtype.max - up)
        )
    if dtype.bits == 64 or any(abs(step.factor) >= _LARGEST_FACTOR for step in steps.values()):
        return None  # the guard itself could overflow
    low = high = origin.cast(i64)
    for unit in dict.fromkeys(step.unit for step in steps.values()):
        counts = [step.factor for step in steps.values() if step.unit is unit]
        a, b = (
            Step(sum(pick(count, 0) for count in counts), unit).node(i64) for pick in (min, max)
        )
        low, high = low + a.minimum(b), high + a.maximum(b)
    return form._replace(guard=form.guard & low.ge(dtype.min) & high.le(dtype.max))

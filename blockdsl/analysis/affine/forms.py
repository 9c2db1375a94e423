"""Affine forms: a block as an origin and strides. inference.py finds them.

`AffineForm` has a stride for each bit of the index, and is what the analysis computes with.
`Affine` has one for each axis, and is what a back end gets.
"""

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
    """A block as an origin and a scalar stride for each axis. Wherever `guard` is true,

        x[i, j] == origin + i * strides[0] + j * strides[1]

    An integer's strides have its dtype, and the sum wraps as it does. A pointer's count elements,
    in int64. An axis of size 1 has stride 0.
    """

    origin: UOp
    strides: tuple[UOp, ...]
    guard: UOp


class Stride(NamedTuple):
    """The product of the constant `factor` and an int64 scalar `unit`, which is 1 if None.

    Keeping the two apart shows when one stride is twice another.
    """

    factor: int
    unit: UOp | None = None

    def times(self, scale: int) -> Stride:
        count = int(fit(self.factor * scale, i64))
        return Stride(count, self.unit if count else None)

    def scaled(self, scale: UOp) -> Stride:
        if scale.op is Op.CONST or not self.factor:
            return self.times(scale.arg if self.factor else 0)
        scale = scale.cast(i64)
        return Stride(self.factor, scale if self.unit is None else self.unit * scale)

    def plus(self, other: Stride) -> Stride:
        if not self.factor or not other.factor:
            return self if self.factor else other
        if self.unit is other.unit:
            return Stride(self.factor + other.factor, self.unit).times(1)
        common = math.gcd(self.factor, other.factor)
        a, b = (Stride(stride.factor // common, stride.unit).node(i64) for stride in (self, other))
        return Stride(common, a + b)

    def node(self, dtype: DType) -> UOp:
        """Return the stride as a scalar of `dtype`."""
        count = const(self.factor, dtype)
        return count if self.unit is None else self.unit.cast(dtype) * count


class AffineForm(NamedTuple):
    """Where `guard` is true, an element is `origin` plus the strides of its index's 1 bits."""

    origin: UOp  # a scalar if all its elements are equal
    strides: dict[int, Stride]
    guard: UOp
    exact: bool = False  # The sum does not wrap, so it holds in unbounded integers too.

    @property
    def is_uniform(self) -> bool:
        """Whether the block is the same along all the bits of `strides`."""
        return not any(stride.factor for stride in self.strides.values())

    def reach(self) -> tuple[int, int] | None:
        """Return how far below and above its origin the block goes, if the strides are constant."""
        if any(stride.unit is not None for stride in self.strides.values()):
            return None
        counts = [stride.factor for stride in self.strides.values()]
        return sum(min(count, 0) for count in counts), sum(max(count, 0) for count in counts)

    def axis_stride(self, bits: Iterable[int]) -> Stride | None:
        """Return the stride of the lowest of `bits`, if each further bit doubles it."""
        strides = [self.strides[bit] for bit in bits] or [Stride(0)]
        doubles = all(
            stride == strides[0].times(1 << place) for place, stride in enumerate(strides)
        )
        return strides[0] if doubles else None


def without_wrapping(form: AffineForm) -> AffineForm | None:
    """Return the same form, with a guard that keeps its sum inside its dtype."""
    if form.exact or form.is_uniform:
        return form
    origin, dtype = form.origin, form.origin.dtype
    signed = integer(dtype.bits, signed=True)
    strides = {
        bit: Stride(int(fit(count, signed)), unit and unit.cast(signed).cast(i64)).times(1)
        for bit, (count, unit) in form.strides.items()
    }
    form = AffineForm(origin, strides, form.guard, exact=True)
    if (reach := form.reach()) is not None:
        down, up = reach
        if up - down > dtype.max - dtype.min:
            return None
        return form._replace(
            guard=form.guard & origin.ge(dtype.min - down) & origin.le(dtype.max - up)
        )
    if dtype.bits == 64 or any(
        abs(stride.factor) >= _LARGEST_FACTOR for stride in strides.values()
    ):
        return None  # the guard itself could overflow
    low = high = origin.cast(i64)
    for unit in dict.fromkeys(stride.unit for stride in strides.values()):
        counts = [stride.factor for stride in strides.values() if stride.unit is unit]
        a, b = (
            Stride(sum(pick(count, 0) for count in counts), unit).node(i64) for pick in (min, max)
        )
        low, high = low + a.minimum(b), high + a.maximum(b)
    return form._replace(guard=form.guard & low.ge(dtype.min) & high.le(dtype.max))

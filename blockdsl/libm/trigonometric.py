"""Sine, cosine, tangent and their inverses.

    sin(10) = -sin(0.575)       10 = 6 quarter turns + 0.575, and 6 % 4 picks -sin

An everyday argument is reduced with pi / 2 in three parts. A huge one is multiplied, as an integer,
by just those bits of 2 / pi that can reach the last two bits of the count (Payne and Hanek).
"""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from math import inf, nan
from typing import NamedTuple

from blockdsl.ir.dtypes import fp32, fp64
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp
from blockdsl.libm.coefficients import PI, TWO_OVER_PI
from blockdsl.libm.double_word import Pair
from blockdsl.libm.floats import (
    add,
    bits,
    divide,
    flip_sign,
    is_negative,
    isnan,
    odd_series,
    parts,
    polynomial,
    reciprocal,
    rounder,
    square_root,
    subtract,
    times,
    unsigned_bits,
)
from blockdsl.libm.registry import expansion
from blockdsl.libm.unlikely_branch import where_unlikely

# From 2 to this power up, three parts of pi / 2 are too few.
_HUGE = {fp32: 16, fp64: 30}


class Angle(NamedTuple):
    """quarters * pi / 2 + rest, with |rest| <= pi / 4. Only the low two bits of quarters count."""

    quarters: UOp
    rest: UOp

    def sin(self) -> UOp:
        value = (self.quarters & 1).eq(0).where(*self._near_zero())
        return flip_sign(value, self.quarters << (value.dtype.bits - 2))

    def cos(self) -> UOp:
        return Angle(self.quarters + 1, self.rest).sin()

    def tan(self) -> UOp:
        even = (self.quarters & 1).eq(0)
        sine, cosine = self._near_zero()
        return divide(even.where(sine, -cosine), even.where(cosine, sine))

    def _near_zero(self) -> tuple[UOp, UOp]:
        """The sine and cosine of `rest`."""
        square = self.rest * self.rest
        return odd_series("sin", self.rest), polynomial("cos", square).mulacc(square, 1)


def _reduce(size: UOp) -> Angle:
    """For an angle that is not huge."""
    biased = size.mulacc(float(TWO_OVER_PI), rounder(size.dtype))
    quarters = subtract(biased, rounder(size.dtype))
    for part in parts(PI / 2, size.dtype, 3):
        size = quarters.mulacc(-part, size)
    return Angle(unsigned_bits(biased), size)


def _window(size: UOp) -> list[UOp]:
    """Three words of 2 / pi, from the bit that counts 2 when multiplied by the last of `size`."""
    form, width, lowest = size.dtype.format, size.dtype.bits, _HUGE[size.dtype]
    start = (unsigned_bits(size) >> form.mantissa) - (form.bias + lowest)
    step = (form.bias + 1) // width
    first = lowest - form.mantissa - 2
    words = [
        start.const_like(int(TWO_OVER_PI * Fraction(2) ** (first + width * (position + 1))))
        for position in range(step + 3)
    ]
    while step := step // 2:  # a barrel shifter, by whole words
        skip = (start & step * width).ne(0)
        words = [skip.where(far, near) for near, far in zip(words, words[step:])]
    shift = start & width - 1
    return [high << shift | low >> 1 >> (shift ^ width - 1) for high, low in zip(words, words[1:])]


def _reduce_huge(size: UOp) -> Angle:
    dtype, width = size.dtype, size.dtype.bits
    one = 1 << dtype.format.mantissa
    mantissa = unsigned_bits(size) & one - 1 | one
    first, second, third = _window(size)
    low = mantissa * second + mantissa.alu(Op.MULHI, third)
    carry = low.lt(mantissa * second).cast(low.dtype)
    high = mantissa * first + mantissa.alu(Op.MULHI, second) + carry
    # high:low counts quarter turns, with two bits before the point. Take the nearest whole count.
    quarters = (high + (1 << width - 3)) >> (width - 2)
    fraction = bits(high - (quarters << (width - 2)))
    sign = fraction >> (width - 1)
    whole, low = fraction ^ sign, low ^ unsigned_bits(sign)
    head = whole.cast(dtype)
    tail = low.cast(dtype).mulacc(2.0**-width, (whole - head.cast(whole.dtype)).cast(dtype))
    rest = (Pair(head, tail) * Pair.constant(PI / 2 ** (width - 1), size)).rounded()
    return Angle(quarters, size.lt(inf).where(flip_sign(rest, sign), nan))


def of_angle(size: UOp, function: Callable[[Angle], UOp]) -> UOp:
    """`function` of an angle in radians that is not negative."""
    huge = size.ge(2.0 ** _HUGE[size.dtype])
    return where_unlikely(huge, function(_reduce_huge(size)), function(_reduce(size)))


@expansion
def sin(x: UOp) -> UOp:
    return flip_sign(of_angle(abs(x), Angle.sin), x)


@expansion
def cos(x: UOp) -> UOp:
    return of_angle(abs(x), Angle.cos)


@expansion
def tan(x: UOp) -> UOp:
    return flip_sign(of_angle(abs(x), Angle.tan), x)


def _half_turns(size: UOp) -> Angle:
    """The angle size * pi. Whole turns and then quarters come off exactly."""
    size = (size * 0.5).alu(Op.RINT).mulacc(-2, size)
    biased = size.mulacc(2, rounder(size.dtype))
    rest = subtract(biased, rounder(size.dtype)).mulacc(-0.5, size)
    return Angle(unsigned_bits(biased), times(rest, PI))


@expansion
def sinpi(x: UOp) -> UOp:
    return flip_sign(add(_half_turns(abs(x)).sin(), 0.0), x)  # the sum turns -0.0 into 0.0


@expansion
def cospi(x: UOp) -> UOp:
    return add(_half_turns(abs(x)).cos(), 0.0)


def _less(constant: Fraction, x: UOp) -> UOp:
    """constant - x."""
    high, low = parts(constant, x.dtype)
    return (low - x) + high


def _arcsine(size: UOp) -> tuple[UOp, UOp]:
    """Whether size <= 1/2; and asin(size) if so, else acos(size), which is 2 * asin(sqrt(...))."""
    near = size.le(0.5)
    square = near.where(size * size, size.mulacc(-0.5, 0.5))
    root = near.where(size, square_root(square) * 2)
    return near, (square * polynomial("asin", square)).mulacc(root, root)


@expansion
def asin(x: UOp) -> UOp:
    near, angle = _arcsine(abs(x))
    return flip_sign(near.where(angle, _less(PI / 2, angle)), x)


def _from_x_axis(angle: UOp, x: UOp, steep: UOp) -> UOp:
    """The direction of (x, y >= 0), from its angle to the y axis if `steep`, else to the x axis."""
    flat = is_negative(x).where(_less(PI, angle), angle)
    return steep.where(_less(PI / 2, flip_sign(angle, x)), flat)


@expansion
def acos(x: UOp) -> UOp:
    near, angle = _arcsine(abs(x))
    return _from_x_axis(angle, x, near)


@expansion
def atan(x: UOp) -> UOp:
    size = abs(x)
    steep = size.gt(1)
    angle = odd_series("atan", steep.where(reciprocal(size), size))
    return flip_sign(steep.where(_less(PI / 2, angle), angle), x)


@expansion
def atan2(y: UOp, x: UOp) -> UOp:
    rise, run = abs(y), abs(x)
    ratio = divide(rise.minimum(run), rise.maximum(run))
    ratio = rise.eq(run).where(rise.gt(0).cast(x.dtype), ratio)  # 0 / 0 and inf / inf
    angle = _from_x_axis(odd_series("atan", ratio), x, rise.gt(run))
    return (isnan(x) | isnan(y)).where(nan, flip_sign(angle, y))

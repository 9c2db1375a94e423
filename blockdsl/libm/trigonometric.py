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
from blockdsl.libm.double_word import DoubleWord
from blockdsl.libm.floats import (
    add,
    bits,
    divide,
    flip_sign,
    is_negative,
    isnan,
    odd_series,
    polynomial,
    reciprocal,
    rounding_constant,
    split_constant,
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
    """The angle quarters * pi / 2 + rest, with |rest| <= pi / 4.

    Only the low two bits of `quarters` count.
    """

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
        """Return the sine and cosine of `rest`."""
        square = self.rest * self.rest
        return odd_series("sin", self.rest), polynomial("cos", square).mulacc(square, 1)


def _reduce(magnitude: UOp) -> Angle:
    """Reduce an angle that is not huge, with pi / 2 in three parts."""
    biased = magnitude.mulacc(float(TWO_OVER_PI), rounding_constant(magnitude.dtype))
    quarters = subtract(biased, rounding_constant(magnitude.dtype))
    for part in split_constant(PI / 2, magnitude.dtype, 3):
        magnitude = quarters.mulacc(-part, magnitude)
    return Angle(unsigned_bits(biased), magnitude)


def _window(magnitude: UOp) -> list[UOp]:
    """Return three words of 2 / pi.

    They start at the bit whose product with the last bit of `magnitude` is 2.
    """
    form, width, lowest = magnitude.dtype.format, magnitude.dtype.bits, _HUGE[magnitude.dtype]
    start = (unsigned_bits(magnitude) >> form.mantissa) - (form.bias + lowest)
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


def _reduce_huge(magnitude: UOp) -> Angle:
    """Reduce an angle of any size, by Payne and Hanek's method."""
    dtype, width = magnitude.dtype, magnitude.dtype.bits
    one = 1 << dtype.format.mantissa
    mantissa = unsigned_bits(magnitude) & one - 1 | one
    first, second, third = _window(magnitude)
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
    rest = (
        DoubleWord(head, tail) * DoubleWord.constant(PI / 2 ** (width - 1), magnitude)
    ).rounded()
    return Angle(quarters, magnitude.lt(inf).where(flip_sign(rest, sign), nan))


def of_angle(magnitude: UOp, function: Callable[[Angle], UOp]) -> UOp:
    """Return `function` of an angle in radians that is not negative."""
    huge = magnitude.ge(2.0 ** _HUGE[magnitude.dtype])
    return where_unlikely(huge, function(_reduce_huge(magnitude)), function(_reduce(magnitude)))


@expansion
def sin(x: UOp) -> UOp:
    return flip_sign(of_angle(abs(x), Angle.sin), x)


@expansion
def cos(x: UOp) -> UOp:
    return of_angle(abs(x), Angle.cos)


@expansion
def tan(x: UOp) -> UOp:
    return flip_sign(of_angle(abs(x), Angle.tan), x)


def _half_turns(magnitude: UOp) -> Angle:
    """Return the angle magnitude * pi. Whole turns and then quarters are subtracted exactly."""
    magnitude = (magnitude * 0.5).alu(Op.RINT).mulacc(-2, magnitude)
    biased = magnitude.mulacc(2, rounding_constant(magnitude.dtype))
    rest = subtract(biased, rounding_constant(magnitude.dtype)).mulacc(-0.5, magnitude)
    return Angle(unsigned_bits(biased), times(rest, PI))


@expansion
def sinpi(x: UOp) -> UOp:
    return flip_sign(add(_half_turns(abs(x)).sin(), 0.0), x)  # the sum turns -0.0 into 0.0


@expansion
def cospi(x: UOp) -> UOp:
    return add(_half_turns(abs(x)).cos(), 0.0)


def _constant_minus(constant: Fraction, x: UOp) -> UOp:
    """Return constant - x, without the error of rounding the constant."""
    high, low = split_constant(constant, x.dtype)
    return (low - x) + high


def _arcsine(magnitude: UOp) -> tuple[UOp, UOp]:
    """Return whether magnitude <= 1/2, and then its asin if so, and otherwise its acos.

    The acos is 2 * asin(sqrt((1 - magnitude) / 2)).
    """
    near = magnitude.le(0.5)
    square = near.where(magnitude * magnitude, magnitude.mulacc(-0.5, 0.5))
    root = near.where(magnitude, square_root(square) * 2)
    return near, (square * polynomial("asin", square)).mulacc(root, root)


@expansion
def asin(x: UOp) -> UOp:
    near, angle = _arcsine(abs(x))
    return flip_sign(near.where(angle, _constant_minus(PI / 2, angle)), x)


def _from_x_axis(angle: UOp, x: UOp, steep: UOp) -> UOp:
    """Return the direction of (x, y >= 0), given its angle to an axis: the y axis if `steep`."""
    flat = is_negative(x).where(_constant_minus(PI, angle), angle)
    return steep.where(_constant_minus(PI / 2, flip_sign(angle, x)), flat)


@expansion
def acos(x: UOp) -> UOp:
    near, angle = _arcsine(abs(x))
    return _from_x_axis(angle, x, near)


@expansion
def atan(x: UOp) -> UOp:
    magnitude = abs(x)
    steep = magnitude.gt(1)
    angle = odd_series("atan", steep.where(reciprocal(magnitude), magnitude))
    return flip_sign(steep.where(_constant_minus(PI / 2, angle), angle), x)


@expansion
def atan2(y: UOp, x: UOp) -> UOp:
    rise, run = abs(y), abs(x)
    ratio = divide(rise.minimum(run), rise.maximum(run))
    ratio = rise.eq(run).where(rise.gt(0).cast(x.dtype), ratio)  # 0 / 0 and inf / inf
    angle = _from_x_axis(odd_series("atan", ratio), x, rise.gt(run))
    return (isnan(x) | isnan(y)).where(nan, flip_sign(angle, y))

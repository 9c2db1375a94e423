"""Logarithms, and what is made of them: powers, roots and the inverse hyperbolic functions.

log(10) = 3 * ln 2 + log(1.25)      10 = 2**3 * m, with m in [sqrt(1/2), sqrt(2))
log(1 + f) = f + f*f * P(f)
"""

from __future__ import annotations

import functools
from fractions import Fraction
from math import inf, nan

from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp
from blockdsl.libm.coefficients import LN2, LN10, SQRT2
from blockdsl.libm.double_word import DoubleWord, fast_two_sum, two_product
from blockdsl.libm.exponential import exp_double_word
from blockdsl.libm.floats import (
    add,
    divide,
    flip_sign,
    is_finite,
    multiply,
    normalize,
    polynomial,
    reciprocal,
    split_constant,
    square_root,
    subtract,
)
from blockdsl.libm.registry import expansion


def _reduce(x: UOp) -> tuple[UOp, UOp]:
    """Return the floats f and e with x == (1 + f) * 2**e."""
    mantissa, exponent = normalize(x, float(SQRT2 / 2))
    return mantissa - 1, exponent.cast(x.dtype)


def _with_limits(x: UOp, logarithm: UOp) -> UOp:
    """Return `logarithm`, with the special cases where x is not positive and finite."""
    return x.gt(0).where(x.lt(inf).where(logarithm, x), x.eq(0).where(-inf, x.const_like(nan)))


@expansion
def log(x: UOp) -> UOp:
    f, exponent = _reduce(x)
    return _with_limits(x, exponent.mulacc(float(LN2), (f * f).mulacc(polynomial("log1p", f), f)))


def log2(x: UOp) -> UOp:
    f, exponent = _reduce(x)
    high, low = split_constant(1 / LN2, x.dtype)
    tail = (f * polynomial("log1p", f)).mulacc(high, low)
    return _with_limits(x, add(f.mulacc(high, f * tail), exponent))


@expansion
def log10(x: UOp) -> UOp:
    """Return log10 through double-word arithmetic, so that a power of ten gives an integer."""
    return _with_limits(x, (log_double_word(x) * DoubleWord.constant(1 / LN10, x)).rounded())


@expansion
def log1p(x: UOp) -> UOp:
    whole = add(x, 1)
    f, exponent = _reduce(whole)
    lost = divide(subtract(x, subtract(whole, 1)), whole)
    near = f + (f * f).mulacc(polynomial("log1p", f), lost)
    return whole.eq(1).where(x, _with_limits(whole, exponent.mulacc(float(LN2), near)))


def log_double_word(x: UOp) -> DoubleWord:
    """Return log(x) with about 12 bits more than a float, for a positive and finite x.

    log(1 + f) = 2 * atanh(s) = 2 * (s + s**3 / 3 + s**5 * P(s*s)), where s = f / (2 + f).
    """
    f, exponent = _reduce(x)
    inverse = reciprocal(f + 2)
    s = multiply(f, inverse)
    # f - 2s is exact, and the same whether the product fuses or not.
    s_low = (-s).mulacc(f, f - s * 2) * inverse
    square = two_product(s, s)
    third = DoubleWord.constant(Fraction(1, 3), x)
    factor = fast_two_sum(
        third.high, square.high.mulacc(polynomial("atanh", square.high), third.low)
    )
    rest = square * s * factor
    half = fast_two_sum(s, rest.high)
    half_low = half.low + s_low.mulacc(square.high, rest.low + s_low)
    whole = DoubleWord.constant(LN2, x) * exponent
    total = fast_two_sum(whole.high, half.high * 2)
    return fast_two_sum(total.high, half_low.mulacc(2, total.low + whole.low))


def _power(magnitude: UOp, exponent: DoubleWord | UOp) -> UOp:
    """Return magnitude**exponent, for magnitude >= 0. It is NaN for 1**inf, 0**0 and inf**0."""
    logarithm = log_double_word(magnitude)
    return exp_double_word(
        DoubleWord(_with_limits(magnitude, logarithm.high), logarithm.low) * exponent
    )


@expansion
def pow(x: UOp, y: UOp) -> UOp:
    if y.op is Op.CONST and y.arg in (1, 2, 3):
        return functools.reduce(multiply, [x] * int(y.arg))
    magnitude = abs(x)
    if y.dtype.is_int():  # fp32 cannot hold every int32
        power = _power(magnitude, fast_two_sum((y & -256).cast(x.dtype), (y & 255).cast(x.dtype)))
        power = (y.eq(0) | magnitude.eq(1)).where(1.0, power)
        return (y & 1).ne(0).where(flip_sign(power, x), power)
    power = (y.eq(0) | magnitude.eq(1)).where(1.0, _power(magnitude, y))
    whole = y.alu(Op.TRUNC).eq(y)
    odd = whole & (y * 0.5).alu(Op.TRUNC).ne(y * 0.5)
    undefined = x.lt(0) & is_finite(x) & ~whole
    return undefined.where(nan, odd.where(flip_sign(power, x), power))


@expansion
def cbrt(x: UOp) -> UOp:
    return flip_sign(_power(abs(x), DoubleWord.constant(Fraction(1, 3), x)), x)


@expansion
def rcbrt(x: UOp) -> UOp:
    return flip_sign(_power(abs(x), DoubleWord.constant(Fraction(-1, 3), x)), x)


def _log_of_sum(magnitude: UOp, excess: UOp) -> UOp:
    """Return log1p(excess), where 1 + excess tends to 2 * magnitude and may overflow."""
    far = magnitude.gt(2.0**30)
    logarithm = log1p(far.where(magnitude - 1, excess))
    return far.where(logarithm + float(LN2), logarithm)


@expansion
def asinh(x: UOp) -> UOp:
    magnitude = abs(x)
    ratio = divide(magnitude, square_root(magnitude.mulacc(magnitude, 1)) + 1)
    return flip_sign(_log_of_sum(magnitude, magnitude.mulacc(ratio, magnitude)), x)


@expansion
def acosh(x: UOp) -> UOp:
    t = subtract(x, 1)
    return x.lt(1).where(nan, _log_of_sum(x, t + square_root(t.mulacc(t, t * 2))))


@expansion
def atanh(x: UOp) -> UOp:
    magnitude = abs(x)
    return flip_sign(log1p(divide(magnitude * 2, 1 - magnitude)) * 0.5, x)

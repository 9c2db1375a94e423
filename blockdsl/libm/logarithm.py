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
from blockdsl.libm.double_word import Pair, exact_product, ordered_sum
from blockdsl.libm.exponential import exp_of_pair
from blockdsl.libm.floats import (
    add,
    divide,
    flip_sign,
    is_finite,
    multiply,
    normalize,
    parts,
    polynomial,
    reciprocal,
    square_root,
    subtract,
)
from blockdsl.libm.registry import expansion


def _reduce(x: UOp) -> tuple[UOp, UOp]:
    """The floats f and e with x == (1 + f) * 2**e."""
    mantissa, exponent = normalize(x, float(SQRT2 / 2))
    return mantissa - 1, exponent.cast(x.dtype)


def _with_limits(x: UOp, logarithm: UOp) -> UOp:
    """`logarithm`, put right where x is not positive and finite."""
    return x.gt(0).where(x.lt(inf).where(logarithm, x), x.eq(0).where(-inf, x.const_like(nan)))


@expansion
def log(x: UOp) -> UOp:
    f, exponent = _reduce(x)
    return _with_limits(x, exponent.mulacc(float(LN2), (f * f).mulacc(polynomial("log1p", f), f)))


def log2(x: UOp) -> UOp:
    f, exponent = _reduce(x)
    high, low = parts(1 / LN2, x.dtype)
    tail = (f * polynomial("log1p", f)).mulacc(high, low)
    return _with_limits(x, add(f.mulacc(high, f * tail), exponent))


@expansion
def log10(x: UOp) -> UOp:
    """Through pairs, so that a power of ten gives an integer."""
    return _with_limits(x, (log_pair(x) * Pair.constant(1 / LN10, x)).rounded())


@expansion
def log1p(x: UOp) -> UOp:
    whole = add(x, 1)
    f, exponent = _reduce(whole)
    lost = divide(subtract(x, subtract(whole, 1)), whole)
    near = f + (f * f).mulacc(polynomial("log1p", f), lost)
    return whole.eq(1).where(x, _with_limits(whole, exponent.mulacc(float(LN2), near)))


def log_pair(x: UOp) -> Pair:
    """log(x), with about 12 bits more than a float, for a positive and finite x.

    log(1 + f) = 2 * atanh(s) = 2 * (s + s**3 / 3 + s**5 * P(s*s)), where s = f / (2 + f).
    """
    f, exponent = _reduce(x)
    inverse = reciprocal(f + 2)
    s = multiply(f, inverse)
    # f - 2s is exact, and the same whether the product fuses or not.
    s_low = (-s).mulacc(f, f - s * 2) * inverse
    square = exact_product(s, s)
    third = Pair.constant(Fraction(1, 3), x)
    factor = ordered_sum(
        third.high, square.high.mulacc(polynomial("atanh", square.high), third.low)
    )
    rest = square * s * factor
    half = ordered_sum(s, rest.high)
    half_low = half.low + s_low.mulacc(square.high, rest.low + s_low)
    whole = Pair.constant(LN2, x) * exponent
    total = ordered_sum(whole.high, half.high * 2)
    return ordered_sum(total.high, half_low.mulacc(2, total.low + whole.low))


def _power(size: UOp, exponent: Pair | UOp) -> UOp:
    """size**exponent, for size >= 0. It is NaN for 1**inf, 0**0 and inf**0."""
    logarithm = log_pair(size)
    return exp_of_pair(Pair(_with_limits(size, logarithm.high), logarithm.low) * exponent)


@expansion
def pow(x: UOp, y: UOp) -> UOp:
    if y.op is Op.CONST and y.arg in (1, 2, 3):
        return functools.reduce(multiply, [x] * int(y.arg))
    size = abs(x)
    if y.dtype.is_int():  # fp32 cannot hold every int32
        power = _power(size, ordered_sum((y & -256).cast(x.dtype), (y & 255).cast(x.dtype)))
        power = (y.eq(0) | size.eq(1)).where(1.0, power)
        return (y & 1).ne(0).where(flip_sign(power, x), power)
    power = (y.eq(0) | size.eq(1)).where(1.0, _power(size, y))
    whole = y.alu(Op.TRUNC).eq(y)
    odd = whole & (y * 0.5).alu(Op.TRUNC).ne(y * 0.5)
    undefined = x.lt(0) & is_finite(x) & ~whole
    return undefined.where(nan, odd.where(flip_sign(power, x), power))


@expansion
def cbrt(x: UOp) -> UOp:
    return flip_sign(_power(abs(x), Pair.constant(Fraction(1, 3), x)), x)


@expansion
def rcbrt(x: UOp) -> UOp:
    return flip_sign(_power(abs(x), Pair.constant(Fraction(-1, 3), x)), x)


def _log_of_sum(size: UOp, excess: UOp) -> UOp:
    """log1p(excess), where 1 + excess tends to 2 * size, and overflows on the way."""
    far = size.gt(2.0**30)
    logarithm = log1p(far.where(size - 1, excess))
    return far.where(logarithm + float(LN2), logarithm)


@expansion
def asinh(x: UOp) -> UOp:
    size = abs(x)
    ratio = divide(size, square_root(size.mulacc(size, 1)) + 1)
    return flip_sign(_log_of_sum(size, size.mulacc(ratio, size)), x)


@expansion
def acosh(x: UOp) -> UOp:
    t = subtract(x, 1)
    return x.lt(1).where(nan, _log_of_sum(x, t + square_root(t.mulacc(t, t * 2))))


@expansion
def atanh(x: UOp) -> UOp:
    size = abs(x)
    return flip_sign(log1p(divide(size * 2, 1 - size)) * 0.5, x)

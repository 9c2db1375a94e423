"""Exponentials, and the hyperbolic functions that are made of them.

    exp(10) = 2**14 * exp(0.296)        n = rint(10 / ln 2), and r = 10 - n * ln 2
    exp(r) = 1 + r + r*r * P(r)         for |r| <= ln(2) / 2

Adding a large constant does the rounding, and leaves n in a float's low bits, ready to be shifted
into an exponent field. So there is no conversion between floats and integers.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp
from blockdsl.libm.coefficients import LN2, LN10
from blockdsl.libm.double_word import DoubleWord, fast_two_sum
from blockdsl.libm.floats import (
    add,
    at_least,
    at_most,
    flip_sign,
    odd_series,
    polynomial,
    reciprocal,
    rounding_constant,
    scale_biased,
    split_constant,
    subtract,
    unsigned_bits,
)
from blockdsl.libm.registry import expansion

LOG2_E = float(1 / LN2)


class Factors(NamedTuple):
    """The number mantissa * 2**power, where `power` is a float that holds an integer.

    `biased` is a float whose low bits are power + 2 * bias.
    """

    mantissa: UOp
    power: UOp
    biased: UOp

    def product(self) -> UOp:
        return scale_biased(self.mantissa, unsigned_bits(self.biased))


def _offset(dtype: DType) -> float:
    """Return the constant whose addition rounds to an integer, and gives `Factors.biased`."""
    return rounding_constant(dtype) + 2 * dtype.format.bias


def limited(x: UOp, log_of_two: float = float(LN2)) -> UOp:
    """Clamp x so that `Factors` can hold its exponential, which is 0 or infinite beyond.

    At the low end both of the scales are exactly 0, so exp(-inf) meets no slow subnormal.
    """
    limit = 2 * x.dtype.format.bias * log_of_two
    return at_most(at_least(x, -limit), limit)


def _reduce(x: UOp, offset: float, terms: int = 2) -> Factors:
    """Return `exp_factors`, but with the logarithm of the mantissa. This is range reduction."""
    biased = x.mulacc(LOG2_E, offset)
    power = subtract(biased, offset)
    for part in split_constant(LN2, x.dtype, terms):
        x = power.mulacc(-part, x)
    return Factors(x, power, biased)


def exp_factors(x: UOp) -> Factors:
    """Return exp of a `limited` x, as a mantissa and a power of two.

    A target that scales by a power of two in one instruction multiplies them itself.
    """
    r, power, biased = _reduce(x, _offset(x.dtype))
    return Factors(polynomial("expm1", r).mulacc(r, 1).mulacc(r, 1), power, biased)


def exp2_factors(x: UOp) -> Factors:
    """Return 2**x in the form of `exp_factors`."""
    biased = add(x, _offset(x.dtype))
    power = subtract(biased, _offset(x.dtype))
    r = subtract(x, power)
    return Factors(polynomial("exp2", r).mulacc(r, 1), power, biased)


@expansion
def exp(x: UOp) -> UOp:
    return exp_factors(limited(x)).product()


def exp2(x: UOp) -> UOp:
    return exp2_factors(limited(x, 1)).product()


def exp_double_word(x: DoubleWord) -> UOp:
    """Return exp(x), off by under half an ulp before the last rounding.

    So a result that a float can hold is exact.
    """
    high = limited(x.high)
    low = high.eq(x.high).where(x.low, 0.0)
    r, power, biased = _reduce(high, _offset(high.dtype), terms=1)
    rest = fast_two_sum(r, power.mulacc(-split_constant(LN2, r.dtype)[1], low))
    r = rest.high
    head = fast_two_sum(r.const_like(1), r)
    tail = (r * r).mulacc(polynomial("expm1", r), rest.low.mulacc(head.high, head.low))
    return Factors(head.high + tail, power, biased).product()


@expansion
def exp10(x: UOp) -> UOp:
    return exp_double_word(DoubleWord.constant(LN10, x) * x)


def _expm1_near_zero(r: UOp) -> UOp:
    return (r * r).mulacc(polynomial("expm1", r), r)


def bounded_expm1(x: UOp) -> UOp:
    """Return expm1 for |x| < 80. The error grows with |x|, which suits callers that level off."""
    form = x.dtype.format
    r, _, biased = _reduce(x, rounding_constant(x.dtype) + form.bias, terms=1)
    step = (unsigned_bits(biased) << form.mantissa).bitcast(x.dtype)
    return step.mulacc(_expm1_near_zero(r), step - 1)


@expansion
def expm1(x: UOp) -> UOp:
    form = x.dtype.format
    # Below -40 the result rounds to -1, and at the upper limit it has overflowed.
    inside = at_most(at_least(x, -40), (form.bias + 1.25) * float(LN2))
    # Half of 2**n is finite even where 2**n is not.
    r, _, biased = _reduce(inside, rounding_constant(x.dtype) + form.bias - 1)
    half = (unsigned_bits(biased) << form.mantissa).bitcast(x.dtype)
    return abs(x).lt(2.0**-60).where(x, half.mulacc(_expm1_near_zero(r), half - 0.5) * 2)


def _half_exp(magnitude: UOp) -> UOp:
    """Return exp(magnitude) / 2, which is finite for a little longer than exp itself."""
    r, power, biased = exp_factors(at_most(magnitude, 2 * magnitude.dtype.format.bias * float(LN2)))
    return Factors(r, power, subtract(biased, 1)).product()


@expansion
def cosh(x: UOp) -> UOp:
    half = _half_exp(abs(x))
    return reciprocal(half).mulacc(0.25, half)


@expansion
def sinh(x: UOp) -> UOp:
    half = _half_exp(abs(x))
    far = flip_sign(reciprocal(half).mulacc(-0.25, half), x)
    return abs(x).lt(1).where(odd_series("sinh", x), far)


@expansion
def tanh(x: UOp) -> UOp:
    """Return e / (e + 2) for e = expm1(2x). One correction removes the rounding of that sum."""
    grown = bounded_expm1(at_most(abs(x), 20) * 2)  # from 20 up, tanh rounds to 1
    inverse = reciprocal(grown + 2)
    quotient = grown * inverse
    residual = (-quotient).mulacc(grown, quotient.mulacc(-2, grown))
    return flip_sign(residual.mulacc(inverse, quotient), x)


def tanh_through_exp2(x: UOp) -> UOp:
    """Return tanh in fp32, for a target where EXP2 and an approximate FDIV are instructions."""
    magnitude = abs(x)
    far = -2 / ((magnitude * (2 * LOG2_E)).alu(Op.EXP2) + 1) + 1
    return flip_sign(magnitude.lt(0.61).where(odd_series("tanh", magnitude), far), x)

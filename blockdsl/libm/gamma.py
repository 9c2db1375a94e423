"""The gamma function and its logarithm, both from one logarithm in double-word fp64.

gamma(4.3) = 3.3 * 2.3 * gamma(2.3)     below 7.5; lgamma(2 + z) = z * P(z) for |z| <= 1/2
gamma(x) by Stirling's series           from 7.5 up
gamma(-x) = -pi / (x * sinpi(x) * gamma(x))
"""

from __future__ import annotations

from math import inf, nan

from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp
from blockdsl.libm.coefficients import LN2, LN_PI
from blockdsl.libm.double_word import DoubleWord, two_product, two_sum
from blockdsl.libm.exponential import exp_double_word
from blockdsl.libm.floats import (
    divide,
    flip_sign,
    is_finite,
    isnan,
    polynomial,
    reciprocal,
    subtract,
)
from blockdsl.libm.logarithm import log_double_word
from blockdsl.libm.registry import expansion, in_fp64
from blockdsl.libm.trigonometric import sinpi

_STIRLING_FROM = 7.5


def _log_of_abs(x: DoubleWord) -> DoubleWord:
    """Return log |x|."""
    logarithm = log_double_word(abs(x.high))
    return DoubleWord(logarithm.high, logarithm.low + divide(x.low, x.high))


def _direct(x: UOp) -> DoubleWord:
    """Return log |gamma(x)| for a finite x >= -1/2, other than 0."""
    nearest = x.alu(Op.RINT)
    z = subtract(x, nearest)
    one = DoubleWord.of(x.const_like(1))
    # gamma(2 + z) is divided by this product below 1.5, and multiplied by it above.
    product = (two_sum(x, 1) * x).where(nearest.eq(0), DoubleWord.of(x).where(nearest.eq(1), one))
    for step in range(1, int(_STIRLING_FROM) - 1):
        product = product * nearest.ge(step + 2).where(subtract(x, step), 1.0)
    near = x.lt(_STIRLING_FROM)
    logarithm = _log_of_abs(product.where(near, DoubleWord.of(x)))
    shifted = two_product(z, polynomial("lgamma", z))
    shifted += (-logarithm).where(nearest.lt(2), logarithm)

    inverse = reciprocal(x)
    series = DoubleWord.of(inverse * polynomial("stirling", inverse * inverse))
    stirling = (logarithm + -one) * two_sum(x, -0.5)
    far = stirling + (DoubleWord.constant((LN_PI + LN2 - 1) / 2, x) + series)
    return shifted.where(near, far.where(is_finite(far.high), DoubleWord.of(x.const_like(inf))))


def _log_gamma(x: UOp) -> DoubleWord:
    """Return log |gamma(x)| for a finite x that is not a pole."""
    reflect = x.lt(-0.5)
    direct = _direct(reflect.where(-x, x))
    reflected = DoubleWord.constant(LN_PI, x) + -(_log_of_abs(two_product(x, sinpi(x))) + direct)
    return reflected.where(reflect, direct)


def _is_pole(x: UOp) -> UOp:
    return x.le(0) & x.alu(Op.RINT).eq(x)


@expansion
@in_fp64
def lgamma(x: UOp) -> UOp:
    return isnan(x).where(x, (_is_pole(x) | x.eq(inf)).where(inf, _log_gamma(x).high))


@expansion
@in_fp64
def tgamma(x: UOp) -> UOp:
    magnitude = exp_double_word(_log_gamma(x))
    value = x.lt(0).where(_is_pole(x).where(nan, flip_sign(magnitude, sinpi(x))), magnitude)
    return x.eq(0).where(reciprocal(x), x.lt(inf).where(value, x))

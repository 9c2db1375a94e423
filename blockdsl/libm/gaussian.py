"""The error function, its complements and inverses, and the normal distribution."""

from __future__ import annotations

from math import inf

from blockdsl.ir.dtypes import fp32, fp64
from blockdsl.ir.uop import UOp
from blockdsl.libm.coefficients import SQRT2
from blockdsl.libm.double_word import two_product
from blockdsl.libm.exponential import bounded_expm1, exp_double_word
from blockdsl.libm.floats import (
    at_most,
    copysign,
    divide,
    flip_sign,
    polynomial,
    reciprocal,
    square_root,
    subtract,
)
from blockdsl.libm.logarithm import log
from blockdsl.libm.registry import expansion

# From here up, erf rounds to 1.
_ERF_LIMIT = {fp32: 4.0, fp64: 6.0}


@expansion
def erf(x: UOp) -> UOp:
    """Return 1 - exp(-a - a * P(a)) for a = |x|. expm1 keeps that accurate near 0 too."""
    magnitude = at_most(abs(x), _ERF_LIMIT[x.dtype])
    return copysign(bounded_expm1(-magnitude.mulacc(polynomial("erf", magnitude), magnitude)), x)


def _scaled_tail(magnitude: UOp) -> UOp:
    """Return erfcx of a number that is not negative.

    Times magnitude + 1/2, erfcx is nearly constant. t maps [0, inf) to [-1, 1).
    """
    finite = magnitude.minimum(2.0**60)
    t = divide(finite - 3, finite + 3)
    return divide(polynomial("erfcx", t) + 0.5, magnitude + 0.5)


@expansion
def erfcx(x: UOp) -> UOp:
    tail = _scaled_tail(abs(x))
    return x.lt(0).where(exp_double_word(two_product(x, x)).mulacc(2, -tail), tail)


@expansion
def erfc(x: UOp) -> UOp:
    tail = exp_double_word(two_product(x, -x)) * _scaled_tail(abs(x))
    return x.lt(0).where(2 - tail, tail)


@expansion
def normcdf(x: UOp) -> UOp:
    scaled = _scaled_tail(abs(x) * float(SQRT2 / 2)) * 0.5
    tail = exp_double_word(two_product(x, x * -0.5)) * scaled
    return x.gt(0).where(1 - tail, tail)


def _inverse(x: UOp, complement: UOp, *, far: bool) -> UOp:
    """Return erfinv(x), given 1 - x*x to full precision. It is smooth in w = -log(1 - x*x).

    `far` adds the range in which x itself has rounded to 1.
    """
    w = -log(complement)
    root = square_root(w)
    v = reciprocal(square_root(root))
    excess = polynomial("erfinv_tail", v)
    if far:
        excess = w.lt(37).where(excess, polynomial("erfinv_far", v))
    tail = w.eq(inf).where(w, root.mulacc(excess, root))
    return w.lt(4).where(x * polynomial("erfinv", w), flip_sign(tail, x))


@expansion
def erfinv(x: UOp) -> UOp:
    return _inverse(x, (-x).mulacc(x, 1), far=False)


@expansion
def erfcinv(y: UOp) -> UOp:
    return _inverse(subtract(y.const_like(1), y), (-y).mulacc(y, y * 2), far=True)


@expansion
def normcdfinv(p: UOp) -> UOp:
    return (0 - erfcinv(p * 2)) * float(SQRT2)

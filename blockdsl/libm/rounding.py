"""Directed rounding: builds arithmetic and conversions for each mode from round-to-nearest ones.

Each finds the nearest result and which side of it the exact one lies on, then steps if need be:

    add_ru(1.0, 1e-30): the nearest is 1.0 and the exact sum is above it, so take the next float.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType, fp32, fp64, i64
from blockdsl.ir.functions import CONVERSIONS, MODES
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp
from blockdsl.libm.double_word import fast_two_sum, two_product, two_sum
from blockdsl.libm.floats import (
    add,
    bits,
    divide,
    flip_sign,
    is_finite,
    is_finite_nonzero,
    is_negative,
    ldexp,
    multiply,
    normalize,
    reciprocal,
    scale,
    square_root,
    subtract,
)
from blockdsl.libm.registry import EXPANSIONS, expansion

_TO_INTEGER = {"rn": Op.RINT, "rz": Op.TRUNC, "rd": Op.FLOOR, "ru": Op.CEIL}


class Rounded(NamedTuple):
    """Holds the nearest float, and whether the exact value is below it or above it."""

    nearest: UOp
    below: UOp
    above: UOp

    @classmethod
    def off_by(cls, nearest: UOp, error: UOp, where: UOp) -> Rounded:
        """Build one from `error`, which has the sign of exact - nearest wherever `where` holds.

        Elsewhere the error is known to be zero.
        """
        return cls(nearest, where & error.lt(0), where & error.gt(0))

    def toward(self, mode: str) -> UOp:
        """Return the value rounded by `mode`, which is "rn", "rz", "rd" or "ru"."""
        if mode == "rn":
            return self.nearest
        word, negative = bits(self.nearest), is_negative(self.nearest)
        if mode == "rz":
            word -= (negative & self.above | ~negative & self.below).cast(word.dtype)
        else:
            wrong, outward = (self.below, negative) if mode == "rd" else (self.above, ~negative)
            word = wrong.where(outward.where(word + 1, word - 1), word)
        return word.bitcast(self.nearest.dtype)

    def to_odd(self) -> UOp:
        """Round to odd: if inexact, return the neighbour with an odd mantissa.

        Rounding that again to a narrower type is the same as rounding once.
        """
        word = bits(self.toward("rz"))
        return (word | (self.below | self.above).cast(word.dtype)).bitcast(self.nearest.dtype)


def converted(x: UOp, dtype: DType) -> Rounded:
    """Convert an integer or a wider float to the float `dtype`."""
    nearest = x.cast(dtype)
    back = nearest.cast(x.dtype)
    below = x.lt(back)
    if x.dtype.is_int():  # the way back saturates
        below |= nearest.ge(x.dtype.max + 1)
    return Rounded(nearest, below, x.gt(back))


def _sum(a: UOp, b: UOp) -> Rounded:
    first = abs(a).ge(abs(b))
    total = fast_two_sum(first.where(a, b), first.where(b, a))
    return Rounded.off_by(add(a, b), total.low, is_finite(a) & is_finite(b))


def _signed_parts(x: UOp) -> tuple[UOp, UOp]:
    """Return a signed mantissa and an exponent.

    Errors are found between mantissas, where nothing overflows or underflows.
    """
    mantissa, exponent = normalize(abs(x))
    return flip_sign(mantissa, x), exponent


def _product(a: UOp, b: UOp) -> Rounded:
    (a_mantissa, a_exponent), (b_mantissa, b_exponent) = _signed_parts(a), _signed_parts(b)
    nearest = multiply(a, b)
    error = a_mantissa.mulacc(b_mantissa, -ldexp(nearest, -(a_exponent + b_exponent)))
    return Rounded.off_by(nearest, error, is_finite_nonzero(a) & is_finite_nonzero(b))


def _quotient(a: UOp, b: UOp) -> Rounded:
    (a_mantissa, a_exponent), (b_mantissa, b_exponent) = _signed_parts(a), _signed_parts(b)
    nearest = divide(a, b)
    error = (-ldexp(nearest, b_exponent - a_exponent)).mulacc(b_mantissa, a_mantissa)
    return Rounded.off_by(nearest, flip_sign(error, b), is_finite_nonzero(a) & is_finite_nonzero(b))


def _root(x: UOp) -> Rounded:
    nearest = square_root(x)
    mantissa, exponent = normalize(nearest)
    error = (-mantissa).mulacc(mantissa, ldexp(x, exponent * -2))
    return Rounded.off_by(nearest, error, is_finite_nonzero(nearest))


def _fused(a: UOp, b: UOp, c: UOp) -> Rounded:
    """Return a MULACC with the sign of its error, by Boldo and Muller's method.

    If one term is far below the other, only its sign counts.
    """
    nearest, regular = a.mulacc(b, c), is_finite_nonzero(a) & is_finite_nonzero(b) & is_finite(c)
    (a, a_exponent), (b, b_exponent), (c_mantissa, c_exponent) = map(_signed_parts, (a, b, c))
    reach = 3 * a.dtype.format.mantissa
    exponent = a_exponent + b_exponent
    exponent = c.eq(0).where(exponent, exponent.maximum(c_exponent - reach))
    c = c.eq(0).where(c, scale(c_mantissa, (c_exponent - exponent).maximum(-reach)))
    scaled, product = a.mulacc(b, c), two_product(a, b)
    small = two_sum(c, product.low)
    large = two_sum(product.high, small.high)
    error = add(add(subtract(large.high, scaled), large.low), small.low)
    lost = subtract(scaled, ldexp(nearest, -exponent))  # to overflow or underflow
    return Rounded.off_by(nearest, lost.eq(0).where(error, lost), regular)


# Rounding down, an exact sum of zero is -0.0. That is how rounding up the negated sum comes out.
def _add(mode: str, a: UOp, b: UOp) -> UOp:
    return -_sum(-a, -b).toward("ru") if mode == "rd" else _sum(a, b).toward(mode)


def _fma(mode: str, a: UOp, b: UOp, c: UOp) -> UOp:
    return -_fused(-a, b, -c).toward("ru") if mode == "rd" else _fused(a, b, c).toward(mode)


_ARITHMETIC: dict[str, Callable[..., UOp]] = {
    "add": _add,
    "sub": lambda mode, a, b: _add(mode, a, -b),
    "mul": lambda mode, a, b: _product(a, b).toward(mode),
    "div": lambda mode, a, b: _quotient(a, b).toward(mode),
    "rcp": lambda mode, x: _quotient(x.const_like(1), x).toward(mode),
    "sqrt": lambda mode, x: _root(x).toward(mode),
    "fma": _fma,
}


def _convert(dtype: DType, mode: str, x: UOp) -> UOp:
    if dtype.is_floating():
        return converted(x, dtype).toward(mode)
    return x.alu(_TO_INTEGER[mode]).cast(dtype).cast(dtypes.integer(dtype.bits, signed=True))


for _mode in MODES:
    for _name, _function in _ARITHMETIC.items():
        EXPANSIONS[f"{_name}_{_mode}"] = functools.partial(_function, _mode)
    for _name, (_, _target) in CONVERSIONS.items():
        EXPANSIONS[f"{_name}_{_mode}"] = functools.partial(_convert, _target, _mode)


@expansion
def rsqrt_rn(x: UOp) -> UOp:
    return reciprocal(square_root(x.cast(fp64))).cast(fp32)


@expansion
def round(x: UOp) -> UOp:
    """Round halves away from zero. Adding 0.5 itself would also round up the float below 0.5."""
    nearly_half = 0.5 - 2.0 ** -(x.dtype.format.mantissa + 2)
    return flip_sign((abs(x) + nearly_half).alu(Op.TRUNC), x)


@expansion
def llround(x: UOp) -> UOp:
    return round(x).cast(i64)


@expansion
def llrint(x: UOp) -> UOp:
    return x.alu(Op.RINT).cast(i64)

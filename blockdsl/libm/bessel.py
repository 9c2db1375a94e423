"""Bessel functions of orders 0 and 1, computed in fp64.

Below 2, J and Y are power series, Y with its logarithm and pole taken out. From 2 up, they are the
real and imaginary parts of exp(ix) * A(x) / sqrt(x), where the amplitude A does not oscillate.
"""

from __future__ import annotations

import functools
from math import inf

from blockdsl.ir.uop import UOp
from blockdsl.libm.coefficients import TWO_OVER_PI
from blockdsl.libm.exponential import exp
from blockdsl.libm.floats import divide, flip_sign, polynomial, reciprocal, square_root
from blockdsl.libm.logarithm import log
from blockdsl.libm.registry import EXPANSIONS, in_fp64
from blockdsl.libm.trigonometric import of_angle


def _series(kind: str, order: int, magnitude: UOp) -> UOp:
    """Return the power series of J or of I, for the `kind` "j" or "i"."""
    square = magnitude * magnitude
    rest = polynomial(f"{kind}{order}", square)
    return (square * rest).mulacc(magnitude, magnitude * 0.5) if order else square.mulacc(rest, 1)


def _wave(order: int, magnitude: UOp, *, imaginary: bool) -> UOp:
    """Return J, or Y if `imaginary`, for an argument from 2 up. t maps [2, inf) to [-1, 1)."""
    t = divide(magnitude - 6, magnitude + 2)
    real, imag = (polynomial(f"hankel{order}_{part}", t) for part in ("real", "imag"))
    of_cos, of_sin = (imag, real) if imaginary else (real, -imag)
    wave = of_angle(magnitude, lambda angle: angle.cos().mulacc(of_cos, angle.sin() * of_sin))
    return magnitude.eq(inf).where(0.0, divide(wave, square_root(magnitude)))


def first_kind(order: int, x: UOp) -> UOp:
    magnitude = abs(x)
    value = magnitude.lt(2).where(
        _series("j", order, magnitude), _wave(order, magnitude, imaginary=False)
    )
    return flip_sign(value, x) if order else value


def second_kind(order: int, x: UOp) -> UOp:
    singular = log(x) * _series("j", order, x) * float(TWO_OVER_PI)
    smooth = polynomial(f"y{order}", x * x)
    if order:
        smooth = x.mulacc(smooth, divide(x.const_like(-float(TWO_OVER_PI)), x))
    return x.eq(0).where(-inf, x.lt(2).where(singular + smooth, _wave(order, x, imaginary=True)))


def modified(order: int, x: UOp) -> UOp:
    magnitude = abs(x)
    finite = magnitude.minimum(1000)  # the result is infinite there, but `root` is not
    root = exp(finite * 0.5)  # exp(magnitude) itself overflows a little before the result does
    far = (
        divide(polynomial(f"i{order}_far", reciprocal(magnitude)), square_root(finite))
        * root
        * root
    )
    value = magnitude.lt(8).where(_series("i", order, magnitude), far)
    return flip_sign(value, x) if order else value


for _order in (0, 1):
    EXPANSIONS[f"j{_order}"] = in_fp64(functools.partial(first_kind, _order))
    EXPANSIONS[f"y{_order}"] = in_fp64(functools.partial(second_kind, _order))
    EXPANSIONS[f"cyl_bessel_i{_order}"] = in_fp64(functools.partial(modified, _order))

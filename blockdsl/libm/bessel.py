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


def _series(kind: str, order: int, size: UOp) -> UOp:
    """The power series of J or of I, for the `kind` "j" or "i"."""
    square = size * size
    rest = polynomial(f"{kind}{order}", square)
    return (square * rest).mulacc(size, size * 0.5) if order else square.mulacc(rest, 1)


def _wave(order: int, size: UOp, *, imaginary: bool) -> UOp:
    """J, or with `imaginary` Y, from 2 up. t maps [2, inf) to [-1, 1)."""
    t = divide(size - 6, size + 2)
    real, imag = (polynomial(f"hankel{order}_{part}", t) for part in ("real", "imag"))
    of_cos, of_sin = (imag, real) if imaginary else (real, -imag)
    wave = of_angle(size, lambda angle: angle.cos().mulacc(of_cos, angle.sin() * of_sin))
    return size.eq(inf).where(0.0, divide(wave, square_root(size)))


def first_kind(order: int, x: UOp) -> UOp:
    size = abs(x)
    value = size.lt(2).where(_series("j", order, size), _wave(order, size, imaginary=False))
    return flip_sign(value, x) if order else value


def second_kind(order: int, x: UOp) -> UOp:
    singular = log(x) * _series("j", order, x) * float(TWO_OVER_PI)
    smooth = polynomial(f"y{order}", x * x)
    if order:
        smooth = x.mulacc(smooth, divide(x.const_like(-float(TWO_OVER_PI)), x))
    return x.eq(0).where(-inf, x.lt(2).where(singular + smooth, _wave(order, x, imaginary=True)))


def modified(order: int, x: UOp) -> UOp:
    size = abs(x)
    finite = size.minimum(1000)  # the result is infinite there, but `root` is not
    root = exp(finite * 0.5)  # exp(size) itself overflows a little before the result does
    far = divide(polynomial(f"i{order}_far", reciprocal(size)), square_root(finite)) * root * root
    value = size.lt(8).where(_series("i", order, size), far)
    return flip_sign(value, x) if order else value


for _order in (0, 1):
    EXPANSIONS[f"j{_order}"] = in_fp64(functools.partial(first_kind, _order))
    EXPANSIONS[f"y{_order}"] = in_fp64(functools.partial(second_kind, _order))
    EXPANSIONS[f"cyl_bessel_i{_order}"] = in_fp64(functools.partial(modified, _order))

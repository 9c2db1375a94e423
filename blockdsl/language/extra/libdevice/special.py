"""The error, gamma and Bessel functions, for fp32 and fp64."""

from __future__ import annotations

from blockdsl.language.math import call_function
from blockdsl.language.tensors import Value, tensor


def erf(arg0: Value) -> tensor:
    """Return the error function."""
    return call_function("erf", arg0)


def erfc(arg0: Value) -> tensor:
    """Return `1 - erf(arg0)`, accurate far into the tail."""
    return call_function("erfc", arg0)


def erfcx(arg0: Value) -> tensor:
    """Return `exp(arg0 * arg0) * erfc(arg0)`."""
    return call_function("erfcx", arg0)


def erfinv(arg0: Value) -> tensor:
    """Return the inverse of `erf`, on [-1, 1]."""
    return call_function("erfinv", arg0)


def erfcinv(arg0: Value) -> tensor:
    """Return the inverse of `erfc`, on [0, 2]."""
    return call_function("erfcinv", arg0)


def normcdf(arg0: Value) -> tensor:
    """Return the probability that a standard normal variable is below `arg0`."""
    return call_function("normcdf", arg0)


def normcdfinv(arg0: Value) -> tensor:
    """Return the inverse of `normcdf`, on [0, 1]."""
    return call_function("normcdfinv", arg0)


def lgamma(arg0: Value) -> tensor:
    """Return the logarithm of the absolute value of the gamma function."""
    return call_function("lgamma", arg0)


def tgamma(arg0: Value) -> tensor:
    """Return the gamma function."""
    return call_function("tgamma", arg0)


def j0(arg0: Value) -> tensor:
    """Return the Bessel function of the first kind, of order 0."""
    return call_function("j0", arg0)


def j1(arg0: Value) -> tensor:
    """Return the Bessel function of the first kind, of order 1."""
    return call_function("j1", arg0)


def y0(arg0: Value) -> tensor:
    """Return the Bessel function of the second kind, of order 0."""
    return call_function("y0", arg0)


def y1(arg0: Value) -> tensor:
    """Return the Bessel function of the second kind, of order 1."""
    return call_function("y1", arg0)


def cyl_bessel_i0(arg0: Value) -> tensor:
    """Return the modified Bessel function of the first kind, of order 0."""
    return call_function("cyl_bessel_i0", arg0)


def cyl_bessel_i1(arg0: Value) -> tensor:
    """Return the modified Bessel function of the first kind, of order 1."""
    return call_function("cyl_bessel_i1", arg0)

"""Rounding, the parts of a float, and the elementary functions, for fp32 and fp64."""

from __future__ import annotations

from blockdsl.language.math import call_function
from blockdsl.language.tensors import Value, tensor


def abs(arg0: Value) -> tensor:
    """Return the absolute value."""
    return call_function("abs", arg0)


def floor(arg0: Value) -> tensor:
    """Return the greatest whole number that is at most `arg0`."""
    return call_function("floor", arg0)


def ceil(arg0: Value) -> tensor:
    """Return the least whole number that is at least `arg0`."""
    return call_function("ceil", arg0)


def trunc(arg0: Value) -> tensor:
    """Return `arg0` without its fraction."""
    return call_function("trunc", arg0)


def rint(arg0: Value) -> tensor:
    """Round to the nearest whole number, with ties to even."""
    return call_function("rint", arg0)


def nearbyint(arg0: Value) -> tensor:
    """Round as `rint` does."""
    return call_function("nearbyint", arg0)


def round(arg0: Value) -> tensor:
    """Round to the nearest whole number, with ties away from zero."""
    return call_function("round", arg0)


def llrint(arg0: Value) -> tensor:
    """Round as `rint` does, and return an int64."""
    return call_function("llrint", arg0)


def llround(arg0: Value) -> tensor:
    """Round as `round` does, and return an int64."""
    return call_function("llround", arg0)


def saturatef(arg0: Value) -> tensor:
    """Clamp an fp32 to [0, 1]. NaN gives 0."""
    return call_function("saturatef", arg0)


def fma(arg0: Value, arg1: Value, arg2: Value) -> tensor:
    """Return `arg0 * arg1 + arg2`, rounded once."""
    return call_function("fma", arg0, arg1, arg2)


def fdim(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 - arg1` if that is positive, else 0."""
    return call_function("fdim", arg0, arg1)


def fmod(arg0: Value, arg1: Value) -> tensor:
    """Return the exact remainder of `arg0 / arg1` that has the sign of `arg0`."""
    return call_function("fmod", arg0, arg1)


def remainder(arg0: Value, arg1: Value) -> tensor:
    """Return the exact remainder of `arg0 / arg1` that is nearest to zero."""
    return call_function("remainder", arg0, arg1)


def isnan(arg0: Value) -> tensor:
    """Return whether `arg0` is NaN, as a bool."""
    return call_function("isnan", arg0)


def isinf(arg0: Value) -> tensor:
    """Return whether `arg0` is infinite, as a bool."""
    return call_function("isinf", arg0)


def finitef(arg0: Value) -> tensor:
    """Return whether `arg0` is neither infinite nor NaN, as a bool."""
    return call_function("finitef", arg0)


def isfinited(arg0: Value) -> tensor:
    """Return whether `arg0` is finite, as `finitef` does."""
    return call_function("isfinited", arg0)


def signbit(arg0: Value) -> tensor:
    """Return the sign bit, as the int32 0 or 1."""
    return call_function("signbit", arg0)


def copysign(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0` with the sign of `arg1`."""
    return call_function("copysign", arg0, arg1)


def nextafter(arg0: Value, arg1: Value) -> tensor:
    """Return the float next to `arg0` in the direction of `arg1`."""
    return call_function("nextafter", arg0, arg1)


def ldexp(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 * 2**arg1`, for an int32 `arg1`, rounded once."""
    return call_function("ldexp", arg0, arg1)


def scalbn(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 * 2**arg1`, as `ldexp` does."""
    return call_function("scalbn", arg0, arg1)


def ilogb(arg0: Value) -> tensor:
    """Return the exponent as an int32: the lowest for 0 and NaN, the highest for an infinity."""
    return call_function("ilogb", arg0)


def logb(arg0: Value) -> tensor:
    """Return the exponent, as a float."""
    return call_function("logb", arg0)


def sqrt(arg0: Value) -> tensor:
    """Return the square root."""
    return call_function("sqrt", arg0)


def rsqrt(arg0: Value) -> tensor:
    """Return `1 / sqrt(arg0)`."""
    return call_function("rsqrt", arg0)


def cbrt(arg0: Value) -> tensor:
    """Return the real cube root."""
    return call_function("cbrt", arg0)


def rcbrt(arg0: Value) -> tensor:
    """Return `1 / cbrt(arg0)`."""
    return call_function("rcbrt", arg0)


def hypot(arg0: Value, arg1: Value) -> tensor:
    """Return `sqrt(arg0**2 + arg1**2)`, with no overflow or underflow on the way."""
    return call_function("hypot", arg0, arg1)


def rhypot(arg0: Value, arg1: Value) -> tensor:
    """Return `1 / hypot(arg0, arg1)`."""
    return call_function("rhypot", arg0, arg1)


def norm3d(arg0: Value, arg1: Value, arg2: Value) -> tensor:
    """Return the length of a vector of three elements."""
    return call_function("norm3d", arg0, arg1, arg2)


def rnorm3d(arg0: Value, arg1: Value, arg2: Value) -> tensor:
    """Return `1 / norm3d(arg0, arg1, arg2)`."""
    return call_function("rnorm3d", arg0, arg1, arg2)


def norm4d(arg0: Value, arg1: Value, arg2: Value, arg3: Value) -> tensor:
    """Return the length of a vector of four elements."""
    return call_function("norm4d", arg0, arg1, arg2, arg3)


def rnorm4d(arg0: Value, arg1: Value, arg2: Value, arg3: Value) -> tensor:
    """Return `1 / norm4d(arg0, arg1, arg2, arg3)`."""
    return call_function("rnorm4d", arg0, arg1, arg2, arg3)


def exp(arg0: Value) -> tensor:
    """Return e to the power `arg0`."""
    return call_function("exp", arg0)


def exp2(arg0: Value) -> tensor:
    """Return 2 to the power `arg0`."""
    return call_function("exp2", arg0)


def exp10(arg0: Value) -> tensor:
    """Return 10 to the power `arg0`."""
    return call_function("exp10", arg0)


def expm1(arg0: Value) -> tensor:
    """Return `exp(arg0) - 1`, accurate near 0."""
    return call_function("expm1", arg0)


def pow(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0` to the power `arg1`, which is a float or an int32."""
    return call_function("pow", arg0, arg1)


def log(arg0: Value) -> tensor:
    """Return the natural logarithm."""
    return call_function("log", arg0)


def log2(arg0: Value) -> tensor:
    """Return the logarithm to base 2."""
    return call_function("log2", arg0)


def log10(arg0: Value) -> tensor:
    """Return the logarithm to base 10."""
    return call_function("log10", arg0)


def log1p(arg0: Value) -> tensor:
    """Return `log(1 + arg0)`, accurate near 0."""
    return call_function("log1p", arg0)


def sin(arg0: Value) -> tensor:
    """Return the sine of `arg0` radians."""
    return call_function("sin", arg0)


def cos(arg0: Value) -> tensor:
    """Return the cosine of `arg0` radians."""
    return call_function("cos", arg0)


def tan(arg0: Value) -> tensor:
    """Return the tangent of `arg0` radians."""
    return call_function("tan", arg0)


def sinpi(arg0: Value) -> tensor:
    """Return `sin(pi * arg0)`."""
    return call_function("sinpi", arg0)


def cospi(arg0: Value) -> tensor:
    """Return `cos(pi * arg0)`."""
    return call_function("cospi", arg0)


def asin(arg0: Value) -> tensor:
    """Return the inverse sine, in [-pi/2, pi/2]."""
    return call_function("asin", arg0)


def acos(arg0: Value) -> tensor:
    """Return the inverse cosine, in [0, pi]."""
    return call_function("acos", arg0)


def atan(arg0: Value) -> tensor:
    """Return the inverse tangent, in [-pi/2, pi/2]."""
    return call_function("atan", arg0)


def atan2(arg0: Value, arg1: Value) -> tensor:
    """Return the angle of the point with y = `arg0` and x = `arg1`, in [-pi, pi]."""
    return call_function("atan2", arg0, arg1)


def sinh(arg0: Value) -> tensor:
    """Return the hyperbolic sine."""
    return call_function("sinh", arg0)


def cosh(arg0: Value) -> tensor:
    """Return the hyperbolic cosine."""
    return call_function("cosh", arg0)


def tanh(arg0: Value) -> tensor:
    """Return the hyperbolic tangent."""
    return call_function("tanh", arg0)


def asinh(arg0: Value) -> tensor:
    """Return the inverse hyperbolic sine."""
    return call_function("asinh", arg0)


def acosh(arg0: Value) -> tensor:
    """Return the inverse hyperbolic cosine."""
    return call_function("acosh", arg0)


def atanh(arg0: Value) -> tensor:
    """Return the inverse hyperbolic tangent."""
    return call_function("atanh", arg0)

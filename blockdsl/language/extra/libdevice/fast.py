"""Fast fp32 functions, which trade accuracy for a GPU's approximate instructions."""

from __future__ import annotations

from blockdsl.language.math import call_function
from blockdsl.language.tensors import Value, tensor


def fast_dividef(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 / arg1`, by the target's quickest division."""
    return call_function("fast_dividef", arg0, arg1)


def fast_expf(arg0: Value) -> tensor:
    """Return `exp2(arg0 * log2(e))`. Its error grows with `arg0`."""
    return call_function("fast_expf", arg0)


def fast_exp10f(arg0: Value) -> tensor:
    """Return `exp2(arg0 * log2(10))`. Its error grows with `arg0`."""
    return call_function("fast_exp10f", arg0)


def fast_logf(arg0: Value) -> tensor:
    """Return `log2(arg0) * log(2)`."""
    return call_function("fast_logf", arg0)


def fast_log2f(arg0: Value) -> tensor:
    """Return `log2(arg0)`."""
    return call_function("fast_log2f", arg0)


def fast_log10f(arg0: Value) -> tensor:
    """Return `log2(arg0) * log10(2)`."""
    return call_function("fast_log10f", arg0)


def fast_powf(arg0: Value, arg1: Value) -> tensor:
    """Return `exp2(arg1 * log2(arg0))`, so NaN for a negative `arg0`."""
    return call_function("fast_powf", arg0, arg1)


def fast_sinf(arg0: Value) -> tensor:
    """Return the sine. A GPU may approximate it, closely only in [-pi, pi]."""
    return call_function("fast_sinf", arg0)


def fast_cosf(arg0: Value) -> tensor:
    """Return the cosine. A GPU may approximate it, closely only in [-pi, pi]."""
    return call_function("fast_cosf", arg0)


def fast_tanf(arg0: Value) -> tensor:
    """Return the tangent. A GPU may approximate it."""
    return call_function("fast_tanf", arg0)


def fast_tanhf(arg0: Value) -> tensor:
    """Return the hyperbolic tangent. A GPU may approximate it."""
    return call_function("fast_tanhf", arg0)

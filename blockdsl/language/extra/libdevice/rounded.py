"""fp32 and fp64 arithmetic that is rounded exactly as its name says, and never fused."""

from __future__ import annotations

from blockdsl.language.math import call_function
from blockdsl.language.tensors import Value, tensor


def add_rn(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 + arg1`, rounded to nearest even."""
    return call_function("add_rn", arg0, arg1)


def add_rz(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 + arg1`, rounded toward zero."""
    return call_function("add_rz", arg0, arg1)


def add_rd(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 + arg1`, rounded down."""
    return call_function("add_rd", arg0, arg1)


def add_ru(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 + arg1`, rounded up."""
    return call_function("add_ru", arg0, arg1)


def sub_rn(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 - arg1`, rounded to nearest even."""
    return call_function("sub_rn", arg0, arg1)


def sub_rz(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 - arg1`, rounded toward zero."""
    return call_function("sub_rz", arg0, arg1)


def sub_rd(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 - arg1`, rounded down."""
    return call_function("sub_rd", arg0, arg1)


def sub_ru(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 - arg1`, rounded up."""
    return call_function("sub_ru", arg0, arg1)


def mul_rn(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 * arg1`, rounded to nearest even."""
    return call_function("mul_rn", arg0, arg1)


def mul_rz(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 * arg1`, rounded toward zero."""
    return call_function("mul_rz", arg0, arg1)


def mul_rd(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 * arg1`, rounded down."""
    return call_function("mul_rd", arg0, arg1)


def mul_ru(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 * arg1`, rounded up."""
    return call_function("mul_ru", arg0, arg1)


def div_rn(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 / arg1`, rounded to nearest even."""
    return call_function("div_rn", arg0, arg1)


def div_rz(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 / arg1`, rounded toward zero."""
    return call_function("div_rz", arg0, arg1)


def div_rd(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 / arg1`, rounded down."""
    return call_function("div_rd", arg0, arg1)


def div_ru(arg0: Value, arg1: Value) -> tensor:
    """Return `arg0 / arg1`, rounded up."""
    return call_function("div_ru", arg0, arg1)


def fma_rn(arg0: Value, arg1: Value, arg2: Value) -> tensor:
    """Return `arg0 * arg1 + arg2`, rounded to nearest even."""
    return call_function("fma_rn", arg0, arg1, arg2)


def fma_rz(arg0: Value, arg1: Value, arg2: Value) -> tensor:
    """Return `arg0 * arg1 + arg2`, rounded toward zero."""
    return call_function("fma_rz", arg0, arg1, arg2)


def fma_rd(arg0: Value, arg1: Value, arg2: Value) -> tensor:
    """Return `arg0 * arg1 + arg2`, rounded down."""
    return call_function("fma_rd", arg0, arg1, arg2)


def fma_ru(arg0: Value, arg1: Value, arg2: Value) -> tensor:
    """Return `arg0 * arg1 + arg2`, rounded up."""
    return call_function("fma_ru", arg0, arg1, arg2)


def rcp_rn(arg0: Value) -> tensor:
    """Return `1 / arg0`, rounded to nearest even."""
    return call_function("rcp_rn", arg0)


def rcp_rz(arg0: Value) -> tensor:
    """Return `1 / arg0`, rounded toward zero."""
    return call_function("rcp_rz", arg0)


def rcp_rd(arg0: Value) -> tensor:
    """Return `1 / arg0`, rounded down."""
    return call_function("rcp_rd", arg0)


def rcp_ru(arg0: Value) -> tensor:
    """Return `1 / arg0`, rounded up."""
    return call_function("rcp_ru", arg0)


def sqrt_rn(arg0: Value) -> tensor:
    """Return the square root, rounded to nearest even."""
    return call_function("sqrt_rn", arg0)


def sqrt_rz(arg0: Value) -> tensor:
    """Return the square root, rounded toward zero."""
    return call_function("sqrt_rz", arg0)


def sqrt_rd(arg0: Value) -> tensor:
    """Return the square root, rounded down."""
    return call_function("sqrt_rd", arg0)


def sqrt_ru(arg0: Value) -> tensor:
    """Return the square root, rounded up."""
    return call_function("sqrt_ru", arg0)


def rsqrt_rn(arg0: Value) -> tensor:
    """Return `1 / sqrt(arg0)` of an fp32, rounded to nearest even."""
    return call_function("rsqrt_rn", arg0)


def rcp64h(arg0: Value) -> tensor:
    """Return a rough `1 / arg0` of an fp64. It reads and produces only the high 32 bits."""
    return call_function("rcp64h", arg0)

"""Conversions that round as their names say.

A conversion to an integer saturates, and NaN gives 0. As in Triton, an unsigned result comes in the
signed type of its width.
"""

from __future__ import annotations

from blockdsl.language.math import call_function
from blockdsl.language.tensors import Value, tensor


def double2float_rn(arg0: Value) -> tensor:
    """Convert fp64 to fp32, rounded to nearest even."""
    return call_function("double2float_rn", arg0)


def double2float_rz(arg0: Value) -> tensor:
    """Convert fp64 to fp32, rounded toward zero."""
    return call_function("double2float_rz", arg0)


def double2float_rd(arg0: Value) -> tensor:
    """Convert fp64 to fp32, rounded down."""
    return call_function("double2float_rd", arg0)


def double2float_ru(arg0: Value) -> tensor:
    """Convert fp64 to fp32, rounded up."""
    return call_function("double2float_ru", arg0)


def float2int_rn(arg0: Value) -> tensor:
    """Convert fp32 to int32, rounded to nearest even."""
    return call_function("float2int_rn", arg0)


def float2int_rz(arg0: Value) -> tensor:
    """Convert fp32 to int32, rounded toward zero."""
    return call_function("float2int_rz", arg0)


def float2int_rd(arg0: Value) -> tensor:
    """Convert fp32 to int32, rounded down."""
    return call_function("float2int_rd", arg0)


def float2int_ru(arg0: Value) -> tensor:
    """Convert fp32 to int32, rounded up."""
    return call_function("float2int_ru", arg0)


def float2uint_rn(arg0: Value) -> tensor:
    """Convert fp32 to uint32 (in an int32), rounded to nearest even."""
    return call_function("float2uint_rn", arg0)


def float2uint_rz(arg0: Value) -> tensor:
    """Convert fp32 to uint32 (in an int32), rounded toward zero."""
    return call_function("float2uint_rz", arg0)


def float2uint_rd(arg0: Value) -> tensor:
    """Convert fp32 to uint32 (in an int32), rounded down."""
    return call_function("float2uint_rd", arg0)


def float2uint_ru(arg0: Value) -> tensor:
    """Convert fp32 to uint32 (in an int32), rounded up."""
    return call_function("float2uint_ru", arg0)


def float2ll_rn(arg0: Value) -> tensor:
    """Convert fp32 to int64, rounded to nearest even."""
    return call_function("float2ll_rn", arg0)


def float2ll_rz(arg0: Value) -> tensor:
    """Convert fp32 to int64, rounded toward zero."""
    return call_function("float2ll_rz", arg0)


def float2ll_rd(arg0: Value) -> tensor:
    """Convert fp32 to int64, rounded down."""
    return call_function("float2ll_rd", arg0)


def float2ll_ru(arg0: Value) -> tensor:
    """Convert fp32 to int64, rounded up."""
    return call_function("float2ll_ru", arg0)


def float2ull_rn(arg0: Value) -> tensor:
    """Convert fp32 to uint64 (in an int64), rounded to nearest even."""
    return call_function("float2ull_rn", arg0)


def float2ull_rz(arg0: Value) -> tensor:
    """Convert fp32 to uint64 (in an int64), rounded toward zero."""
    return call_function("float2ull_rz", arg0)


def float2ull_rd(arg0: Value) -> tensor:
    """Convert fp32 to uint64 (in an int64), rounded down."""
    return call_function("float2ull_rd", arg0)


def float2ull_ru(arg0: Value) -> tensor:
    """Convert fp32 to uint64 (in an int64), rounded up."""
    return call_function("float2ull_ru", arg0)


def double2int_rn(arg0: Value) -> tensor:
    """Convert fp64 to int32, rounded to nearest even."""
    return call_function("double2int_rn", arg0)


def double2int_rz(arg0: Value) -> tensor:
    """Convert fp64 to int32, rounded toward zero."""
    return call_function("double2int_rz", arg0)


def double2int_rd(arg0: Value) -> tensor:
    """Convert fp64 to int32, rounded down."""
    return call_function("double2int_rd", arg0)


def double2int_ru(arg0: Value) -> tensor:
    """Convert fp64 to int32, rounded up."""
    return call_function("double2int_ru", arg0)


def double2uint_rn(arg0: Value) -> tensor:
    """Convert fp64 to uint32 (in an int32), rounded to nearest even."""
    return call_function("double2uint_rn", arg0)


def double2uint_rz(arg0: Value) -> tensor:
    """Convert fp64 to uint32 (in an int32), rounded toward zero."""
    return call_function("double2uint_rz", arg0)


def double2uint_rd(arg0: Value) -> tensor:
    """Convert fp64 to uint32 (in an int32), rounded down."""
    return call_function("double2uint_rd", arg0)


def double2uint_ru(arg0: Value) -> tensor:
    """Convert fp64 to uint32 (in an int32), rounded up."""
    return call_function("double2uint_ru", arg0)


def double2ll_rn(arg0: Value) -> tensor:
    """Convert fp64 to int64, rounded to nearest even."""
    return call_function("double2ll_rn", arg0)


def double2ll_rz(arg0: Value) -> tensor:
    """Convert fp64 to int64, rounded toward zero."""
    return call_function("double2ll_rz", arg0)


def double2ll_rd(arg0: Value) -> tensor:
    """Convert fp64 to int64, rounded down."""
    return call_function("double2ll_rd", arg0)


def double2ll_ru(arg0: Value) -> tensor:
    """Convert fp64 to int64, rounded up."""
    return call_function("double2ll_ru", arg0)


def double2ull_rn(arg0: Value) -> tensor:
    """Convert fp64 to uint64 (in an int64), rounded to nearest even."""
    return call_function("double2ull_rn", arg0)


def double2ull_rz(arg0: Value) -> tensor:
    """Convert fp64 to uint64 (in an int64), rounded toward zero."""
    return call_function("double2ull_rz", arg0)


def double2ull_rd(arg0: Value) -> tensor:
    """Convert fp64 to uint64 (in an int64), rounded down."""
    return call_function("double2ull_rd", arg0)


def double2ull_ru(arg0: Value) -> tensor:
    """Convert fp64 to uint64 (in an int64), rounded up."""
    return call_function("double2ull_ru", arg0)


def int2float_rn(arg0: Value) -> tensor:
    """Convert int32 to fp32, rounded to nearest even."""
    return call_function("int2float_rn", arg0)


def int2float_rz(arg0: Value) -> tensor:
    """Convert int32 to fp32, rounded toward zero."""
    return call_function("int2float_rz", arg0)


def int2float_rd(arg0: Value) -> tensor:
    """Convert int32 to fp32, rounded down."""
    return call_function("int2float_rd", arg0)


def int2float_ru(arg0: Value) -> tensor:
    """Convert int32 to fp32, rounded up."""
    return call_function("int2float_ru", arg0)


def uint2float_rn(arg0: Value) -> tensor:
    """Convert uint32 to fp32, rounded to nearest even."""
    return call_function("uint2float_rn", arg0)


def uint2float_rz(arg0: Value) -> tensor:
    """Convert uint32 to fp32, rounded toward zero."""
    return call_function("uint2float_rz", arg0)


def uint2float_rd(arg0: Value) -> tensor:
    """Convert uint32 to fp32, rounded down."""
    return call_function("uint2float_rd", arg0)


def uint2float_ru(arg0: Value) -> tensor:
    """Convert uint32 to fp32, rounded up."""
    return call_function("uint2float_ru", arg0)


def ll2float_rn(arg0: Value) -> tensor:
    """Convert int64 to fp32, rounded to nearest even."""
    return call_function("ll2float_rn", arg0)


def ll2float_rz(arg0: Value) -> tensor:
    """Convert int64 to fp32, rounded toward zero."""
    return call_function("ll2float_rz", arg0)


def ll2float_rd(arg0: Value) -> tensor:
    """Convert int64 to fp32, rounded down."""
    return call_function("ll2float_rd", arg0)


def ll2float_ru(arg0: Value) -> tensor:
    """Convert int64 to fp32, rounded up."""
    return call_function("ll2float_ru", arg0)


def ull2float_rn(arg0: Value) -> tensor:
    """Convert uint64 to fp32, rounded to nearest even."""
    return call_function("ull2float_rn", arg0)


def ull2float_rz(arg0: Value) -> tensor:
    """Convert uint64 to fp32, rounded toward zero."""
    return call_function("ull2float_rz", arg0)


def ull2float_rd(arg0: Value) -> tensor:
    """Convert uint64 to fp32, rounded down."""
    return call_function("ull2float_rd", arg0)


def ull2float_ru(arg0: Value) -> tensor:
    """Convert uint64 to fp32, rounded up."""
    return call_function("ull2float_ru", arg0)


def int2double_rn(arg0: Value) -> tensor:
    """Convert int32 to fp64, which is exact."""
    return call_function("int2double_rn", arg0)


def uint2double_rn(arg0: Value) -> tensor:
    """Convert uint32 to fp64, which is exact."""
    return call_function("uint2double_rn", arg0)


def ll2double_rn(arg0: Value) -> tensor:
    """Convert int64 to fp64, rounded to nearest even."""
    return call_function("ll2double_rn", arg0)


def ll2double_rz(arg0: Value) -> tensor:
    """Convert int64 to fp64, rounded toward zero."""
    return call_function("ll2double_rz", arg0)


def ll2double_rd(arg0: Value) -> tensor:
    """Convert int64 to fp64, rounded down."""
    return call_function("ll2double_rd", arg0)


def ll2double_ru(arg0: Value) -> tensor:
    """Convert int64 to fp64, rounded up."""
    return call_function("ll2double_ru", arg0)


def ull2double_rn(arg0: Value) -> tensor:
    """Convert uint64 to fp64, rounded to nearest even."""
    return call_function("ull2double_rn", arg0)


def ull2double_rz(arg0: Value) -> tensor:
    """Convert uint64 to fp64, rounded toward zero."""
    return call_function("ull2double_rz", arg0)


def ull2double_rd(arg0: Value) -> tensor:
    """Convert uint64 to fp64, rounded down."""
    return call_function("ull2double_rd", arg0)


def ull2double_ru(arg0: Value) -> tensor:
    """Convert uint64 to fp64, rounded up."""
    return call_function("ull2double_ru", arg0)

"""Bit operations on 32- and 64-bit integers, and floats as their bits."""

from __future__ import annotations

from blockdsl.language.math import call_function
from blockdsl.language.tensors import Value, tensor


def clz(arg0: Value) -> tensor:
    """Return the number of leading zero bits."""
    return call_function("clz", arg0)


def popc(arg0: Value) -> tensor:
    """Return the number of bits that are set."""
    return call_function("popc", arg0)


def ffs(arg0: Value) -> tensor:
    """Return the position of the lowest set bit, counting from 1; 0 if there is none."""
    return call_function("ffs", arg0)


def brev(arg0: Value) -> tensor:
    """Return the bits in reverse order."""
    return call_function("brev", arg0)


def byte_perm(arg0: Value, arg1: Value, arg2: Value) -> tensor:
    """Return four of the eight bytes of `arg0` and `arg1`, picked by the nibbles of `arg2`.

    Bytes 0 to 3 are those of `arg0`.
    """
    return call_function("byte_perm", arg0, arg1, arg2)


def mulhi(arg0: Value, arg1: Value) -> tensor:
    """Return the high half of the product, signed or unsigned as the operands are."""
    return call_function("mulhi", arg0, arg1)


def mul24(arg0: Value, arg1: Value) -> tensor:
    """Return the low 32 bits of the product of the operands' low 24 bits."""
    return call_function("mul24", arg0, arg1)


def sad(arg0: Value, arg1: Value, arg2: Value) -> tensor:
    """Return `abs(arg0 - arg1) + arg2`, with no overflow in the difference."""
    return call_function("sad", arg0, arg1, arg2)


def hadd(arg0: Value, arg1: Value) -> tensor:
    """Return `(arg0 + arg1) >> 1`, with no overflow."""
    return call_function("hadd", arg0, arg1)


def rhadd(arg0: Value, arg1: Value) -> tensor:
    """Return `(arg0 + arg1 + 1) >> 1`, with no overflow."""
    return call_function("rhadd", arg0, arg1)


def int_as_float(arg0: Value) -> tensor:
    """Return the fp32 with the bits of an int32."""
    return call_function("int_as_float", arg0)


def uint_as_float(arg0: Value) -> tensor:
    """Return the fp32 with the bits of a uint32."""
    return call_function("uint_as_float", arg0)


def float_as_int(arg0: Value) -> tensor:
    """Return the bits of an fp32, as an int32."""
    return call_function("float_as_int", arg0)


def float_as_uint(arg0: Value) -> tensor:
    """Return the bits of an fp32. As in Triton, their type is int32."""
    return call_function("float_as_uint", arg0)


def longlong_as_double(arg0: Value) -> tensor:
    """Return the fp64 with the bits of an int64."""
    return call_function("longlong_as_double", arg0)


def double_as_longlong(arg0: Value) -> tensor:
    """Return the bits of an fp64, as an int64."""
    return call_function("double_as_longlong", arg0)


def hiloint2double(arg0: Value, arg1: Value) -> tensor:
    """Return the fp64 with the high bits `arg0` and the low bits `arg1`."""
    return call_function("hiloint2double", arg0, arg1)


def double2hiint(arg0: Value) -> tensor:
    """Return the high 32 bits of an fp64."""
    return call_function("double2hiint", arg0)


def double2loint(arg0: Value) -> tensor:
    """Return the low 32 bits of an fp64."""
    return call_function("double2loint", arg0)

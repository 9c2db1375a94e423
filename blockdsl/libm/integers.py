"""Counting and moving bits, and the integer products and averages that do not overflow."""

from __future__ import annotations

from blockdsl.ir.dtypes import i32, u32
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp
from blockdsl.libm.floats import unsigned_bits
from blockdsl.libm.registry import expansion


def _spans(width: int) -> list[int]:
    """Return 1, 2, 4 and so on, up to half of `width`."""
    return [1 << level for level in range(width.bit_length() - 1)]


def _stripes(span: int, width: int) -> int:
    """Return alternating runs of `span` ones and zeros, ones lowest: 0x5555..., 0x3333..."""
    return ((1 << width) - 1) // ((1 << span) + 1)


@expansion
def popc(x: UOp) -> UOp:
    counts, width = unsigned_bits(x), x.dtype.bits
    for span in _spans(8):
        mask = _stripes(span, width)
        counts = (counts & mask) + (counts >> span & mask)
    every_byte = ((1 << width) - 1) // 255
    return (counts * every_byte >> (width - 8)).cast(i32)


@expansion
def clz(x: UOp) -> UOp:
    smeared = unsigned_bits(x)
    for span in _spans(x.dtype.bits):
        smeared |= smeared >> span
    return popc(~smeared)


@expansion
def ffs(x: UOp) -> UOp:
    return x.eq(0).where(0, popc(x ^ (x - 1)))


@expansion
def brev(x: UOp) -> UOp:
    word = unsigned_bits(x)
    for span in _spans(x.dtype.bits):
        mask = _stripes(span, x.dtype.bits)
        word = (word & mask) << span | word >> span & mask
    return word.bitcast(x.dtype)


@expansion
def byte_perm(low: UOp, high: UOp, selector: UOp) -> UOp:
    result = low.const_like(0)
    for position in range(4):
        choice = selector >> 4 * position
        word = (choice & 4).eq(0).where(low, high)
        result |= (word >> (choice & 3) * 8 & 255) << 8 * position
    return result


@expansion
def mulhi(a: UOp, b: UOp) -> UOp:
    high = unsigned_bits(a).alu(Op.MULHI, unsigned_bits(b)).bitcast(a.dtype)
    if a.dtype.is_int_signed():  # read as unsigned, a negative factor is 2**bits too large
        high -= a.lt(0).where(b, 0) + b.lt(0).where(a, 0)
    return high


@expansion
def mul24(a: UOp, b: UOp) -> UOp:
    return (a << 8 >> 8) * (b << 8 >> 8)


@expansion
def sad(a: UOp, b: UOp, addend: UOp) -> UOp:
    return ((a.maximum(b) - a.minimum(b)).bitcast(u32) + addend).bitcast(a.dtype)


@expansion
def hadd(a: UOp, b: UOp) -> UOp:
    return (a & b) + ((a ^ b) >> 1)


@expansion
def rhadd(a: UOp, b: UOp) -> UOp:
    return (a | b) - ((a ^ b) >> 1)

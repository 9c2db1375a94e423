"""Emits the run-time test of copy elision, for the loads that fusion/copy_elision.py has chosen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from blockdsl.backends.cpu.ops import STRIDE_LIMIT, CpuOp
from blockdsl.backends.llvm.builder import Function, Value
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.uop import UOp


def can_elide(f: Function, scalars: Mapping[UOp, Value], load: UOp, stores: Sequence[UOp]) -> Value:
    """Emit the test that no element of `load` is masked off, and none of `stores` overlaps it."""
    mask = load.operand("mask")
    allowed = f.integer(mask.op is CpuOp.BOX or mask.arg, "i1")
    for lower, upper, size in zip(mask.src[::2], mask.src[1::2], mask.shape):
        allowed &= scalars[lower].compare("eq", 0)
        allowed &= scalars[upper].compare("eq", size)

    def span(access: UOp) -> tuple[Value, Value, Value]:
        """Return the lowest address, the one past the highest, and whether neither overflowed."""
        pointer = access.operand("pointer")
        origin, *strides = (scalars[x] for x in pointer.operands("origin", "strides"))
        size, exact = pointee(pointer.dtype).itemsize, f.integer(1, "i1")
        low = origin.convert("ptrtoint", "i64")
        high = low + size
        for stride, count in zip(strides, pointer.shape):
            reach = stride * ((count - 1) * size)
            low += reach.intrinsic("smin", reach.like(0))
            high += reach.intrinsic("smax", reach.like(0))
            exact &= (stride + STRIDE_LIMIT).compare("ule", 2 * STRIDE_LIMIT)
        return low, high, exact

    for store in stores:
        (low, high, exact), (start, end, also) = span(load), span(store)
        allowed &= (high.compare("sle", start) | end.compare("sle", low)) & exact & also
    return allowed

"""Loads that are kept, and yet need not always be copied into scratch memory.

A dot's operand is kept so that it is whole and unmasked, and a load that a store may overwrite is
kept so that it stays as it was. But most blocks are not at the edge, and two views of one array
mostly lie apart. A *borrowed* load tests that as it runs, and then its readers go to the array.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from blockdsl.backends.cpu.ops import STRIDE_LIMIT, CpuOp
from blockdsl.backends.llvm.builder import Function, Value
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp


def has_plain_rows(load: UOp) -> bool:
    """Whether a load is of contiguous rows, and scalars can tell that none of it is masked off."""
    pointer, mask, _ = load.src
    return (
        pointer.op is CpuOp.STRIDED
        and pointer.src[-1].is_const(1)
        and mask.op in (CpuOp.BOX, Op.CONST)
        and not load.arg.fetches_anew
    )


def suits_dot(load: UOp, matmul: UOp) -> bool:
    """A left operand is read by rows. A right one is read so often that it must be compact."""
    origin, *_, down, _ = load.src[0].src
    compact = not origin.shape and down.is_const(load.shape[-1])
    return load is matmul.src[0] or (load is matmul.src[1] and compact)


def is_evenly_spaced(access: UOp) -> bool:
    pointer = access.src[0]
    return pointer.op is CpuOp.STRIDED and not pointer.src[0].shape


def can_borrow(
    f: Function, scalars: Mapping[UOp, Value], load: UOp, stores: Sequence[UOp]
) -> Value:
    """The test at run time: that nothing is masked off, and none of `stores` comes near."""
    mask = load.src[1]
    allowed = f.integer(mask.op is CpuOp.BOX or mask.arg, "i1")
    for lower, upper, size in zip(mask.src[::2], mask.src[1::2], mask.shape):
        allowed &= scalars[lower].compare("eq", 0)
        allowed &= scalars[upper].compare("eq", size)

    def span(pointer: UOp) -> tuple[Value, Value, Value]:
        """The lowest address, the one past the highest, and whether those are free of overflow."""
        size, exact = pointee(pointer.dtype).itemsize, f.integer(1, "i1")
        low = scalars[pointer.src[0]].convert("ptrtoint", "i64")
        high = low + size
        for stride, count in zip(map(scalars.__getitem__, pointer.src[1:]), pointer.shape):
            reach = stride * ((count - 1) * size)
            low += reach.intrinsic("smin", reach.like(0))
            high += reach.intrinsic("smax", reach.like(0))
            exact &= (stride + STRIDE_LIMIT).compare("ule", 2 * STRIDE_LIMIT)
        return low, high, exact

    for store in stores:
        (low, high, exact), (start, end, also) = span(load.src[0]), span(store.src[0])
        allowed &= (high.compare("sle", start) | end.compare("sle", low)) & exact & also
    return allowed

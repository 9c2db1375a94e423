"""Loads that are materialized, and yet need not always be copied into scratch memory.

A dot's operand is materialized so that it is whole and unmasked, and a load that a store may overwrite is
materialized so that it stays as it was. But most blocks are not at the edge, and two views of one array
mostly lie apart. A *borrowed* load tests that as it runs, and then its readers go to the array.
"""

from __future__ import annotations

from blockdsl.backends.cpu.ops import CpuOp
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

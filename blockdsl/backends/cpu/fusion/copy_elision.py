"""Copy elision: which materialized loads may be read in place, without a copy to scratch memory.

A dot's operand is materialized so that it is whole and unmasked. A load that a store may overwrite
is materialized so that it keeps its old values. But most blocks are not at the edge, and two views
of one array seldom overlap. An *elidable* load tests both at run time (codegen/copy_elision.py). If
the test passes, its readers go straight to the array.
"""

from __future__ import annotations

from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp


def has_plain_rows(load: UOp) -> bool:
    """Return whether a load has contiguous rows, and a mask that scalars show to be all true."""
    pointer, mask, _ = load.src
    return (
        pointer.op is CpuOp.STRIDED
        and pointer.src[-1].is_const(1)
        and mask.op in (CpuOp.BOX, Op.CONST)
        and not load.arg.fetches_anew
    )


def suits_dot(load: UOp, matmul: UOp) -> bool:
    """Return whether the microkernel can read this operand in place.

    It reads a left operand by rows. It reads a right one so often that its rows must be adjacent in
    memory.
    """
    origin, *_, down, _ = load.src[0].src
    compact = not origin.shape and down.is_const(load.shape[-1])
    return load is matmul.src[0] or (load is matmul.src[1] and compact)


def is_evenly_spaced(access: UOp) -> bool:
    """Return whether an access's pointers are one scalar origin plus a stride for each axis."""
    pointer = access.src[0]
    return pointer.op is CpuOp.STRIDED and not pointer.src[0].shape

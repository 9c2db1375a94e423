"""Copy elision: which materialized loads may be read in place, without a copy to scratch memory.

A dot's operand is materialized so that it is whole and unmasked. A load that a store may overwrite
is materialized so that it keeps its old values. But most blocks are not at the edge, and two views
of one array seldom overlap. An *elidable* load tests both at run time (codegen/copy_elision.py). If
the test passes, its readers go straight to the array.
"""

from __future__ import annotations

from blockdsl.backends.cpu.ops import CpuOp, has_contiguous_rows
from blockdsl.backends.cpu.target import Unit
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp


def has_plain_rows(load: UOp) -> bool:
    """Return whether a load has contiguous rows, and a mask that scalars show to be all true."""
    pointer, mask = load.operands("pointer", "mask")
    return (
        has_contiguous_rows(pointer)
        and mask.op in (CpuOp.BOX, Op.CONST)
        and not load.arg.fetches_anew
    )


def suits_dot(load: UOp, matmul: UOp) -> bool:
    """Return whether the microkernel can read this operand in place.

    It reads a left operand by rows. It reads a right one so often that its rows must be adjacent in
    memory.
    """
    origin, *_, row_stride, _ = load.operand("pointer").src
    compact = not origin.shape and row_stride.is_const(load.shape[-1])
    instruction = matmul.arg.instruction if matmul.op is CpuOp.MATMUL else None
    if origin.shape and instruction is not None and instruction.unit is Unit.TILES:
        return False  # A tile register is loaded from evenly spaced rows.
    return load is matmul.operand("a") or (load is matmul.operand("b") and compact)

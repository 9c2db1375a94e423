"""Lowers a gather: the registers of its source and indices in, those of its result out.

layouts/gather.py has chosen between shuffles and shared memory.
"""

from __future__ import annotations

from blockdsl.gpu.ir.registers import (
    Fragment,
    array_type,
    concatenate,
    indices,
    restored,
    shuffle,
    shuffle_vector,
    stored_dtype,
    thread_id,
    thread_part,
)
from blockdsl.gpu.ir.thread_ops import SharedAccess, ThreadOp
from blockdsl.gpu.layouts.conversion import Staging
from blockdsl.gpu.layouts.gather import row_start
from blockdsl.gpu.layouts.linear import Bases, Layout, axis_bases, selecting, span
from blockdsl.gpu.lower.convert_layout import store_round
from blockdsl.ir.uop import UOp


def lower_gather(gather: UOp, values: UOp, index: UOp) -> UOp:
    """Return the registers of a laid-out GATHER, given those of its operands."""
    plan, shape = gather.arg, gather.src[0].shape
    source, along = Fragment(values, plan.source), axis_bases(shape, plan.axis)
    if plan.staging:
        return _staged(gather, source, index, along, plan.staging)
    rows = gather.type.layout.map(row_start(gather.shape, shape, plan.axis))
    return _within_warps(source, index, rows, along)


def _within_warps(source: Fragment, index: UOp, rows: Layout, along: Bases) -> UOp:
    """Fetch from the lane that the index names, and select among the registers that it sends."""
    held = source.layout
    own = tuple(bit for bit in along if bit in held.registers)
    values = source.renamed(rows.with_registers(own + rows.registers))
    if len(own) < len(along):
        lanes = thread_part(list(map(selecting(held.lanes), along)), index & (1 << len(along)) - 1)
        if kept := selecting(held.lanes)(~sum(along)):
            lanes |= thread_id() & kept
        values = shuffle(values, lanes)
    count = 1 << len(own)
    choices = [shuffle_vector(values, range(at, values.numel, count)) for at in range(count)]
    for bit in own:
        is_low = (index & 1 << along.index(bit)).eq(0)
        choices = [is_low.where(low, high) for low, high in zip(choices[::2], choices[1::2])]
    return choices[0]


def _staged(gather: UOp, source: Fragment, index: UOp, along: Bases, staging: Staging) -> UOp:
    """Load each element from shared memory, in the round that has it."""
    layout, shared, reader = gather.type.layout, staging.shared, staging.load.layout
    start = row_start(gather.shape, gather.src[0].shape, gather.arg.axis)
    repeats = tuple(base for base in layout.registers if base not in reader.registers)
    selected = tuple(bit for bit in staging.rounds if bit not in map(start, repeats))
    stored = [bit for bit in along if bit in shared.order]
    type = array_type(stored_dtype(gather.dtype), reader.length)
    access = SharedAccess((0,) * reader.length)
    # The first round waits for the indices, so that no round leaves a loop that the others are in.
    pieces, after = list[UOp](), (index,) * bool(staging.rounds)
    for part in map(reader.shifted, span(repeats)):
        rows, at = part.map(start), Fragment(index, layout).renamed(part)
        offsets = indices(rows.map(shared.offset))
        if stored:
            offsets += (at & (1 << len(stored)) - 1) * shared.offset(stored[0])
        element = indices(rows) + (at & (1 << len(along)) - 1) * min(along, default=0)
        value = None
        for wanted in span(selected):
            first = rows.origin & sum(map(start, repeats)) | wanted
            buffer = store_round(source, staging, first, after)
            loaded = UOp(ThreadOp.PURE_SHARED_LOAD, type, (buffer, offsets), access)
            is_here = (element & sum(selected)).eq(wanted)
            value = loaded if value is None else is_here.where(loaded, value)
            after = (value,)
        pieces += after
    whole = reader.with_registers(reader.registers + repeats)
    return restored(Fragment(concatenate(pieces), whole).renamed(layout), gather.dtype)

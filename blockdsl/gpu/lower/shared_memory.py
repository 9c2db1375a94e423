"""Builds the thread UOps that store and load a block in shared memory, as a `SharedPlan` says."""

from __future__ import annotations

import functools
import operator

from blockdsl.gpu.ir.layout_ops import LocalAlloc
from blockdsl.gpu.ir.registers import (
    INT,
    array_type,
    concatenate,
    const_vector,
    restored,
    split,
    storable,
    stored_dtype,
    thread_bits_are,
    thread_part,
)
from blockdsl.gpu.ir.thread_ops import Allocation, PureStore, SharedAccess, ThreadOp
from blockdsl.gpu.layouts.linear import Layout, span
from blockdsl.gpu.layouts.shared import SharedLayout, SharedPlan
from blockdsl.ir.dtypes import DType
from blockdsl.ir.uop import UOp

LOAD_PIECES = 8  # A load is cut up, so that each piece can stand next to its use.


def byte_offsets(shared: SharedLayout, starts: Layout) -> tuple[UOp, tuple[int, ...]]:
    """Return each register's swizzled offset, as a computed part and a constant to add to it."""
    mapped = starts.map(shared.offset)
    varying = functools.reduce(operator.or_, mapped.threads)
    fixed = span(mapped.registers, mapped.origin)
    flips = const_vector([offset & varying for offset in fixed])
    own = thread_part(mapped.threads)
    computed = own.expand(flips.shape) if flips.is_const(0) else own ^ flips
    return computed, tuple([offset & ~varying for offset in fixed])


def load_shared(start: UOp, shared: SharedLayout, dtype: DType, plan: SharedPlan) -> UOp:
    """Return the registers, in `plan.layout`, of the block that lies at the address `start`."""
    computed, offsets = byte_offsets(shared, plan.starts)
    count = min(LOAD_PIECES, len(offsets))
    type = array_type(stored_dtype(dtype), plan.layout.length // count)
    size = len(offsets) // count
    pieces = []
    for at, piece in enumerate(split(computed, count)):
        access = SharedAccess(offsets[at * size : (at + 1) * size], plan.matrix, plan.turn)
        pieces.append(UOp(ThreadOp.PURE_SHARED_LOAD, type, (start, piece), access))
    return restored(concatenate(pieces), dtype)


def store_shared(
    values: UOp,
    shared: SharedLayout,
    how: LocalAlloc,
    replica: int = 0,
    after: tuple[UOp, ...] = (),
) -> UOp:
    """Return the address of a new buffer, to which one replica has stored `values`.

    The registers are in the order of `how.store.layout`. The store follows the values in `after`.
    """
    computed, offsets = byte_offsets(shared, how.store.starts)
    first = thread_bits_are(how.store.layout.replicas, replica)
    allocation = Allocation(shared.size, how.alignment, how.purpose)
    arg = PureStore(allocation, SharedAccess(offsets, how.store.matrix))
    return UOp(ThreadOp.PURE_SHARED_STORE, INT, (computed, first, storable(values), *after), arg)

"""Builds thread UOps: arrays of registers, warp shuffles, and arithmetic on the thread id."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.layouts.linear import Layout, selecting, span
from blockdsl.ir import dtypes
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import Shape
from blockdsl.ir.uop import VOID, Type, UOp, const

INT = Type(dtypes.i32)  # the type of an index, and of an address in shared memory


def do(op: OpKind, *src: UOp, arg: object = None) -> UOp:
    """Return an effect that has no value."""
    return UOp(op, VOID, src, arg)


def array_shape(count: int) -> Shape:
    return (count,) if count > 1 else ()


def array_type(dtype: DType, count: int) -> Type:
    return Type(dtype, array_shape(count))


def const_vector(values: Sequence[int], dtype: DType = dtypes.i32) -> UOp:
    """Return an array of integer constants."""
    if len(set(values)) == 1:
        return const(values[0], dtype, array_shape(len(values)))
    return UOp(ThreadOp.CONST_VECTOR, array_type(dtype, len(values)), (), tuple(values))


def _origins(array: UOp, positions: Iterable[int]) -> list[tuple[UOp, int]]:
    """Return the array and position that each of those registers comes from, past any shuffle."""
    if array.op is Op.EXPAND:
        return [(array.src[0], 0) for _ in positions]
    if array.op is Op.CONST:
        return [(const(array.arg, array.dtype), 0) for _ in positions]
    if array.op is not ThreadOp.SHUFFLE_VECTOR:
        return [(array, position) for position in positions]
    laid_out = [(source, position) for source in array.src for position in range(source.numel)]
    return [laid_out[array.arg[position]] for position in positions]


def _gathered(origins: list[tuple[UOp, int]]) -> UOp:
    """Return the array whose registers are at these positions of these arrays."""
    starts: dict[UOp, int] = {}
    total = 0
    for source in dict.fromkeys(source for source, _ in origins):
        starts[source], total = total, total + source.numel
    positions = tuple([starts[source] + position for source, position in origins])
    first = origins[0][0]
    if total == 1:
        return first.expand(array_shape(len(origins)))
    if len(starts) == 1 and positions == tuple(range(total)):
        return first
    return UOp(
        ThreadOp.SHUFFLE_VECTOR, array_type(first.dtype, len(origins)), tuple(starts), positions
    )


def shuffle_vector(array: UOp, positions: Iterable[int]) -> UOp:
    return _gathered(_origins(array, positions))


def concatenate(arrays: Iterable[UOp]) -> UOp:
    return _gathered([origin for array in arrays for origin in _origins(array, range(array.numel))])


def split(array: UOp, pieces: int) -> list[UOp]:
    origins, size = _origins(array, range(array.numel)), array.numel // pieces
    return [_gathered(origins[start : start + size]) for start in range(0, array.numel, size)]


def thread_id() -> UOp:
    return UOp(ThreadOp.THREAD_ID, INT)


def warp_start() -> UOp:
    """Return the id of this warp's first thread. The shuffle shows that it is warp-uniform."""
    return shuffle(thread_id(), const(0, dtypes.i32))


def in_first_warp(wave_size: int = 32) -> UOp:
    """Return whether this thread is in warp 0. A branch on that is uniform with no shuffle."""
    return thread_id().lt(wave_size)


def thread_part(bases: Sequence[int], index: UOp | None = None) -> UOp:
    """Return the XOR of the bases that the bits of the thread id, or of `index`, select.

    Bits that move by the same distance share one mask and one shift.
    """
    masks: dict[int, int] = collections.defaultdict(int)
    for position, base in enumerate(bases):
        for target in range(base.bit_length()):
            masks[target - position] |= (base >> target & 1) << position
    index, terms = index or thread_id(), []
    every_bit = (1 << len(bases)) - 1
    for distance, mask in masks.items():
        if mask:
            terms.append(_shifted(index if mask == every_bit else index & mask, distance))
    return functools.reduce(operator.xor, terms) if terms else const(0, dtypes.i32)


def _shifted(value: UOp, distance: int) -> UOp:
    if distance == 0:
        return value
    return value << distance if distance > 0 else value >> -distance


def thread_bits_are(mask: int, value: int = 0) -> UOp:
    """Return whether the bits of the thread id in `mask` are `value`.

    With a layout's `replicas` as the mask, this selects the first replica of each element.
    """
    return (thread_id() & mask).eq(value) if mask else const(True, dtypes.u1)


def indices(layout: Layout) -> UOp:
    """Return the row-major index of the element that each of this thread's registers holds."""
    varying = sum(layout.threads)
    fixed = const_vector(span(layout.registers, layout.origin & ~varying))
    if not varying:
        return fixed
    own = thread_part(layout.threads)
    own = own ^ (layout.origin & varying) if layout.origin & varying else own
    return own.expand(fixed.shape) if fixed.is_const(0) else own + fixed


class Fragment(NamedTuple):
    """One thread's share of a block."""

    value: UOp
    layout: Layout

    def renamed(self, layout: Layout) -> UOp:
        """Return the registers in the order of `layout`. Its lane and warp bases are ignored."""
        if layout == self.layout:
            return self.value
        position = selecting(self.layout.registers)
        first = position(layout.origin ^ self.layout.origin)
        return shuffle_vector(self.value, span(map(position, layout.registers), first))


def storable(value: UOp) -> UOp:
    """Return a bool as the byte that stands for it in memory or a shuffle, and others as is."""
    return value.cast(dtypes.u8) if value.dtype is dtypes.u1 else value


def stored_dtype(dtype: DType) -> DType:
    return dtypes.u8 if dtype is dtypes.u1 else dtype


def restored(value: UOp, dtype: DType) -> UOp:
    """Undo `storable`, for a value that was of `dtype`."""
    return value.ne(0) if dtype is dtypes.u1 else value


def shuffle(value: UOp, lanes: UOp) -> UOp:
    moved = storable(value)
    return restored(UOp(ThreadOp.SHFL_IDX, moved.type, (moved, lanes)), value.dtype)


def shfl_bfly(value: UOp, mask: int) -> UOp:
    moved = storable(value)
    return restored(UOp(ThreadOp.SHFL_BFLY, moved.type, (moved,), mask), value.dtype)


def shfl_up(value: UOp, distance: int) -> UOp:
    moved = storable(value)
    return restored(UOp(ThreadOp.SHFL_UP, moved.type, (moved,), distance), value.dtype)

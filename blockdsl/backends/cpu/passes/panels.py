"""Writes the effects by which a loop packs the operands of its dots into panels, for dot_loops.py.

A panel holds an operand for a *chunk* of iterations, side by side along k. If the operand has a key
(loop_slices.py), the thread may keep the panels of all its chunks for later programs, which then
neither load nor pack it. codegen/panels.py has the cache.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from blockdsl.analysis.aliasing import base_pointers
from blockdsl.backends.cpu.ops import (
    CpuOp,
    Panels,
    PanelState,
    Placement,
    has_contiguous_rows,
    has_scalar_origin,
)
from blockdsl.backends.cpu.passes.loop_slices import LoopSlices
from blockdsl.backends.cpu.runtime.abi import CACHE_LINE
from blockdsl.ir.dtypes import PointerType, i64, integer, pointee, u1, u64
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import inline
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import VOID, Type, UOp, const, region


class Chunking(NamedTuple):
    """A loop's `trips` as `chunks` of `length` iterations, both unsigned, and where it now is."""

    trips: UOp
    chunks: UOp
    length: int
    chunk: UOp
    step: UOp  # the iteration within the chunk


class Panel(NamedTuple):
    """One operand's effects. `packed` points at the chunk, and must follow the chunk's `pack`s.

    `pack` stands in each iteration, after `loads`. It is skipped unless `is_new`.
    """

    pack: UOp
    packed: UOp
    is_new: UOp
    loads: list[UOp]


class Packer:
    """Packs operands for one loop, each of which may keep `capacity` bytes of panels."""

    def __init__(self, slices: LoopSlices, chunking: Chunking, capacity: int) -> None:
        self.slices, self.chunking, self.capacity = slices, chunking, capacity
        self.lookups: list[UOp] = []  # to put before the loop
        self.prefetches: list[UOp] = []  # to put at the start of each chunk

    def can_keep(self, block: UOp, count: UOp) -> bool:
        """Return whether later programs could find the panels of `block` by a key."""
        fits = block.numel * block.dtype.itemsize * self.chunking.length < self.capacity
        return fits and bool(self.slices.loads(block)) and self.slices.key(block, count) is not None

    def pack(self, block: UOp, count: UOp, pitch: int, keep: bool = True) -> Panel:
        """Append the first `count` rows of `block` to those of a panel, `pitch` elements apart."""
        loads = self.slices.loads(block) or []
        size = block.shape[0] * pitch * block.dtype.itemsize
        size += -size % CACHE_LINE
        keep = keep and size <= self.capacity and self.can_keep(block, count)
        address, is_new = self._look_up(size, self.slices.key(block, count) if keep else None)
        start = address.bitcast(PointerType(block.dtype))
        place = start.index(self.chunking.step.cast(i64) * block.shape[1])
        pack = UOp(CpuOp.PACK, VOID, (block, place, count), Placement(pitch))
        if keep:  # It gets loads of its own, which a hit skips.
            own = [load for load in loads if not is_gather(load)]
            effects, _ = inline(region((), [*own, pack]), ())
            pack = UOp(Op.IF, VOID, (is_new, region((), effects), region((), [])))
        self._prefetch(loads, is_new)
        return Panel(pack, UOp(CpuOp.PACKED, start.type, (start,)), is_new, loads)

    def _look_up(self, size: int, key: list[UOp] | None) -> tuple[UOp, UOp]:
        """Return the address of the current chunk, and whether it is still to be packed."""
        if key is None:
            self.lookups.append(UOp(CpuOp.PANELS, Type(u64), (), Panels(size, 0)))
            return self.lookups[-1], const(True, u1)
        trips, chunks, _, chunk, _ = self.chunking
        words = tuple(map(_as_word, (chunks, trips, *key)))
        found = UOp(CpuOp.PANELS, Type(u64), words, Panels(size, self.capacity))
        self.lookups.append(found)
        offset = (found & PanelState.KEPT).ne(0).where(chunk.cast(u64) * size, 0)
        return (found & -CACHE_LINE) + offset, (found & PanelState.NEW).ne(0)

    def _prefetch(self, loads: list[UOp], is_new: UOp) -> None:
        """Prefetch what the next chunk will pack, while this one is multiplied."""
        if (block := largest_block(loads)) is None:
            return
        (origin, *strides), (_, chunks, length, chunk, _) = block.src, self.chunking
        first, second = (self.slices.at(origin, (chunk + 1) * length + n) for n in (0, 1))
        if not (first and second) or any(self.slices.at(x, chunk + 1) is not x for x in strides):
            return
        distance = second.bitcast(i64) - first.bitcast(i64)
        stride = distance >> log2(pointee(origin.dtype).itemsize)
        # With strides of 0, every prefetch is of the same few lines.
        wanted = is_new & (chunk + 1).cast(chunks.dtype).lt(chunks)
        outer = [wanted.where(x, 0) for x in (*strides[:-1], stride)]
        shape = (*block.shape[:-1], length, block.shape[-1])
        pointers = UOp(CpuOp.STRIDED, Type(block.dtype, shape), (first, *outer, strides[-1]))
        self.prefetches.append(UOp(CpuOp.PREFETCH, VOID, (pointers,)))


def without_prefetches(
    effects: list[UOp], loads: list[UOp], but: list[UOp] | None = None
) -> list[UOp]:
    """Return `effects` with no prefetch from an array that `loads` read, unless `but` reads it."""
    dropped, kept = (
        {base_pointers(x.operand("pointer")) for x in each} for each in (loads, but or ())
    )
    return [
        effect
        for effect in effects
        if effect.op is not CpuOp.PREFETCH or base_pointers(effect.src[0]) not in dropped - kept
    ]


def is_gather(load: UOp) -> bool:
    """Return whether a load checks each lane as it goes, so that a copy would repeat its work."""
    evenly = (CpuOp.STRIDED, CpuOp.GUARDED, CpuOp.RUNS)
    return bool(load.shape) and load.operand("pointer").op not in evenly


def largest_block(loads: list[UOp]) -> UOp | None:
    """Return the usual pointers of the largest of `loads`, if they are evenly spaced rows."""
    pointers = [load.operand("pointer") for load in loads]
    block = max(pointers, key=lambda x: math.prod(x.shape), default=None)
    if block is not None and block.op is CpuOp.GUARDED:
        block = block.operand("usual")
    return block if block and has_scalar_origin(block) and has_contiguous_rows(block) else None


def _as_word(scalar: UOp) -> UOp:
    if scalar.dtype.is_ptr():
        return scalar.bitcast(u64)
    if scalar.dtype.is_floating():
        scalar = scalar.bitcast(integer(scalar.dtype.bits, signed=False))
    return scalar.cast(u64)

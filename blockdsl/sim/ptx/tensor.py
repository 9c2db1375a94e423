"""Bulk copies (TMA) between global and shared memory: boxes of a tensor map, or plain runs.

A load signals an mbarrier. A store or reduction belongs to its thread's bulk groups: it reads
shared memory until a `wait_group.read`, and reaches global memory at a full wait or at the end.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.batch import Batch, Unit
from blockdsl.sim.floats import F32, TF32
from blockdsl.sim.groups import Groups
from blockdsl.sim.lanes import CHUNK, Array, Lanes
from blockdsl.sim.memory import Window, check_alignment, chunks_of, rows_of
from blockdsl.sim.ordering import Access
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.atomics import UPDATES, apply_updates, update_function
from blockdsl.sim.ptx.copies import Incoming
from blockdsl.sim.ptx.datatypes import S32, TYPES, U32, Type, integer_literal
from blockdsl.sim.ptx.instruction import Instruction, decodes
from blockdsl.sim.ptx.mbarrier import Mbarriers
from blockdsl.sim.ptx.proxy import AsyncProxy, track_writes
from blockdsl.sim.ptx.spaces import (
    SCOPES,
    SHARED,
    locate,
    resolve,
    resolve_shared,
    space_of,
    take_space,
)
from blockdsl.sim.ptx.special import WARP_SIZE
from blockdsl.sim.ptx.warp import aligned
from blockdsl.sim.tensormap import DATA_TYPES, RECORD, TensorMap

_PTX_NAMES = "u8 u16 u32 s32 u64 s64 f16 f32 f64 bf16 f32 f32 f32"
_ELEMENTS = dict(zip(DATA_TYPES, _PTX_NAMES.split()))
_MAP_CHUNKS = 16 * np.arange(RECORD.itemsize // 16)

# For each field that `tensormap.replace` names: the record's field, and what its codes stand for.
_FIELDS: dict[str, tuple[str, tuple[int, ...]]] = {
    "global_address": ("address", ()),
    "rank": ("rank", (1, 2, 3, 4, 5)),
    "box_dim": ("box", ()),
    "global_dim": ("dims", ()),
    "global_stride": ("strides", ()),
    "element_stride": ("element_strides", ()),
    "elemtype": ("dtype", (0, 1, 2, 3, 4, 5, 6, 7, 10, 8, 9, 11, 12)),
    "interleave_layout": ("interleave", (0, 16, 32)),
    "swizzle_mode": ("swizzle", (0, 32, 64, 128)),
    "fill_mode": ("nan_fill", (0, 1)),
}


def swizzled(addresses: Array, width: Array | int) -> Array:
    """Shared addresses under a swizzle of `width` bytes; 16 is none."""
    moved: Array = addresses ^ (addresses >> 7 & width // 16 - 1) << 4
    return moved


class BulkCopies(Unit):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.reads, self.writes = Groups(batch.geometry.size), Groups(batch.geometry.size)
        self.unacquired: set[tuple[int, int]] = set()  # (block, address) of maps made in the kernel

    def finish(self) -> None:
        for work in self.reads.pending:
            cause = "this copy is still reading shared memory when the block exits"
            raise work.site.blame(KernelFault(cause, "`cp.async.bulk.wait_group` must follow it."))
        self.writes.finisher(self.batch.geometry.index)()


class Region(NamedTuple):
    """The global side of a copy: its elements in the order of shared memory, before any swizzle."""

    type: Type
    addresses: Array  # of the elements that are inside the tensor
    inside: Array
    map: TensorMap | None = None

    def window(self, batch: Batch, access: str, lane: int) -> Window | None:
        if not len(self.addresses):
            return None
        threads = np.broadcast_to(lane, self.addresses.shape)
        size, geometry = self.type.size, batch.geometry
        origin = batch.memory.holder(self.map.pointer.address) if self.map else None
        return batch.memory.window(access, self.addresses, size, origin, threads, geometry)

    def in_shared(self, batch: Batch, start: int, lane: int) -> Access:
        swizzle = self.map.swizzle if self.map else 0
        alignment = max(128, 8 * swizzle) if self.map else 16
        threads = np.full(len(self.inside) * self.type.size // 16, lane)
        check_alignment(np.array([start]), alignment, threads, batch.geometry, "bulk copy")
        addresses = swizzled(start + 16 * np.arange(len(threads)), swizzle or 16)
        return batch.shared.locate(addresses, 16, threads)


@lru_cache(maxsize=256)
def _decode_map(encoded: bytes) -> TensorMap:
    try:
        map = TensorMap.decode(encoded)
    except ValueError as error:
        raise KernelFault(f"this is no valid tensor map: {error}") from None
    if map.interleave or map.box[0] * map.itemsize < map.swizzle:
        raise KernelFault(
            "the simulator does not know interleaved tensor maps, nor box rows shorter than "
            f"their swizzle: {map}"
        )
    return map


def _map_window(batch: Batch, access: str, address: int, lane: int) -> Window:
    threads = np.full(len(_MAP_CHUNKS), lane)
    check_alignment(np.array([address]), 64, threads, batch.geometry, "tensor map")
    return batch.memory.window(access, address + _MAP_CHUNKS, 16, None, threads, batch.geometry)


def _box(batch: Batch, lane: int, address: int, corner: list[int], loads: bool) -> Region:
    if (int(batch.geometry.block[lane]), address) in batch.unit(BulkCopies).unacquired:
        raise KernelFault("this tensor map needs a `fence.proxy.tensormap` since it was written")
    map = _decode_map(_map_window(batch, "load", address, lane).read().tobytes())
    if len(corner) != len(map.dims):
        raise KernelFault(f"{len(corner)} coordinates for a tensor map of rank {len(map.dims)}")
    if corner[0] * map.itemsize % 16:
        raise KernelFault(f"misaligned bulk copy: the box at {corner} starts inside 16 bytes")
    if not loads and min(corner) < 0:
        raise KernelFault(f"a tensor store cannot start at the negative coordinates {corner}")
    addresses, inside = np.array([map.pointer.address]), np.ones(1, bool)
    steps, strides = (1, *map.steps[1:]), (map.itemsize, *map.strides)
    for start, side, step, size, stride in zip(corner, map.box, steps, map.dims, strides):
        places = np.arange(start, start + side, step)[:, None]
        addresses = (places * stride + addresses).ravel()
        inside = ((places >= 0) & (places < size) & inside).ravel()
    return Region(TYPES[_ELEMENTS[map.dtype]], addresses[inside], inside, map)


def _regions(
    instruction: Instruction, place: str, size: str, loads: bool
) -> Callable[[Batch, Lanes], list[Region]]:
    """What gives each lane's region, for the global operand `place`."""
    if not instruction.flag("tensor"):
        address, slot = instruction.address(place), instruction.source(size, U32)
        type = instruction.type() if "reduce" in instruction.opcode else TYPES["b32"]

        def runs(batch: Batch, lanes: Lanes) -> list[Region]:
            starts = resolve(batch, lanes, address, "global")
            sizes = lanes.pick(batch.registers.defined(slot, lanes, "a copy's size"))
            check_alignment(starts | sizes, 16, lanes.index, batch.geometry, "bulk copy or size")
            spans = [start + np.arange(0, size, type.size) for start, size in zip(starts, sizes)]
            return [Region(type, span, np.ones(len(span), bool)) for span in spans]

        return runs
    instruction.flag("tile")
    rank = int(instruction.need("1d", "2d", "3d", "4d", "5d")[0])
    pointer, coordinates = instruction.vector(place, 2)
    address, _ = locate(instruction, instruction.address(pointer), "generic")
    slots = instruction.sources(coordinates, S32, rank)

    def boxes(batch: Batch, lanes: Lanes) -> list[Region]:
        columns = [lanes.pick(batch.registers.defined(s, lanes, "a coordinate")) for s in slots]
        corners = np.stack(columns, axis=1).view(np.int32).tolist()
        maps = resolve(batch, lanes, address, "global").tolist()
        return [_box(batch, *each, loads) for each in zip(lanes.index.tolist(), maps, corners)]

    return boxes


@decodes("cp.async.bulk", "cp.reduce.async.bulk")
def _bulk_copy(instruction: Instruction) -> Step:
    instruction.builder.at_start.add(track_writes)
    loads = instruction.need("global", *SHARED) != "global"
    instruction.need(*(("global",) if loads else SHARED))
    instruction.need("mbarrier::complete_tx::bytes" if loads else "bulk_group")
    count = 2 + loads + ("tensor" not in instruction.left)
    texts = instruction.operands(count + instruction.flag("L2::cache_hint"))[:count]
    regions = _regions(instruction, texts[loads], texts[min(2, count - 1)], loads)
    buffer = instruction.address(texts[not loads])
    signal = instruction.address(texts[-1]) if loads else None
    reduction = instruction.need(*UPDATES) if instruction.opcode.startswith("cp.reduce") else None
    instruction.flag("noftz")

    def step(batch: Batch, lanes: Lanes) -> None:
        starts = resolve(batch, lanes, buffer, "shared").tolist()
        signals = resolve(batch, lanes, signal, "shared") if signal else None
        for row, (lane, region) in enumerate(zip(lanes.index.tolist(), regions(batch, lanes))):
            access = region.in_shared(batch, starts[row], lane)
            kind, size = "load" if loads else "store", 16 * len(access.chunks)
            batch.counters.note_bulk(batch.pc, kind, size, region.addresses)
            if signals is not None:
                copy = Incoming(batch, access, _fetcher(region, region.window(batch, "load", lane)))
                for barrier, _ in batch.unit(Mbarriers).at(signals[[row]], lanes.index[[row]]):
                    barrier.copies.append((batch.site(), copy))
                    batch.events += 1
            else:
                update = reduction and update_function(instruction, reduction, region.type, True)
                _store(batch, lane, region, access, update or None)
            batch.unit(AsyncProxy).check(access, "writes" if loads else "reads")

    return step


def _fetcher(region: Region, window: Window | None) -> Callable[[], Array]:
    map, chunk = region.map, CHUNK[region.type.size]

    def fetch() -> Array:
        elements = np.zeros(len(region.inside), chunk)
        if map and map.nan_fill:
            elements = ~elements >> 1
        if window:
            elements[region.inside] = chunks_of(window.read())
        if map and map.dtype.startswith("tfloat32"):
            elements = TF32.encode(F32.decode(elements))
        return elements.view(np.uint8).reshape(-1, 16)

    return fetch


def _store(
    batch: Batch, lane: int, region: Region, access: Access, update: Callable[..., Array] | None
) -> None:
    window = region.window(batch, "atomic" if update else "store", lane)
    ticket, chunk = batch.shared.begin_read(access), CHUNK[region.type.size]
    data, undefined = batch.shared.peek(access)
    rows = rows_of(data.view(chunk).ravel()[region.inside])
    if undefined is not None:
        threads = np.broadcast_to(lane, len(rows))
        stored = undefined.view(chunk).ravel()[region.inside]
        batch.registers.refuse_undefined(stored, threads, "the value stored")

    def write(done: Array) -> None:
        if window and update:
            window.write(apply_updates(update, region.addresses, window.read(), [rows])[1])
        elif window:
            window.write(rows)

    copies, owner = batch.unit(BulkCopies), np.array([lane])
    copies.reads.add(batch.site(), owner, lambda done: batch.shared.finish_read(ticket))
    copies.writes.add(batch.site(), owner, write)


@decodes("cp.async.bulk.commit_group")
def _commit(instruction: Instruction) -> Step:
    def step(batch: Batch, lanes: Lanes) -> None:
        batch.unit(BulkCopies).reads.commit(lanes)
        batch.unit(BulkCopies).writes.commit(lanes)

    return step


@decodes("cp.async.bulk.wait_group")
def _wait(instruction: Instruction) -> Step:
    only_reads, newest = instruction.flag("read"), integer_literal(instruction.operands(1)[0])

    def step(batch: Batch, lanes: Lanes) -> None:
        batch.unit(BulkCopies).reads.wait(lanes, newest)
        if not only_reads:
            batch.unit(BulkCopies).writes.wait(lanes, newest)

    return step


def _map_in_shared(batch: Batch, address: int, lane: int) -> Access:
    return batch.shared.locate(address + _MAP_CHUNKS, 16, np.full(len(_MAP_CHUNKS), lane))


@decodes("tensormap.replace.tile")
def _replace_field(instruction: Instruction) -> Step:
    name, codes = _FIELDS[instruction.need(*_FIELDS)]
    instruction.need("b1024")
    type, is_array = instruction.type("b32 b64"), bool(RECORD[name].shape)
    place, *ordinal, operand = instruction.operands(2 + is_array)
    index = tuple(integer_literal(text) for text in ordinal)
    address, slot = instruction.address(place), instruction.source(operand, type)
    memory = space_of(instruction, take_space(instruction), address)

    def edited(rows: Array, value: int) -> Array:
        if codes and value >= len(codes):
            raise KernelFault(f"a tensor map's {name} has no code {value}")
        rows.reshape(-1).view(RECORD)[name][(0, *index)] = codes[value] if codes else value
        return rows

    def step(batch: Batch, lanes: Lanes) -> None:
        values = lanes.pick(batch.registers.defined(slot, lanes, "a tensor map's field")).tolist()
        find = resolve if memory == "global" else resolve_shared
        starts = find(batch, lanes, address, memory).tolist()
        for lane, start, value in zip(lanes.index.tolist(), starts, values):
            if memory == "global":
                window = _map_window(batch, "store", start, lane)
                window.write(edited(window.read(), value))
                batch.unit(BulkCopies).unacquired.add((int(batch.geometry.block[lane]), start))
            else:
                access = _map_in_shared(batch, start, lane)
                rows, undefined = batch.shared.load(access)
                batch.shared.store(access, edited(rows, value), undefined)

    return step


@decodes("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release", schedules=True)
def _publish_map(instruction: Instruction) -> Step:
    instruction.need(*SCOPES)
    target, source = (instruction.address(text) for text in instruction.operands(3)[:2])

    def run(batch: Batch, lanes: Lanes) -> None:
        leaders = Lanes(lanes.mask & (batch.geometry.lane == WARP_SIZE - 1))
        ends = resolve(batch, leaders, target, "global"), resolve(batch, leaders, source, "shared")
        for lane, to, start in zip(leaders.index.tolist(), *(end.tolist() for end in ends)):
            access = _map_in_shared(batch, start, lane)._replace(collective=True)
            rows, undefined = batch.shared.load(access)
            batch.registers.refuse_undefined(undefined, access.threads, "the tensor map")
            _map_window(batch, "store", to, lane).write(rows)
            batch.unit(BulkCopies).unacquired.add((int(batch.geometry.block[lane]), to))

    return aligned(instruction, WARP_SIZE, run)


@decodes("fence.proxy.tensormap::generic")
def _fence_map(instruction: Instruction) -> Step:
    instruction.need(*SCOPES)
    if instruction.need("acquire", "release") == "release":
        return lambda batch, lanes: None
    address = instruction.address(instruction.operands(2)[0])

    def step(batch: Batch, lanes: Lanes) -> None:
        blocks = batch.geometry.block[lanes.index].tolist()
        maps = resolve(batch, lanes, address, "global").tolist()
        batch.unit(BulkCopies).unacquired -= set(zip(blocks, maps))

    return step

"""Tensor maps inside a kernel: read by TMA, edited by `tensormap.replace`, and proxy-fenced."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.batch import Batch, Unit
from blockdsl.sim.happens_before import Access
from blockdsl.sim.lanes import Array, Lanes
from blockdsl.sim.memory import GlobalAccess, check_alignment
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.datatypes import integer_literal
from blockdsl.sim.ptx.instruction import Instruction, decodes
from blockdsl.sim.ptx.spaces import SCOPES, resolve, resolve_shared, space_of, take_space
from blockdsl.sim.ptx.special import WARP_SIZE
from blockdsl.sim.ptx.warp import aligned
from blockdsl.sim.tensormap import RECORD, TensorMap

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


class TensorMaps(Unit):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        # The (block, address) of each map that the kernel has written and not yet fenced.
        self.unacquired: set[tuple[int, int]] = set()
        # the warp that fenced it, and when
        self.acquired: dict[tuple[int, int], tuple[int, int]] = {}


def read_map(batch: Batch, address: int, lane: int) -> TensorMap:
    """Return the tensor map at `address`, checking that it was fenced if the kernel wrote it."""
    maps, clocks, block = batch.unit(TensorMaps), batch.shared.clocks, batch.geometry.block[lane]
    if (block, address) in maps.unacquired:
        raise KernelFault("this tensor map needs a `fence.proxy.tensormap` since it was written")
    warp, time = maps.acquired.get((block, address), (0, 0))
    if warp != batch.geometry.warp[lane] and time > max(
        clocks.floors[block], clocks.known[warp, lane]
    ):
        raise KernelFault("race: another warp made this tensor map, and no barrier has followed")
    return _decode_map(_map_access(batch, "load", address, lane).read().tobytes())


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


def _map_access(batch: Batch, access: str, address: int, lane: int) -> GlobalAccess:
    threads = np.full(len(_MAP_CHUNKS), lane)
    check_alignment(np.array([address]), 64, threads, batch.geometry, "tensor map")
    return batch.memory.window(access, address + _MAP_CHUNKS, 16, None, threads, batch.geometry)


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
                window = _map_access(batch, "store", start, lane)
                window.write(edited(window.read(), value))
                batch.unit(TensorMaps).unacquired.add((int(batch.geometry.block[lane]), start))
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
            _map_access(batch, "store", to, lane).write(rows)
            batch.unit(TensorMaps).unacquired.add((int(batch.geometry.block[lane]), to))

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
        unit, clocks = batch.unit(TensorMaps), batch.shared.clocks
        clocks.now += 1
        for key, warp in zip(zip(blocks, maps), batch.geometry.warp[lanes.index].tolist()):
            if key in unit.unacquired:
                unit.unacquired.remove(key)
                unit.acquired[key] = warp, clocks.now

    return step

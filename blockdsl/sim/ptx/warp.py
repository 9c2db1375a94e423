"""Instructions in which the threads of a warp exchange values: shuffles, votes and reductions.

Each waits until the threads in its member mask have all reached it, or have exited. Only
`bar.warp.sync` also orders their accesses to memory.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Array, Lanes, first
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.datatypes import PRED, U32, Type
from blockdsl.sim.ptx.instruction import Instruction, decodes
from blockdsl.sim.ptx.integer import REDUCTIONS
from blockdsl.sim.ptx.special import WARP_SIZE
from blockdsl.sim.registers import all_bits, no_bits, undefined_if_any

_LANE_BITS = np.uint32(1) << np.arange(WARP_SIZE, dtype=np.uint32)
_EVERY_LANE = 0xFFFFFFFF


def _synchronised(
    instruction: Instruction, mask: str, run: Callable[[Batch, Lanes, Array], None]
) -> Step:
    """Return a step that calls `run` with the member masks, once the members have converged."""
    instruction.need("sync")
    slot = instruction.source(mask, U32)

    def step(batch: Batch, lanes: Lanes) -> bool:
        members = batch.registers.defined(slot, lanes, "a member mask")
        if len(members) > 1 or members[0] != _EVERY_LANE:
            outsiders = lanes.where(members & _LANE_BITS[batch.geometry.lane] == 0)
            if outsiders:
                who = batch.geometry.describe(first(outsiders.mask))
                raise KernelFault(f"{who} is not in its own member mask")
        if batch.converge(lanes, WARP_SIZE, members):
            return True
        run(batch, lanes, members)
        return False

    return step


def _two_targets(instruction: Instruction, text: str, type: Type) -> tuple[int, int | None]:
    value, _, flag = (part.strip() for part in text.partition("|"))
    return instruction.target(value, type), instruction.target(flag, PRED) if flag else None


def _ballot(batch: Batch, votes: Array) -> Array:
    """Return, for each lane, a word with a bit for each true vote in its warp."""
    packed = np.packbits(batch.geometry.by_warp(votes), axis=1, bitorder="little")
    return packed.view(np.uint32).repeat(WARP_SIZE)


def _partners(batch: Batch, lanes: Lanes, members: Array) -> Array:
    """Return a row for each lane, saying which lanes of its warp take part with it."""
    partners: Array = (_ballot(batch, lanes.mask) & members)[:, None] & _LANE_BITS != 0
    return partners


def _warp_values(batch: Batch, values: Array) -> Array:
    """Return a row for each lane, with the values of its whole warp."""
    return batch.geometry.by_warp(values).repeat(WARP_SIZE, axis=0)


def _write_pooled(
    batch: Batch, lanes: Lanes, members: Array, source: int, target: int, value: Array
) -> None:
    """Write a result that is undefined if the operand of any member is."""
    undefined = batch.registers.undefined[source]
    if undefined is not None:
        tainted = _ballot(batch, lanes.mask & (undefined != 0)) & members
        undefined = undefined_if_any([tainted], value.dtype)
    batch.registers.write(target, value, undefined, lanes)


@decodes("bar.warp", schedules=True)
def _warp_barrier(instruction: Instruction) -> Step:
    def run(batch: Batch, lanes: Lanes, members: Array) -> None:
        batch.shared.clocks.sync_warps(lanes.index)

    return _synchronised(instruction, instruction.operands(1)[0], run)


@decodes("shfl", schedules=True)
def _shuffle(instruction: Instruction) -> Step:
    mode, type = instruction.need("up", "down", "bfly", "idx"), instruction.type("b32")
    results, *texts, mask = instruction.operands(5)
    source, distance, limits = (instruction.source(text, type) for text in texts)
    target, flag = _two_targets(instruction, results, type)

    def run(batch: Batch, lanes: Lanes, members: Array) -> None:
        registers, geometry, lane = batch.registers, batch.geometry, batch.geometry.lane
        b, c = (registers.values[slot].astype(np.int64) for slot in (distance, limits))
        # As the manual names them: c packs the last lane to read, and a mask of a lane's segment.
        b, segment = b & 31, c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        if mode == "idx":
            other = lane & segment | b & ~segment
        else:
            other = lane ^ b if mode == "bfly" else lane + (b if mode == "down" else -b)
        valid = other >= bound if mode == "up" else other <= bound
        other = np.where(valid, other, lane)
        index = geometry.index - lane + other
        unsure = undefined_if_any(
            [registers.undefined[distance], registers.undefined[limits]], type.bits
        )
        undefined = registers.undefined[source]
        if undefined is not None:
            undefined = geometry.by_warp(undefined).take(index)
        if unsure is not None:
            undefined = unsure if undefined is None else undefined | unsure
        if not lanes.everyone or len(members) > 1 or members[0] != _EVERY_LANE:
            present = lanes.mask[index] & (members & _LANE_BITS[other] != 0)
            known = no_bits(type.bits) if undefined is None else undefined
            undefined = np.where(present, known, all_bits(type.bits))
        registers.write(
            target, geometry.by_warp(registers.values[source]).take(index), undefined, lanes
        )
        if flag is not None:
            registers.write(flag, valid, undefined_if_any([unsure], PRED.bits), lanes)

    return _synchronised(instruction, mask, run)


@decodes("vote", schedules=True)
def _vote(instruction: Instruction) -> Step:
    mode = instruction.need("all", "any", "uni", "ballot")
    type = instruction.type("b32" if mode == "ballot" else "pred")
    result, vote, mask = instruction.operands(3)
    source, target = instruction.source(vote, PRED), instruction.target(result, type)

    def run(batch: Batch, lanes: Lanes, members: Array) -> None:
        voters = _ballot(batch, lanes.mask) & members
        ayes = _ballot(batch, batch.registers.values[source]) & voters
        every, none = ayes == voters, ayes == 0
        value = {"all": every, "any": ~none, "uni": every | none, "ballot": ayes}[mode]
        _write_pooled(batch, lanes, members, source, target, value)

    return _synchronised(instruction, mask, run)


@decodes("redux", schedules=True)
def _reduce(instruction: Instruction) -> Step:
    name = instruction.need(*REDUCTIONS)
    type, (result, value, mask) = instruction.type("u32 s32 b32"), instruction.operands(3)
    source, target = instruction.source(value, type), instruction.target(result, type)
    limits = np.iinfo(type.view)
    identity = {"min": limits.max, "max": limits.min, "and": limits.max + limits.min}.get(name, 0)
    function = REDUCTIONS[name]

    def run(batch: Batch, lanes: Lanes, members: Array) -> None:
        values = _warp_values(batch, batch.registers.values[source].view(type.view))
        where = _partners(batch, lanes, members)
        total = function.reduce(values, axis=1, dtype=type.view, initial=identity, where=where)
        _write_pooled(batch, lanes, members, source, target, total.view(type.bits))

    return _synchronised(instruction, mask, run)


@decodes("match", schedules=True)
def _match(instruction: Instruction) -> Step:
    wants_all, type = instruction.need("any", "all") == "all", instruction.type("b32 b64")
    results, value, mask = instruction.operands(3)
    source = instruction.source(value, type)
    target, flag = _two_targets(instruction, results, U32)

    def run(batch: Batch, lanes: Lanes, members: Array) -> None:
        own, partners = batch.registers.values[source], _partners(batch, lanes, members)
        alike = partners & (_warp_values(batch, own) == own[:, None])
        matches, unanimous = alike @ _LANE_BITS, (alike == partners).all(axis=1)
        if flag is not None:
            _write_pooled(batch, lanes, members, source, flag, unanimous)
        matches = matches * unanimous if wants_all else matches
        _write_pooled(batch, lanes, members, source, target, matches)

    return _synchronised(instruction, mask, run)


@decodes("elect", schedules=True)
def _elect(instruction: Instruction) -> Step:
    """Decode `elect.sync`, which here always elects the lowest member."""
    results, mask = instruction.operands(2)
    target, flag = _two_targets(instruction, results, U32)
    if flag is None:
        raise instruction.unknown("it needs a predicate to set")

    def run(batch: Batch, lanes: Lanes, members: Array) -> None:
        voters = _ballot(batch, lanes.mask) & members
        leader = (np.frexp(np.bitwise_and(voters, ~voters + 1))[1] - 1).astype(np.uint32)
        batch.registers.write(target, leader, None, lanes)
        batch.registers.write(flag, leader == batch.geometry.lane, None, lanes)

    return _synchronised(instruction, mask, run)


@decodes("activemask")
def _active_mask(instruction: Instruction) -> Step:
    target = instruction.target(instruction.operands(1)[0], instruction.type("b32"))
    return lambda batch, lanes: batch.registers.write(
        target, _ballot(batch, lanes.mask), None, lanes
    )


def aligned(instruction: Instruction, size: int, run: Callable[[Batch, Lanes], None]) -> Step:
    """Return the step of a `.sync.aligned` instruction, run by whole groups of `size` threads."""
    instruction.need("sync")
    instruction.need("aligned")

    def step(batch: Batch, lanes: Lanes) -> bool:
        if batch.geometry.width % size:
            raise KernelFault(f"this needs a block whose threads are a multiple of {size}")
        if not lanes.everyone:
            if batch.converge(lanes, size):
                return True
            groups = lanes.mask.reshape(-1, size)
            if partial := lanes.where(~groups.all(axis=1).repeat(size)):
                who = batch.geometry.describe(first(partial.mask))
                raise KernelFault(f"{who} executes this without the rest of its {size} threads")
        run(batch, lanes)
        return False

    return step

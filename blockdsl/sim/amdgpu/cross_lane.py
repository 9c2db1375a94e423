"""Cross-lane instructions: DPP, `ds_bpermute`, `ds_swizzle`, `readlane`, `permlane` and ballots.

All the wave's threads must reach such an instruction together. A value read from a lane that has
exited, or that never existed, is undefined.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.amdgpu.accesses import at_pointer, read
from blockdsl.sim.amdgpu.chips import CDNA, RDNA
from blockdsl.sim.amdgpu.decoder import Call, Decoder, Value, intrinsic
from blockdsl.sim.amdgpu.syntax import Scalar
from blockdsl.sim.amdgpu.vectors import reinterpret
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Array, Lanes, first, some
from blockdsl.sim.registers import all_bits, no_bits

ROW = 16  # lanes


def _move(
    decoder: Decoder,
    values: Value,
    sources: Array | Callable[[Batch, Lanes], Array],
    *operands: Value,
    picks: Array | None = None,
) -> Value:
    """Emit a shuffle, in which each lane reads from the lane of its wave that `sources` names.

    It reads the first of `values`, or the one that its entry in `picks` selects.
    """
    result, size = decoder.fresh(values.type[:1]), decoder.chip.wave_size
    decoder.may_yield(values, result, *operands)
    dtype = values.type[0].dtype

    def step(batch: Batch, lanes: Lanes) -> bool:
        if batch.converge(lanes, size):
            return True
        geometry, registers = batch.geometry, batch.registers
        wanted = sources(batch, lanes) if callable(sources) else sources[geometry.lane]
        rows = np.arange(geometry.size) - geometry.lane + wanted
        where = rows, 0 if picks is None else picks[geometry.lane]
        table, undefined = registers.read_columns(values.slots)
        bad = None if undefined is None else undefined[where]
        if not lanes.everyone:
            bad = np.where(
                lanes.mask[rows], no_bits(dtype) if bad is None else bad, all_bits(dtype)
            )
        registers.write(result.slots[0], table[where], bad, lanes)
        return False

    decoder.emit(step)
    return result


def _side_by_side(*values: Value) -> Value:
    return Value(values[0].type * len(values), tuple(value.slots[0] for value in values))


@intrinsic("amdgcn.ds.bpermute")
def permute_backward(decoder: Decoder, call: Call) -> Value:
    address, value = call.args

    def sources(batch: Batch, lanes: Lanes) -> Array:
        wanted = batch.registers.defined(address.slots[0], lanes, "a lane's number")
        return (wanted >> 2).astype(np.int64) % decoder.chip.wave_size

    return _move(decoder, value, sources, address)


@intrinsic("amdgcn.readlane")
def read_lane(decoder: Decoder, call: Call) -> Value:
    value, lane = call.args

    def sources(batch: Batch, lanes: Lanes) -> Array:
        wanted = batch.registers.defined(lane.slots[0], lanes, "a lane's number")
        rows = batch.geometry.by_warp(wanted)
        if some(apart := (rows != rows[:, :1]).ravel() & lanes.mask):
            who = batch.geometry.describe(first(apart))
            raise KernelFault(f"{who} asks `readlane` for another lane than the rest of its wave")
        return wanted.astype(np.int64) % decoder.chip.wave_size

    return _move(decoder, value, sources, lane)


@intrinsic("amdgcn.readfirstlane")
def read_first_lane(decoder: Decoder, call: Call) -> Value:
    def sources(batch: Batch, lanes: Lanes) -> Array:
        firsts: Array = batch.geometry.by_warp(lanes.mask).argmax(axis=1)
        return firsts.repeat(decoder.chip.wave_size)

    return _move(decoder, call.args[0], sources)


def _dpp_sources(control: int, lane: Array, is_cdna: bool) -> Any:
    """Return the lane that each lane reads under a DPP control, or -1 if there is none."""
    row, at, count = lane // ROW * ROW, lane % ROW, control % ROW
    shifted = {0x100: at + count, 0x110: at - count}.get(control - count)
    if control < 0x100:  # quad_perm
        return lane // 4 * 4 + (control >> 2 * (lane % 4) & 3)
    if shifted is not None and count:  # row_shl, row_shr
        return np.where((shifted >= 0) & (shifted < ROW), row + shifted, -1)
    if control in range(0x121, 0x130):  # row_ror
        return row + (at - count) % ROW
    if control in (0x140, 0x141):  # row_mirror, row_half_mirror
        return lane ^ (15 if control == 0x140 else 7)
    if control - count == 0x150:  # row_newbcast on CDNA, row_share on RDNA
        return row + count
    if control - count == 0x160 and not is_cdna:  # row_xmask
        return lane ^ count
    if control in (0x142, 0x143) and is_cdna:  # row_bcast:15, row_bcast:31
        return row - 1 if control == 0x142 else np.where(lane < 32, -1, 31)
    raise KernelFault(f"this chip has no DPP control {control:#x} that the simulator knows")


@intrinsic("amdgcn.update.dpp")
def data_parallel_move(decoder: Decoder, call: Call) -> Value:
    """Decode a DPP move. A masked-off lane keeps `old`; one with no source keeps it or gets 0."""
    old, value = call.args[:2]
    control, rows, banks, zero_fill = map(decoder.immediate, call.args[2:])
    lane = np.arange(decoder.chip.wave_size)
    sources = _dpp_sources(control, lane, decoder.chip.generation in CDNA)
    enabled = (rows >> lane // ROW) & (banks >> lane % ROW // 4) & 1 == 1
    picks = np.where(enabled, np.where(sources >= 0, 0, 1 + zero_fill), 1)
    zero = Value(old.type, (decoder.constant(old.type[0], 0),))
    choices = _side_by_side(value, old, zero)
    return _move(decoder, choices, np.where(picks, lane, sources), picks=picks)


@intrinsic("amdgcn.ds.swizzle")
def swizzle(decoder: Decoder, call: Call) -> Value:
    """Decode `ds_swizzle`'s bit mode, which ANDs, ORs and XORs the low 5 bits of the lane."""
    pattern, lane = decoder.immediate(call.args[1]), np.arange(decoder.chip.wave_size)
    if pattern >> 15:
        raise KernelFault("the simulator has only the bit mode of `ds_swizzle`")
    sources = (lane & (pattern & 31 | 32) | pattern >> 5 & 31) ^ pattern >> 10
    return _move(decoder, call.args[0], sources)


@intrinsic("amdgcn.permlane16", "amdgcn.permlanex16", chips=RDNA)
def permute_row(decoder: Decoder, call: Call) -> Value:
    """Decode `permlane16`: four bits for each lane pick a lane of its row, or of the other."""
    lane = np.arange(decoder.chip.wave_size)
    selectors = np.array([decoder.immediate(half) for half in call.args[2:4]])
    row = lane // ROW * ROW ^ (ROW if "x16" in call.name else 0)
    return _move(decoder, call.args[1], row + (selectors[lane % ROW // 8] >> lane % 8 * 4 & 15))


@intrinsic("amdgcn.permlane16.swap", "amdgcn.permlane32.swap", chips="cdna4")
def swap_halves(decoder: Decoder, call: Call) -> Value:
    """Swap the first operand's odd runs of 16 or 32 lanes with the second's even runs."""
    lane, run = np.arange(decoder.chip.wave_size), 16 if "16" in call.name else 32
    both, odd = _side_by_side(*call.args[:2]), lane // run % 2
    return _side_by_side(*(_move(decoder, both, s, picks=odd) for s in (lane & ~run, lane | run)))


@intrinsic("amdgcn.ballot")
def ballot(decoder: Decoder, call: Call) -> Value:
    result, size, dtype = decoder.fresh(call.type), decoder.chip.wave_size, call.type[0].dtype
    decoder.may_yield(result, *call.args)

    def step(batch: Batch, lanes: Lanes) -> bool:
        if batch.converge(lanes, size):
            return True
        votes = batch.registers.defined(call.args[0].slots[0], lanes, "a vote") & lanes.mask
        bits = batch.geometry.by_warp(votes).astype(dtype) << np.arange(size, dtype=dtype)
        batch.registers.write(result.slots[0], bits.sum(1, dtype=dtype).repeat(size), None, lanes)
        return False

    decoder.emit(step)
    return result


@intrinsic("amdgcn.ds.read.tr16.b64", "amdgcn.ds.read.tr8.b64", chips="cdna4")
def read_transposed(decoder: Decoder, call: Call) -> Value:
    """Decode a transposing LDS load.

    What 16 lanes read, laid end to end, is a matrix of 16 columns. Each lane gets one column.
    """
    bits, lane = 16 if "tr16" in call.name else 8, np.arange(decoder.chip.wave_size)
    type = (Scalar("int", bits),) * (64 // bits)
    loaded = read(decoder, at_pointer(call.args[0], 8), type)
    column = []
    for row in range(len(type)):
        holder, element = np.divmod(row * ROW + lane % ROW, len(type))
        column.append(_move(decoder, loaded, lane // ROW * ROW + holder, picks=element))
    return reinterpret(decoder, _side_by_side(*column), call.type)

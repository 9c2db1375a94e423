"""Addresses, loads, stores and atomics in global memory and LDS, and the barriers that order them.

A buffer instruction adds a 32-bit offset to a resource's address, and does nothing in the lanes
whose offset is past the resource's size. That is how compilers mask: they give every resource a
size of 2 GiB, and masked-off lanes an offset just beyond. Any other offset out of such a range is
an access that the program did mean, so a checked launch reports it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.amdgpu.decoder import Call, Decoder, Value, instruction, intrinsic
from blockdsl.sim.amdgpu.integers import binary_function, signed, wrapped
from blockdsl.sim.amdgpu.reals import float_function
from blockdsl.sim.amdgpu.syntax import BOOL, CONSTANT, GLOBAL, I64, LDS, Cursor, Type, byte_size
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Array, Geometry, Lanes, first, some
from blockdsl.sim.memory import apply_in_order

NO_REAL_LIMIT = (1 << 31) - 2
MASKED_OFF = range(1 << 31, (1 << 31) + (1 << 16))  # an instruction may add a constant
WIDEST = 16
HIDDEN_ARGUMENTS, DISPATCH_PACKET = 1 << 8, 1 << 9  # their addresses here


class Place(NamedTuple):
    """`find` gives the lanes that take part, if any, and their int64 addresses."""

    space: int
    slot: int  # has the pointer's origin
    align: int
    find: Callable[[Batch, Lanes], tuple[Lanes, Array] | None]

    def pieces(self, type: Type) -> tuple[int, range]:
        """An access is split into the widest that its promised alignment allows."""
        total = byte_size(type)
        size = min(self.align, total & -total, WIDEST)
        return size, range(0, total, size)


def at_pointer(pointer: Value, align: int) -> Place:
    slot, space = pointer.slots[0], pointer.type[0].space
    if space not in (GLOBAL, LDS):
        raise KernelFault(f"the simulator has no memory in address space {space}")

    def find(batch: Batch, lanes: Lanes) -> tuple[Lanes, Array]:
        addresses = batch.registers.defined(slot, lanes, "an address")
        return lanes, lanes.pick(addresses).astype(np.int64)

    return Place(space, slot, align, find)


def _aligned(pointer: Value, cursor: Cursor) -> Place:
    return at_pointer(pointer, int(cursor.after("align") or WIDEST))


def _in_buffer(resource: Value, offset: Value, scalar_offset: Value, type: Type) -> Place:
    slots, size = resource.slots + offset.slots + scalar_offset.slots, byte_size(type)

    def find(batch: Batch, lanes: Lanes) -> tuple[Lanes, Array] | None:
        undefined = batch.registers.undefined[offset.slots[0]]
        if undefined is not None and some(bad := lanes.mask & (undefined != 0)):
            who = batch.geometry.describe(first(bad))
            raise KernelFault(
                f"access out of bounds: its offset is poison, in {who}",
                "The offset has overflowed 32 bits, or depends on memory that nothing has written.",
            )
        base, limit, own, common = (
            batch.registers.defined(slot, lanes, "an address").astype(np.int64) for slot in slots
        )
        at = own + common
        inside = at + size <= limit
        if batch.memory.checked and some(~inside):
            masked = (own >= MASKED_OFF.start) & (own < MASKED_OFF.stop)
            stray = ~inside & ~masked & (limit >= NO_REAL_LIMIT)
            inside, at = inside | stray, np.where(stray, at.astype(np.int32), at)
        taking = lanes.where(inside)
        return None if taking is None else (taking, taking.pick(base + at))

    return Place(GLOBAL, slots[0], WIDEST, find)


@instruction("getelementptr")
def element_pointer(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    cursor.flags()
    strides = cursor.strides()
    cursor.expect(",")
    pointer, *indices = decoder.operands(cursor)
    scalar, widths = pointer.type[0], [index.type[0].bits for index in indices]

    def move(address: Array, *counts: Array) -> Array:
        for count, bits, stride in zip(counts, widths, strides):
            address = address + wrapped(signed(count, bits).astype(np.int64) * stride, scalar)
        return address

    if all(value.slots[0] in decoder.known for value in (pointer, *indices)):
        moved = move(*(decoder.plan.values[value.slots[0]] for value in (pointer, *indices)))
        return Value(pointer.type, (decoder.constant(scalar, int(moved[0])),))
    origin = pointer if scalar.space == GLOBAL else None
    return decoder.elementwise(pointer.type, move, pointer, *indices, origin=origin)


@intrinsic("amdgcn.make.buffer.rsrc")
def make_resource(decoder: Decoder, call: Call) -> Value:
    pointer, stride, size, _ = call.args
    if decoder.immediate(stride):
        raise KernelFault("the simulator has raw buffers only, whose stride is 0")
    limit = decoder.elementwise((I64,), lambda x: x.astype(np.uint64), size)
    return Value(call.type, pointer.slots + limit.slots)


def read(decoder: Decoder, place: Place, type: Type, polls: bool = False) -> Value:
    """Lanes that take no part get zeros."""
    result, dtype, (size, starts) = decoder.fresh(type), type[0].dtype, place.pieces(type)

    def step(batch: Batch, lanes: Lanes) -> None:
        rows = np.zeros((batch.geometry.size, starts.stop), np.uint8)
        undefined = None
        if found := place.find(batch, lanes):
            threads = found[0].index
            where = slice(None) if found[0].everyone else threads
            for start in starts:
                at, columns = found[1] + start, slice(start, start + size)
                if place.space == GLOBAL:
                    window = batch.global_access("load", at, size, threads, place.slot, polls)
                    rows[where, columns] = window.read()
                    continue
                access = batch.shared_access("load", at, size, threads)
                rows[where, columns], bad = batch.shared.load(access)
                if bad is not None:
                    undefined = np.zeros_like(rows) if undefined is None else undefined
                    undefined[where, columns] = bad
        batch.polled |= polls
        undefined = None if undefined is None else undefined.view(dtype)
        batch.registers.write_columns(result.slots, rows.view(dtype), undefined, lanes)

    decoder.released = False
    decoder.emit(step)
    return result


def _write(decoder: Decoder, place: Place, value: Value, volatile: bool = False) -> None:
    size, starts = place.pieces(value.type)

    def step(batch: Batch, lanes: Lanes) -> None:
        if not (found := place.find(batch, lanes)):
            return
        threads = found[0].index
        rows, undefined = batch.registers.read_columns(value.slots)
        rows = found[0].pick(rows).view(np.uint8)
        undefined = None if undefined is None else found[0].pick(undefined).view(np.uint8)
        for start in starts:
            at, piece = found[1] + start, np.ascontiguousarray(rows[:, start : start + size])
            bad = None if undefined is None else undefined[:, start : start + size].copy()
            if place.space == GLOBAL:
                window = batch.global_access("store", at, size, threads, place.slot, volatile)
                batch.registers.refuse_undefined(bad, threads, "a stored value")
                window.write(piece)
            else:
                batch.shared.store(batch.shared_access("store", at, size, threads), piece, bad)

    decoder.released = False
    decoder.emit(step)


@instruction("load")
def load(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    flags, type = cursor.flags(), cursor.type()
    cursor.expect(",")
    pointer = decoder.typed(cursor)
    if pointer.type[0].space == CONSTANT:
        return _launch_field(decoder, decoder.immediate(pointer), type)
    return read(decoder, _aligned(pointer, cursor), type, polls=bool(flags))


@intrinsic("amdgcn.implicitarg.ptr", "amdgcn.dispatch.ptr")
def launch_table(decoder: Decoder, call: Call) -> Value:
    address = HIDDEN_ARGUMENTS if "implicitarg" in call.name else DISPATCH_PACKET
    return Value(call.type, (decoder.constant(call.type[0], address),))


def _launch_field(decoder: Decoder, address: int, type: Type) -> Value:
    """The sizes that the runtime writes for a launch, as of code object version 5."""

    def compute(geometry: Geometry) -> Array:
        fields = {}
        for axis, (groups, threads) in enumerate(zip(geometry.grid, geometry.shape)):
            fields[HIDDEN_ARGUMENTS + 4 * axis, 4] = groups
            fields[HIDDEN_ARGUMENTS + 12 + 2 * axis, 2] = threads
            fields[DISPATCH_PACKET + 4 + 2 * axis, 2] = threads
            fields[DISPATCH_PACKET + 12 + 4 * axis, 4] = groups * threads
        if (address, byte_size(type)) not in fields:
            raise KernelFault("the kernel reads a hidden argument that the simulator lacks")
        return np.array([fields[address, byte_size(type)]])

    return decoder.input(type, compute)


@instruction("store")
def store(decoder: Decoder, opcode: str, cursor: Cursor) -> None:
    flags, value = cursor.flags(), decoder.typed(cursor)
    cursor.expect(",")
    _write(decoder, _aligned(decoder.typed(cursor), cursor), value, volatile=bool(flags))


@intrinsic("amdgcn.raw.ptr.buffer.load")
def buffer_load(decoder: Decoder, call: Call) -> Value:
    if "lds" in call.name:
        raise KernelFault("unknown instruction: the simulator has no loads straight into LDS")
    resource, offset, scalar_offset, caching = call.args
    place = _in_buffer(resource, offset, scalar_offset, call.type)
    return read(decoder, place, call.type, polls=bool(decoder.immediate(caching)))


@intrinsic("amdgcn.raw.ptr.buffer.store")
def buffer_store(decoder: Decoder, call: Call) -> None:
    value, resource, offset, scalar_offset, _ = call.args
    _write(decoder, _in_buffer(resource, offset, scalar_offset, value.type), value)


def _update(decoder: Decoder, place: Place, kind: str, *operands: Value) -> Value:
    """An atomic, which gives what memory held. "cmpswap" takes the new value, then the expected."""
    type = operands[0].type
    result, dtype, size = decoder.fresh(type), type[0].dtype, byte_size(type)
    function: Callable[..., Array]
    if kind in ("xchg", "swap", "cmpswap"):
        function = _exchange
    elif kind[0] == "f":
        function = float_function({"fmax": "maxnum", "fmin": "minnum"}.get(kind, kind), type[0])
    else:
        function = binary_function({"max": "smax", "min": "smin"}.get(kind, kind), type[0])

    def run(batch: Batch, taking: Lanes, at: Array) -> Array:
        threads, inputs = taking.index, []
        for operand in operands:
            rows, undefined = batch.registers.read_columns(operand.slots)
            bad = None if undefined is None else taking.pick(undefined)
            batch.registers.refuse_undefined(bad, threads, "an atomic's operand")
            inputs.append(taking.pick(rows))
        if place.space == GLOBAL:
            window = batch.global_access("atomic", at, size, threads, place.slot)
            current = window.read().view(dtype)
        else:
            access = batch.shared_access("atomic", at, size, threads)
            held, undefined = batch.shared.load(access, atomic=True)
            batch.registers.refuse_undefined(undefined, threads, "the target of an atomic")
            current = held.view(dtype)
        seen, final = apply_in_order(
            at, current, lambda old, rows: function(old, *(x[rows] for x in inputs))
        )
        if place.space == LDS:
            batch.shared.store(access, final.view(np.uint8), None, atomic=True)
        elif some(final != current):  # a lock that stays taken is no progress
            window.write(final.view(np.uint8))
        return taking.spread(seen)

    def step(batch: Batch, lanes: Lanes) -> None:
        found = place.find(batch, lanes)
        seen = run(batch, *found) if found else np.zeros((1, len(type)), dtype)
        batch.polled = True
        batch.registers.write_columns(result.slots, seen, None, lanes)

    decoder.released = False
    decoder.emit(step)
    return result


def _exchange(old: Array, new: Array, expected: Array | None = None) -> Array:
    return new if expected is None else np.where(old == expected, new, old)


@instruction("atomicrmw", "cmpxchg")
def atomic(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    flags = cursor.flags()
    pointer, *operands = decoder.operands(cursor)
    if opcode == "atomicrmw":
        return _update(decoder, _aligned(pointer, cursor), flags[-1], *operands)
    old = _update(decoder, _aligned(pointer, cursor), "cmpswap", *reversed(operands))
    swapped = decoder.elementwise((BOOL,), np.equal, old, operands[0])
    return Value(old.type + swapped.type, old.slots + swapped.slots)


@intrinsic("amdgcn.raw.ptr.buffer.atomic")
def buffer_atomic(decoder: Decoder, call: Call) -> Value:
    *operands, resource, offset, scalar_offset, _ = call.args
    place = _in_buffer(resource, offset, scalar_offset, call.type)
    return _update(decoder, place, call.name.split(".")[5], *operands)


@instruction("fence")
def fence(decoder: Decoder, opcode: str, cursor: Cursor) -> None:
    """A wave runs in lockstep, so any fence orders the accesses of its own lanes."""
    decoder.released |= _orders_block(decoder.site.text, "release")
    if "singlethread" not in decoder.site.text and not _is_barrier(decoder.following[0]):
        decoder.emit(lambda batch, lanes: batch.shared.clocks.sync_warps(lanes.index))


def _is_barrier(text: str) -> bool:
    return "@llvm.amdgcn.s.barrier" in text


def _orders_block(text: str, half: str) -> bool:
    wide = text.startswith("fence") and "wavefront" not in text and "singlethread" not in text
    return wide and text.endswith((half, "acq_rel", "seq_cst"))


@intrinsic("amdgcn.s.barrier")
def barrier(decoder: Decoder, call: Call) -> None:
    """It orders memory only between a release fence and an acquire fence; bare, it orders nothing.

    RDNA 4 may split it into `signal` and `wait`.
    """
    acquired = any(_orders_block(text, "acquire") for text in decoder.following)
    if decoder.released and acquired and not call.name.endswith("signal"):
        decoder.may_part()
        decoder.emit(lambda batch, lanes: batch.barrier(lanes))


@intrinsic("amdgcn.wave.barrier", "amdgcn.sched.barrier", "amdgcn.sched.group.barrier", "assume")
@intrinsic("amdgcn.iglp.opt", "amdgcn.s.setprio", "amdgcn.s.sleep", "amdgcn.s.waitcnt")
@intrinsic("experimental.noalias.scope.decl")
def advice(decoder: Decoder, call: Call) -> None:
    """These steer the optimiser or the scheduler, and change no result."""

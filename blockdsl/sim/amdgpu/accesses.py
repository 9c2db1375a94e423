"""Addresses, loads, stores and atomics in global memory and LDS (AMD's shared memory).

A buffer instruction adds a 32-bit offset to a buffer resource's address, and does nothing in the
lanes whose offset is past the resource's size. Compilers use that for masking: they give every
resource a size of 2 GiB, and masked-off lanes an offset just beyond it. Any other offset outside
such a resource is an access that the program did intend, so a checked launch reports it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim import accesses
from blockdsl.sim.amdgpu.decoder import Call, Decoder, Value, instruction, intrinsic
from blockdsl.sim.amdgpu.dispatch import launch_field
from blockdsl.sim.amdgpu.fences import ordering_between_groups
from blockdsl.sim.amdgpu.floating import float_function
from blockdsl.sim.amdgpu.integers import binary_function, signed, wrapped
from blockdsl.sim.amdgpu.syntax import BOOL, CONSTANT, GLOBAL, I64, LDS, Cursor, Type, byte_size
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Array, Lanes, first, some
from blockdsl.sim.shared import WIDEST

NO_REAL_LIMIT = (1 << 31) - 2  # a resource this large is used only for masking
MASKED_OFF = range(1 << 31, (1 << 31) + (1 << 16))  # an instruction may add a constant
BYPASSING = 0b11100  # the cache bits of a buffer store that take it past the caches, on any chip
_MEMORIES = {GLOBAL: "global", LDS: "shared"}


class Place(NamedTuple):
    """An address operand. `find` returns the lanes that take part, if any, and their addresses."""

    memory: str
    slot: int  # the register that has the pointer's origin
    align: int
    find: Callable[[Batch, Lanes], tuple[Lanes, Array] | None]

    def pieces(
        self, type: Type, lanes: Lanes, addresses: Array, ordering: str | None
    ) -> Iterator[tuple[slice, accesses.Request]]:
        """Split an access into the widest pieces that its alignment allows.

        Yield each piece's range of bytes, with its request.
        """
        total = byte_size(type)
        size = min(self.align, total & -total, WIDEST)
        # in LDS it does not prevent a race
        ordering = ordering if self.memory == "global" else None
        for start in range(0, total, size):
            at = addresses + start
            request = accesses.Request(self.memory, at, size, lanes.index, self.slot, ordering)
            yield slice(start, start + size), request


def at_pointer(pointer: Value, align: int) -> Place:
    slot, space = pointer.slots[0], pointer.type[0].space
    if space not in _MEMORIES:
        raise KernelFault(f"the simulator has no memory in address space {space}")

    def find(batch: Batch, lanes: Lanes) -> tuple[Lanes, Array]:
        addresses = batch.registers.defined(slot, lanes, "an address")
        return lanes, lanes.pick(addresses).astype(np.int64)

    return Place(_MEMORIES[space], slot, align, find)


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

    return Place("global", slots[0], WIDEST, find)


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
    """Emit a load. The lanes that take no part get zeros."""
    result, dtype = decoder.fresh(type), type[0].dtype
    ordering = ordering_between_groups(decoder.site.text) if polls else None

    def step(batch: Batch, lanes: Lanes) -> None:
        rows = np.zeros((batch.geometry.size, byte_size(type)), np.uint8)
        undefined = None
        if found := place.find(batch, lanes):
            taking, addresses = found
            where = slice(None) if taking.everyone else taking.index
            for columns, request in place.pieces(type, taking, addresses, ordering):
                rows[where, columns], bad = accesses.load(batch, request)
                if bad is not None:
                    undefined = np.zeros_like(rows) if undefined is None else undefined
                    undefined[where, columns] = bad
        batch.polled |= polls
        undefined = None if undefined is None else undefined.view(dtype)
        batch.registers.write_columns(result.slots, rows.view(dtype), undefined, lanes)

    decoder.released = False
    decoder.emit(step)
    return result


def _bytes_of(batch: Batch, lanes: Lanes, value: Value) -> tuple[Array, Array | None]:
    """Return the bytes of `value`, in a row for each of `lanes`, and their undefined bits."""
    rows, undefined = batch.registers.read_columns(value.slots)
    bad = None if undefined is None else lanes.pick(undefined).view(np.uint8)
    return lanes.pick(rows).view(np.uint8), bad


def _write(decoder: Decoder, place: Place, value: Value, volatile: bool) -> None:
    ordering = ordering_between_groups(decoder.site.text) if volatile else None

    def step(batch: Batch, lanes: Lanes) -> None:
        if not (found := place.find(batch, lanes)):
            return
        taking, addresses = found
        rows, undefined = _bytes_of(batch, taking, value)
        for columns, request in place.pieces(value.type, taking, addresses, ordering):
            bad = None if undefined is None else undefined[:, columns].copy()
            accesses.store(batch, request, np.ascontiguousarray(rows[:, columns]), bad)

    decoder.released = False
    decoder.emit(step)


@instruction("load")
def load(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    flags, type = cursor.flags(), cursor.type()
    cursor.expect(",")
    pointer = decoder.typed(cursor)
    if pointer.type[0].space == CONSTANT:
        return launch_field(decoder, decoder.immediate(pointer), type)
    return read(decoder, _aligned(pointer, cursor), type, polls=bool(flags))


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
    value, resource, offset, scalar_offset, caching = call.args
    place = _in_buffer(resource, offset, scalar_offset, value.type)
    _write(decoder, place, value, volatile=bool(decoder.immediate(caching) & BYPASSING))


def _update(decoder: Decoder, place: Place, kind: str, *operands: Value) -> Value:
    """Emit an atomic, and return the old value. "cmpswap" takes the new, then the expected."""
    type = operands[0].type
    result, dtype, size = decoder.fresh(type), type[0].dtype, byte_size(type)
    function: Callable[..., Array]
    if kind in ("xchg", "swap", "cmpswap"):
        function = _exchange
    elif kind[0] == "f":
        function = float_function({"fmax": "maxnum", "fmin": "minnum"}.get(kind, kind), type[0])
    else:
        function = binary_function({"max": "smax", "min": "smin"}.get(kind, kind), type[0])
    update, order = accesses.on_bytes(function, dtype), ordering_between_groups(decoder.site.text)

    def run(batch: Batch, taking: Lanes, addresses: Array) -> Array:
        request = accesses.Request(place.memory, addresses, size, taking.index, place.slot, order)
        values = [_bytes_of(batch, taking, operand) for operand in operands]
        seen, undefined = accesses.atomic(batch, request, update, values)
        batch.registers.refuse_undefined(undefined, taking.index, "the target of an atomic")
        return taking.spread(seen.view(dtype))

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

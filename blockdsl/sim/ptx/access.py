"""`ld` and `st`, of scalars and vectors, in every space."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.batch import Batch, Unit
from blockdsl.sim.lanes import Array, Lanes, some
from blockdsl.sim.ordering import Knowledge, merge
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.builder import Input
from blockdsl.sim.ptx.convert import resizing
from blockdsl.sim.ptx.datatypes import Type
from blockdsl.sim.ptx.elementwise import step_for
from blockdsl.sim.ptx.instruction import Address, Instruction, decodes
from blockdsl.sim.ptx.spaces import SCOPES, by_memory, locate, take_space

_ORDERS = ("volatile", "relaxed", "acquire", "release", "acq_rel")
_CACHING = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "mmio", "weak")


class Flags(Unit):
    """Synchronisation through atomics in shared memory, as if each block had a single flag.

    A release passes on what its threads know, and an acquire takes it. A fence does both.
    """

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.released: dict[int, Knowledge] = {}

    def synchronise(self, lanes: Lanes, acquires: bool, releases: bool) -> None:
        clocks, blocks = self.batch.shared.clocks, self.batch.geometry.block[lanes.index]
        for block in np.unique(blocks).tolist():
            threads, flag = lanes.index[blocks == block], self.released.setdefault(block, {})
            if acquires:
                clocks.acquire(threads, flag)
            if releases:
                merge(flag, clocks.release(threads))


class Operand(NamedTuple):
    """What a load, a store or an atomic says of the memory that it reaches."""

    memory: str
    address: Address
    type: Type
    length: int
    order: str | None

    @property
    def size(self) -> int:
        return self.type.size * self.length


def memory_operand(instruction: Instruction, text: str) -> Operand:
    instruction.ignore("L1::", "L2::")
    instruction.left = [word for word in instruction.left if word not in _CACHING + SCOPES]
    address, memory = locate(instruction, instruction.address(text), take_space(instruction))
    count = int((instruction.take("v2", "v4", "v8") or "v1")[1])
    order = instruction.take(*_ORDERS)
    if memory in ("shared", "generic") and (order or instruction.name in ("atom", "red")):
        instruction.builder.at_start.add(use_flags)
    return Operand(memory, address, instruction.type(), count, order)


def use_flags(batch: Batch) -> Flags:
    """Called at the start of each batch of a kernel that could have such flags."""
    return batch.unit(Flags)


def note_ordered(batch: Batch, lanes: Lanes, order: str | None) -> None:
    if order in ("acquire", "release", "acq_rel"):
        batch.unit(Flags).synchronise(lanes, order != "release", order != "acquire")


def write_rows(
    batch: Batch, lanes: Lanes, slots: list[int], type: Type, rows: Array, undefined: Array | None
) -> None:
    """Put loaded bytes into registers, which may be wider than `type`."""
    registers = batch.registers
    held = registers.values[slots[0]].dtype
    if held.itemsize == 8:
        for slot in slots:
            registers.set_origin(slot, None, lanes)

    def widened(raw: Array) -> Array:
        return lanes.spread(raw.view(type.view).astype(held, copy=False))

    masks = None if undefined is None else widened(undefined)
    registers.write_columns(slots, widened(rows), masks, lanes)


def read_rows(
    batch: Batch, lanes: Lanes, slots: list[int], type: Type
) -> tuple[Array, Array | None]:
    """The bytes that `lanes` store from registers, and their undefined bits."""
    values, undefined = batch.registers.read_columns(slots)

    def narrowed(columns: Array) -> Array:
        return lanes.pick(columns).astype(type.bits, copy=False).view(np.uint8)

    rows, masks = narrowed(values), None if undefined is None else narrowed(undefined)
    return rows, masks if masks is None or some(masks) else None


@decodes("ld", "ldu")
def _load(instruction: Instruction) -> Step:
    results, source, _cache_policy = instruction.operands(2, 3)
    operand = memory_operand(instruction, source)
    (memory, address, type, count, order), size = operand, operand.size
    slots = instruction.targets(results, type, count, wider=True)
    if memory == "global" and address.variable and address.variable.space == "param":
        return _load_parameter(instruction, operand, slots)

    def step(batch: Batch, active: Lanes) -> None:
        batch.polled |= order is not None
        for where, lanes, addresses in by_memory(batch, active, address, memory):
            threads, undefined = lanes.index, None
            if where == "global":
                window = batch.global_access(
                    "load", addresses, size, threads, address.slot, bool(order)
                )
                rows = window.read()
            elif where == "local":
                rows, undefined = batch.private.load(addresses, size, threads)
            else:
                access = batch.shared_access("load", addresses, size, threads)
                rows, undefined = batch.shared.load(access, atomic=order is not None)
                note_ordered(batch, lanes, order)
            write_rows(batch, lanes, slots, type, rows, undefined)

    return step


def _load_parameter(instruction: Instruction, operand: Operand, slots: list[int]) -> Step:
    """A kernel's parameter is known at launch, so it is copied from a slot."""
    builder, type, (_, offset, variable) = instruction.builder, operand.type, operand.address
    assert variable is not None
    if not 0 <= offset <= variable.size - operand.size:
        raise KernelFault(f"load out of bounds of parameter `{variable.name}`")
    *earlier, last = (
        step_for(
            resizing(type, builder.plan.values[slot].itemsize),
            slot,
            [builder.input(Input(variable, offset + place * type.size, type, False))],
        )
        for place, slot in enumerate(slots)
    )
    instruction.earlier = earlier
    return last


@decodes("st")
def _store(instruction: Instruction) -> Step:
    target, values, _cache_policy = instruction.operands(2, 3)
    operand = memory_operand(instruction, target)
    (memory, address, type, count, order), size = operand, operand.size
    slots = instruction.sources(values, type, count, wider=True)

    def step(batch: Batch, active: Lanes) -> None:
        for where, lanes, addresses in by_memory(batch, active, address, memory):
            threads, (rows, undefined) = lanes.index, read_rows(batch, lanes, slots, type)
            if where == "global":
                window = batch.global_access(
                    "store", addresses, size, threads, address.slot, bool(order)
                )
                batch.registers.refuse_undefined(undefined, threads, "the value stored")
                window.write(rows)
            elif where == "local":
                batch.private.store(addresses, rows, undefined, threads)
            else:
                access = batch.shared_access("store", addresses, size, threads)
                batch.shared.store(access, rows, undefined, atomic=order is not None)
                note_ordered(batch, lanes, order)

    return step

"""`ld` and `st`, of scalars and vectors, in every state space."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim import accesses
from blockdsl.sim.batch import Batch, Unit
from blockdsl.sim.happens_before import VectorClock, merge
from blockdsl.sim.lanes import Array, Lanes, some
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.builder import Input
from blockdsl.sim.ptx.convert import resizing
from blockdsl.sim.ptx.datatypes import Type
from blockdsl.sim.ptx.elementwise import step_for
from blockdsl.sim.ptx.instruction import Address, Instruction, decodes
from blockdsl.sim.ptx.spaces import SCOPES, by_memory, locate, take_space

_ORDERS = ("volatile", "relaxed", "acquire", "release", "acq_rel")
_UNCACHED = {"cv", "wt"}
_CACHING = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "mmio", "weak")


class SharedFlags(Unit):
    """Release and acquire through atomics in shared memory, as if each block had a single flag.

    A release adds its threads' vector clock to the flag, and an acquire takes it. A fence does
    both.
    """

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.released: dict[int, VectorClock] = {}

    def synchronise(self, lanes: Lanes, acquires: bool, releases: bool) -> None:
        clocks, blocks = self.batch.shared.clocks, self.batch.geometry.block[lanes.index]
        for block in np.unique(blocks).tolist():
            threads, flag = lanes.index[blocks == block], self.released.setdefault(block, {})
            if acquires:
                clocks.acquire(threads, flag)
            if releases:
                merge(flag, clocks.release(threads))


class Operand(NamedTuple):
    """The memory operand of a load, a store or an atomic, with its type and ordering."""

    memory: str
    address: Address
    type: Type
    length: int
    order: str | None
    between_blocks: str | None  # as `Request.ordering`

    @property
    def size(self) -> int:
        return self.type.size * self.length

    def requests(self, batch: Batch, active: Lanes) -> Iterator[tuple[Lanes, accesses.Request]]:
        """Yield a request for each memory that is reached, and then apply its ordering."""
        slot, order = self.address.slot, self.between_blocks
        for memory, lanes, addresses in by_memory(batch, active, self.address, self.memory):
            yield lanes, accesses.Request(memory, addresses, self.size, lanes.index, slot, order)
            if memory == "shared" and self.order in ("acquire", "release", "acq_rel"):
                acquires, releases = self.order != "release", self.order != "acquire"
                batch.unit(SharedFlags).synchronise(lanes, acquires, releases)


def memory_operand(instruction: Instruction, text: str) -> Operand:
    instruction.ignore("L1::", "L2::")
    words = set(instruction.left)
    instruction.left = [word for word in instruction.left if word not in _CACHING + SCOPES]
    address, memory = locate(instruction, instruction.address(text), take_space(instruction))
    count = int((instruction.take("v2", "v4", "v8") or "v1")[1])
    order = instruction.take(*_ORDERS)
    if memory in ("shared", "generic") and (order or instruction.name in ("atom", "red")):
        instruction.builder.at_start.add(use_flags)
    is_weak = order == "volatile" or (order and "cta" in words) or (not order and words & _UNCACHED)
    return Operand(
        memory, address, instruction.type(), count, order, "relaxed" if is_weak else order
    )


def use_flags(batch: Batch) -> SharedFlags:
    """Create a batch's flags. This runs at the start of each batch, if the kernel may use them."""
    return batch.unit(SharedFlags)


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
    """Return the bytes that `lanes` store from registers, and their undefined bits."""
    values, undefined = batch.registers.read_columns(slots)

    def narrowed(columns: Array) -> Array:
        return lanes.pick(columns).astype(type.bits, copy=False).view(np.uint8)

    rows, masks = narrowed(values), None if undefined is None else narrowed(undefined)
    return rows, masks if masks is None or some(masks) else None


@decodes("ld", "ldu")
def _load(instruction: Instruction) -> Step:
    results, source, _cache_policy = instruction.operands(2, 3)
    operand = memory_operand(instruction, source)
    slots = instruction.targets(results, operand.type, operand.length, wider=True)
    variable = operand.address.variable
    if operand.memory == "global" and variable and variable.space == "param":
        return _load_parameter(instruction, operand, slots)

    def step(batch: Batch, active: Lanes) -> None:
        batch.polled |= operand.order is not None
        for lanes, request in operand.requests(batch, active):
            write_rows(batch, lanes, slots, operand.type, *accesses.load(batch, request))

    return step


def _load_parameter(instruction: Instruction, operand: Operand, slots: list[int]) -> Step:
    """Decode a load of a kernel parameter. It is known at launch, so it is copied from a slot."""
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
    slots = instruction.sources(values, operand.type, operand.length, wider=True)

    def step(batch: Batch, active: Lanes) -> None:
        for lanes, request in operand.requests(batch, active):
            accesses.store(batch, request, *read_rows(batch, lanes, slots, operand.type))

    return step

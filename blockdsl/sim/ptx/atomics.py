"""`atom` and `red`, in global and shared memory. Threads that share an address go in lane order."""

from __future__ import annotations

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.batch import Batch
from blockdsl.sim.floats import F32
from blockdsl.sim.lanes import Array, Lanes, some
from blockdsl.sim.memory import apply_in_order
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.access import memory_operand, note_ordered, read_rows, write_rows
from blockdsl.sim.ptx.datatypes import Type
from blockdsl.sim.ptx.elementwise import Compute, pick
from blockdsl.sim.ptx.floating import extreme, flushing, rounded
from blockdsl.sim.ptx.instruction import Instruction, Modifiers, decodes
from blockdsl.sim.ptx.spaces import by_memory

UPDATES: dict[str, Compute] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: pick(old == expected, new, old),
}


def update_function(modifiers: Modifiers, name: str, type: Type, in_global: bool) -> Compute:
    """From rows of bytes in memory, and the operands' rows, to the rows that replace them."""
    function, view, format = UPDATES[name], type.view, type.format
    if format and name == "add":
        function, view = rounded("add", format, "rn"), format.bits
        if format is F32 and in_global:  # only there does the hardware flush subnormals
            function = flushing(format, function)
    elif format and format.size == 2 and name in ("min", "max"):
        function, view = extreme(name, format), format.bits
    elif format:
        raise modifiers.unknown(f"it does not take .{type.name}")
    return lambda *rows: function(*[row.view(view) for row in rows]).view(np.uint8)


def apply_updates(
    update: Compute, addresses: Array, current: Array, operands: list[Array]
) -> tuple[Array, Array]:
    return apply_in_order(
        addresses, current, lambda old, rows: update(old, *[values[rows] for values in operands])
    )


@decodes("atom", "red")
def _atomic(instruction: Instruction) -> Step:
    name, returns = instruction.need(*UPDATES), instruction.name == "atom"
    instruction.flag("noftz")
    count = 2 + returns + (name == "cas")
    texts = instruction.operands(count, count + 1)[:count]  # the last is a cache policy
    operand = memory_operand(instruction, texts[returns])
    (memory, address, type, length, order), size = operand, operand.size
    sources = [instruction.sources(text, type, length) for text in texts[returns + 1 :]]
    results = instruction.targets(texts[0], type, length) if returns else []
    in_global, in_shared = (update_function(instruction, name, type, g) for g in (True, False))

    def step(batch: Batch, active: Lanes) -> None:
        batch.polled |= returns
        for where, lanes, addresses in by_memory(batch, active, address, memory):
            threads, operands, unknown = lanes.index, [], None
            for slots in sources:
                rows, undefined = read_rows(batch, lanes, slots, type)
                batch.registers.refuse_undefined(undefined, threads, "an atomic's operand")
                operands.append(rows)
            if where == "global":
                window = batch.global_access("atomic", addresses, size, threads, address.slot)
                current = window.read()
                seen, final = apply_updates(in_global, addresses, current, operands)
                if some(final != current):  # a failed attempt at a lock changes nothing
                    window.write(final)
            elif where == "shared":
                access = batch.shared_access("atomic", addresses, size, threads)
                current, unknown = batch.shared.load(access, atomic=True)
                seen, final = apply_updates(in_shared, access.chunks, current, operands)
                if unknown is not None:
                    unknown = unknown.any(axis=1, keepdims=True).repeat(size, 1) * np.uint8(0xFF)
                batch.shared.store(access, final, None if name == "exch" else unknown, atomic=True)
                note_ordered(batch, lanes, order)
            else:
                raise KernelFault("an atomic cannot work on local memory")
            if returns:
                write_rows(batch, lanes, results, type, seen, unknown)

    return step

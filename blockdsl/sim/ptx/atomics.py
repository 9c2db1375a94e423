"""`atom` and `red`, in global and shared memory. Threads that share an address go in lane order."""

from __future__ import annotations

import numpy as np

from blockdsl.sim import accesses
from blockdsl.sim.batch import Batch
from blockdsl.sim.floats import F32
from blockdsl.sim.lanes import Lanes
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.datatypes import Type
from blockdsl.sim.ptx.elementwise import Compute, pick
from blockdsl.sim.ptx.floating import extreme, flushing, rounded
from blockdsl.sim.ptx.instruction import Instruction, Modifiers, decodes
from blockdsl.sim.ptx.integer import REDUCTIONS
from blockdsl.sim.ptx.load_store import memory_operand, read_rows, write_rows

UPDATES: dict[str, Compute] = {
    **REDUCTIONS,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: pick(old == expected, new, old),
}


def update_function(modifiers: Modifiers, name: str, type: Type, memory: str) -> accesses.Update:
    """Return one of `UPDATES`, on elements of `type` in "global" or "shared" memory."""
    function, view, format = UPDATES[name], type.view, type.format
    if format and name == "add":
        function, view = rounded("add", format, "rn"), format.bits
        if format is F32 and memory == "global":  # only there does the hardware flush subnormals
            function = flushing(format, function)
    elif format and format.size == 2 and name in ("min", "max"):
        function, view = extreme(name, format), format.bits
    elif format:
        raise modifiers.unknown(f"it does not take .{type.name}")
    return accesses.on_bytes(function, view)


@decodes("atom", "red")
def _atomic(instruction: Instruction) -> Step:
    name, returns = instruction.need(*UPDATES), instruction.name == "atom"
    instruction.flag("noftz")
    count = 2 + returns + (name == "cas")
    texts = instruction.operands(count, count + 1)[:count]  # an extra operand is a cache policy
    result = texts.pop(0) if returns else None
    operand = memory_operand(instruction, texts[0])
    type, length = operand.type, operand.length
    sources = [instruction.sources(text, type, length) for text in texts[1:]]
    targets = instruction.targets(result, type, length) if result else []
    in_global, in_shared = (
        update_function(instruction, name, type, memory) for memory in ("global", "shared")
    )

    def step(batch: Batch, active: Lanes) -> None:
        batch.polled |= returns
        for lanes, request in operand.requests(batch, active):
            update = in_global if request.memory == "global" else in_shared
            values = [read_rows(batch, lanes, slots, type) for slots in sources]
            seen = accesses.atomic(batch, request, update, values, overwrites=name == "exch")
            if returns:
                write_rows(batch, lanes, targets, type, *seen)

    return step

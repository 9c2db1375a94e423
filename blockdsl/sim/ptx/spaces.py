"""State spaces: resolves an address operand to int64 addresses, and maps the generic space.

A global address is a host address, and its own generic address. Constants and a kernel's parameters
are at offsets in one read-only bank of host memory. Shared and local memory appear in the generic
space at windows that no host maps.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Array, Lanes, some
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.datatypes import PRED, U64
from blockdsl.sim.ptx.elementwise import Operation, operation, step_for
from blockdsl.sim.ptx.instruction import Address, Instruction, Modifiers, decodes

WINDOWS = {"shared": 0x7100 << 48, "local": 0x7200 << 48}
SHARED = ("shared", "shared::cta", "shared::cluster")  # a cluster is one block
SPACES = (*SHARED, "global", "local", "const", "param", "param::entry", "param::func")
BANKED = ("param", "const")
SCOPES = ("cta", "cluster", "gpu", "sys")
_TO_GENERIC = Operation(U64, (U64, U64), np.add, addends=(0, 1))
_FROM_GENERIC = Operation(U64, (U64, U64), np.subtract, addends=(0,))


def take_space(modifiers: Modifiers) -> str:
    return (modifiers.take(*SPACES) or "generic").partition("::")[0]


def space_of(instruction: Instruction, space: str, address: Address) -> str:
    """Return the state space of an access. A named variable is always in its own space."""
    if variable := address.variable:
        return "local" if instruction.frame.is_local(variable) else variable.space
    return space


def locate(instruction: Instruction, address: Address, space: str) -> tuple[Address, str]:
    """Return the address, and its memory: "global", "shared", "local" or "generic"."""
    space = space_of(instruction, space, address)
    if space not in BANKED:
        return address, space
    builder = instruction.builder
    slot, operands = builder.temporary(U64), [address.slot, builder.bank_start]
    instruction.earlier.append(step_for(_TO_GENERIC, slot, operands))
    return address._replace(slot=slot), "global"


def resolve(batch: Batch, lanes: Lanes, address: Address, memory: str) -> Array:
    """Return the address of each of `lanes`. Shared and local addresses have 32 bits."""
    base = lanes.pick(batch.registers.defined(address.slot, lanes, "an address"))
    addresses: Array = base.astype(np.int64) + address.offset
    if memory in WINDOWS:
        addresses &= 0xFFFFFFFF
    return addresses


def by_memory(
    batch: Batch, lanes: Lanes, address: Address, memory: str
) -> Iterator[tuple[str, Lanes, Array]]:
    """Yield each memory that an access reaches, with its lanes and their addresses."""
    addresses = resolve(batch, lanes, address, memory)
    if memory != "generic":
        yield memory, lanes, addresses
        return
    inside = {name: addresses >> 32 == start >> 32 for name, start in WINDOWS.items()}
    inside["global"] = ~(inside["shared"] | inside["local"])
    for name, rows in inside.items():
        if part := lanes.where(lanes.spread(rows)):
            yield name, part, addresses[rows] - WINDOWS.get(name, 0)


def resolve_shared(batch: Batch, lanes: Lanes, address: Address, memory: str) -> Array:
    """Resolve an address that must be in shared memory, but may be given as a generic one."""
    addresses = resolve(batch, lanes, address, memory)
    if memory == "generic":
        addresses -= WINDOWS["shared"]
        if some(addresses >> 32):
            raise KernelFault("this generic address must be in shared memory, and is not")
    return addresses


@decodes("cvta")
def _convert_address(instruction: Instruction) -> Step:
    space, type, builder = take_space(instruction), instruction.type("u64"), instruction.builder
    start = builder.bank_start if space in BANKED else builder.constant(WINDOWS.get(space, 0), type)
    result, source = instruction.operands(2)
    change = _FROM_GENERIC if instruction.flag("to") else _TO_GENERIC
    slots = [instruction.source(source, type), start]
    return step_for(change, instruction.target(result, type), slots)


@operation("isspacep")
def _is_in_space(modifiers: Modifiers) -> Operation:
    space = modifiers.need(*SHARED, "local", "global").partition("::")[0]
    tops = [start >> 32 for name, start in WINDOWS.items() if space in (name, "global")]
    return Operation(PRED, (U64,), lambda a: np.isin(a >> 32, tops, invert=space == "global"))

"""State spaces: from an address operand to int64 addresses, and the generic space that holds all.

Global, constant and kernel-parameter addresses are host addresses, in every space. Shared and local
memory appear in the generic space at windows that no host maps.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Array, Lanes, some
from blockdsl.sim.ptx.datatypes import PRED
from blockdsl.sim.ptx.elementwise import Operation, operation
from blockdsl.sim.ptx.instruction import Address, Instruction, Modifiers

WINDOWS = {"shared": 0x7100 << 48, "local": 0x7200 << 48}
SHARED = ("shared", "shared::cta", "shared::cluster")  # a cluster is one block
SPACES = (*SHARED, "global", "local", "const", "param", "param::entry", "param::func")
SCOPES = ("cta", "cluster", "gpu", "sys")


def take_space(modifiers: Modifiers) -> str:
    return (modifiers.take(*SPACES) or "generic").partition("::")[0]


def memory_of(instruction: Instruction, space: str, address: Address) -> str:
    """Which of "global", "shared", "local" and "generic" an access to `space` goes to."""
    if variable := address.variable:
        space = "local" if instruction.frame.is_local(variable) else variable.space
    return "global" if space in ("const", "param") else space


def resolve(batch: Batch, lanes: Lanes, address: Address, memory: str) -> Array:
    """An address for each of `lanes`. Shared and local addresses have 32 bits."""
    base = lanes.pick(batch.registers.defined(address.slot, lanes, "an address"))
    addresses: Array = base.astype(np.int64) + address.offset
    if memory in WINDOWS:
        addresses &= 0xFFFFFFFF
    return addresses


def by_memory(
    batch: Batch, lanes: Lanes, address: Address, memory: str
) -> Iterator[tuple[str, Lanes, Array]]:
    """Each memory that an access reaches, with the lanes that go there and their addresses."""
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
    """For an instruction that works on shared memory only, but takes generic addresses too."""
    addresses = resolve(batch, lanes, address, memory)
    if memory == "generic":
        addresses -= WINDOWS["shared"]
        if some(addresses >> 32):
            raise KernelFault("this generic address must be in shared memory, and is not")
    return addresses


@operation("cvta")
def _convert_address(modifiers: Modifiers) -> Operation:
    start, type = WINDOWS.get(take_space(modifiers), 0), modifiers.type("u64")
    change = np.subtract if modifiers.flag("to") else np.add
    return Operation(type, (type,), lambda a: change(a, np.uint64(start)), addends=(0,))


@operation("isspacep")
def _is_in_space(modifiers: Modifiers) -> Operation:
    space = modifiers.need(*SHARED, "local", "global").partition("::")[0]
    tops = [start >> 32 for name, start in WINDOWS.items() if space in (name, "global")]
    modifiers.left.append("u64")
    return Operation(
        PRED, (modifiers.type(),), lambda a: np.isin(a >> 32, tops, invert=space == "global")
    )

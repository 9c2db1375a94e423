"""The type of an address in shared memory, from allocation until barriers have been inserted.

Such an address is an int32 whose `Type.layout` names the buffers that it may point into. A dump
shows their bytes, as in `i32 #shared[0:4096]`.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.ir.dtypes import i32
from blockdsl.ir.uop import UOp


class Buffer(NamedTuple):
    """The bytes from `start` up to `stop` of a program's shared memory."""

    start: int
    stop: int
    managed: bool  # as in `Allocation`

    def overlaps(self, other: Buffer) -> bool:
        return self.start < other.stop and other.start < self.stop


class SharedPointer(NamedTuple):
    """There are several buffers if a loop, a branch or a select chooses among them."""

    buffers: tuple[Buffer, ...]

    def __str__(self) -> str:
        return f"#shared[{', '.join(f'{each.start}:{each.stop}' for each in self.buffers)}]"


def address_operands(node: UOp) -> list[UOp]:
    """Return the operands that are addresses in shared memory.

    Those are the declared ones, less an operand of a WGMMA that is in registers.
    """
    names = node.op.declaration.addresses
    return [x for x in node.operands(*names.split()) if x.dtype is i32] if names else []


def buffers_of(effect: UOp) -> list[Buffer]:
    """Return the buffers that `effect` may access, from the types of its addresses."""
    return [
        buffer for address in address_operands(effect) for buffer in address.type.layout.buffers
    ]

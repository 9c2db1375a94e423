"""The state of rendering one kernel, which the rules for every kind of instruction share."""

from __future__ import annotations

import dataclasses

from blockdsl.backends.amd.chips import AmdChip
from blockdsl.backends.amd.kernel import Kernel
from blockdsl.backends.amd.registers import Registers
from blockdsl.backends.llvm.alu import Alu
from blockdsl.backends.llvm.builder import Value
from blockdsl.ir.uop import UOp


@dataclasses.dataclass
class Thread:
    """A rule takes this state and a node, and returns the node's registers: none for a store."""

    chip: AmdChip
    kernel: Kernel
    alu: Alu
    writes_through: bool  # whether some store of the kernel bypasses the caches
    registers: dict[UOp, Registers] = dataclasses.field(default_factory=dict)

    def sources(self, node: UOp) -> list[Registers]:
        return [self.registers[source] for source in node.src]

    def scalar(self, node: UOp) -> Value:
        return self.registers[node][0].value

    def element(self, node: UOp) -> str:
        return self.alu.dialect.type(node.dtype)

    def index(self) -> Value:
        """Return the thread id within the program."""
        return self.kernel.amdgcn("workitem.id.x", "i32")

    def program_id(self, axis: int) -> Value:
        return self.kernel.amdgcn(f"workgroup.id.{'xyz'[axis]}", "i32")

    def any_lane(self, condition: Value) -> Value:
        """Return whether `condition` holds anywhere in the wave."""
        mask = f"i{self.chip.wave_size}"
        return self.kernel.amdgcn(f"ballot.{mask}", mask, condition).compare("ne", 0)

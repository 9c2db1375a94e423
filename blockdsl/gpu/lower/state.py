"""What the lowering rules share: the thread UOps made so far."""

from __future__ import annotations

from blockdsl.gpu.context import Context
from blockdsl.gpu.layouts.linear import Layout
from blockdsl.ir.uop import UOp

Registers = list[UOp]  # a node's operands, each renamed into the layout that the node reads it in


class Lowering:
    def __init__(self, context: Context) -> None:
        self.context = context
        # The registers of each block, in the order of its layout; a memory descriptor's address.
        self.lowered: dict[UOp, UOp] = {}
        self.effects: dict[UOp, UOp] = {}  # what takes an effect's place, if not its lowered value

    def common_layout(self, node: UOp) -> Layout:
        """Return the layout of the registers of an op that reads all its operands in one."""
        layout: Layout | None = node.src[0].type.layout if node.src else None
        return layout.compact() if layout else self.context.uniform_layout

"""Turns a program's regions into lists of instructions, each with the values that it uses last.

    %1 = load ...
    %2 = mul %1, %1      frees %1
    for ...:             frees %2 as it ends, since every iteration needs it
        store ..., %2

So a launch holds only the blocks that are live, however long the kernel is.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.backends.interpreter.values import pure_values
from blockdsl.backends.interpreter.waits import find_control_inputs
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import Schedule
from blockdsl.ir.uop import Program, Region, UOp


class Instruction(NamedTuple):
    node: UOp
    operands: list[UOp]  # the node's sources, less its regions
    last_uses: list[UOp]


class ExecutionPlan:
    """Holds the instructions of each region.

    Parameters and constants have no instruction: every program starts with their values.
    """

    def __init__(self, program: Program) -> None:
        body = program.body
        with program.graph.active():
            self.control_inputs = find_control_inputs(body)
        self.instructions: dict[Region, list[Instruction]] = {}
        self.constants: dict[UOp, Array | None] = {}
        self._schedule = Schedule(body)
        self._last_user: dict[UOp, UOp] = {}
        self._add_region(body)
        by_node = {
            each.node: each for instructions in self.instructions.values() for each in instructions
        }
        for node, user in self._last_user.items():
            if node in by_node and user in by_node:
                by_node[user].last_uses.append(node)

    def _add_region(self, region: Region) -> None:
        instructions = self.instructions[region] = []
        for node in self._schedule[region]:
            if node.op is Op.CONST:
                self.constants[node] = pure_values.apply(node, ())
            elif node.op is not Op.PARAM:
                operands = [source for source in node.src if source.op is not Op.REGION]
                instructions.append(Instruction(node, operands, []))
                for used in (node, *operands):
                    self._note_use(used, node, region)
                for inner in node.regions if node.op in Group.CONTROL else ():
                    self._add_region(inner)
        for result in region.results:
            self._note_use(result, region, region)

    def _note_use(self, used: UOp, user: UOp, region: Region) -> None:
        """Record a use. One in an inner region counts as a use by its loop or branch."""
        schedule = self._schedule
        while region is not schedule.region_of[used]:
            user, region = schedule.owner[region], schedule.parent[region]
        self._last_user[used] = user

"""From a program's regions to the steps that run them, and the values that each step can drop.

    %1 = load ...
    %2 = mul %1, %1      drops %1
    for ...:             drops %2 as it ends, since every trip needs it
        store ..., %2

So a launch holds only the blocks that are still to be used, however long the kernel is.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.backends.interpreter.values import pure_values
from blockdsl.backends.interpreter.waits import find_steering
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import Schedule
from blockdsl.ir.uop import Program, Region, UOp


class Step(NamedTuple):
    node: UOp
    operands: list[UOp]  # the node's sources, less its regions
    drops: list[UOp]


class Plan:
    """Parameters and constants have no step: every program starts with their values."""

    def __init__(self, program: Program) -> None:
        body = program.body
        with program.graph.active():
            self.steering = find_steering(body)
        self.steps: dict[Region, list[Step]] = {}
        self.constants: dict[UOp, Array | None] = {}
        self._schedule = Schedule(body)
        self._last_user: dict[UOp, UOp] = {}
        self._add_region(body)
        by_node = {step.node: step for steps in self.steps.values() for step in steps}
        for node, user in self._last_user.items():
            if node in by_node and user in by_node:
                by_node[user].drops.append(node)

    def _add_region(self, region: Region) -> None:
        steps = self.steps[region] = []
        for node in self._schedule[region]:
            if node.op is Op.CONST:
                self.constants[node] = pure_values.apply(node, ())
            elif node.op is not Op.PARAM:
                operands = [source for source in node.src if source.op is not Op.REGION]
                steps.append(Step(node, operands, []))
                for used in (node, *operands):
                    self._note_use(used, node, region)
                for inner in node.regions if node.op in Group.CONTROL else ():
                    self._add_region(inner)
        for result in region.results:
            self._note_use(result, region, region)

    def _note_use(self, used: UOp, user: UOp, region: Region) -> None:
        """A use from an inner region counts as one by the loop or branch that holds it."""
        schedule = self._schedule
        while region is not schedule.home[used]:
            user, region = schedule.owner[region], schedule.parent[region]
        self._last_user[used] = user

"""Schedules effects: replaces chosen nodes by effects, each where `Schedule` places that node.

A pure node has no position in its region. A pass that turns one into an effect, as a dot becomes
a wgmma and its wait, must give it one.
"""

from __future__ import annotations

from collections.abc import Callable

from blockdsl.ir.ops import Group
from blockdsl.ir.traverse import Schedule
from blockdsl.ir.uop import Program, Region, UOp, located, region


def schedule_as_effects(
    program: Program,
    chosen: Callable[[UOp], bool],
    make: Callable[[UOp, tuple[UOp, ...]], tuple[list[UOp], UOp]],
    arrange: Callable[[list[UOp]], list[UOp]] = list,
) -> Program:
    """Replace each `chosen` node by what `make` returns for it.

    `make` takes the node and its new sources, and returns a list of effects and the node's new
    value. `arrange` may first reorder the nodes of each region.
    """
    schedule = Schedule(program.body)
    if not any(map(chosen, schedule.region_of)):
        return program
    new: dict[UOp, UOp] = {}

    def rebuilt(old: Region) -> Region:
        effects: list[UOp] = []
        for node in located(arrange(schedule[old])):
            if node.op in Group.CONTROL:
                new.update((inner, rebuilt(inner)) for inner in node.regions)
            src = tuple([new.get(source, source) for source in node.src])
            if chosen(node):
                made, new[node] = make(node, src)
                effects += made
                continue
            new[node] = node if src == node.src else node.with_src(src)
            if node.is_effect:
                effects.append(new[node])
        return region(old.args, effects, [new.get(result, result) for result in old.results])

    return program.with_body(rebuilt(program.body))

"""Merges sibling reductions: those over one shape that read the same blocks, but not each other.

    a = sum(x * w);  b = sum(x * x)        ->        a, b = reduce((x * w, x * x), add each)

Every reduction is a loop nest, so siblings would each load their inputs again, and pass what is
expensive through scratch memory. Merged, they make one pass with their totals in registers.
"""

from __future__ import annotations

from blockdsl.ir.declaration import PURE
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import inline
from blockdsl.ir.traverse import Schedule, outside_combiners, toposort
from blockdsl.ir.uop import Program, UOp, combining_op, located, region

_MOST_BLOCKS = 4  # of one merged reduction; more totals would not stay in registers


def merge_reductions(program: Program, context: object = None) -> Program:
    if sum(node.op is Op.REDUCE for node in toposort([program.body])) < 2:
        return program
    groups = {member: group for group in _siblings(Schedule(program.body)) for member in group}

    def sources(node: UOp) -> list[UOp]:
        return [source for member in groups.get(node, [node]) for source in member.src]

    new: dict[UOp, UOp] = {}
    for node in located(toposort([program.body], sources) if groups else []):
        if node in groups:
            first = groups[node][0]
            new[node] = new[first] = new.get(first) or _merged(groups[node], new)
        elif node.op is Op.RESULT and (whole := node.src[0]) in groups:
            new[node] = new[whole].result(groups[whole].index(whole), node.type)
        else:
            src = tuple([new[source] for source in node.src])
            new[node] = node if src == node.src else node.with_src(src)
    return program.with_body(new[program.body]) if groups else program


def _siblings(schedule: Schedule) -> list[list[UOp]]:
    """Return the groups of plain reductions that can all run where the first of each does."""
    found: list[list[UOp]] = []
    for place in schedule.depth:
        times = {node: time for time, node in enumerate(schedule[place])}
        groups: list[tuple[list[UOp], set[UOp]]] = []  # each with the blocks that it reads
        for node in schedule[place]:
            if node.op is not Op.REDUCE or combining_op(node) is None:
                continue
            inputs = _inputs(node)
            for members, read in reversed(groups):
                if _can_join(node, members, times) and not read.isdisjoint(inputs):
                    members.append(node)
                    read |= inputs
                    break
            else:
                groups.append(([node], inputs))
        found += [members for members, _ in groups if len(members) > 1]
    return found


def _inputs(reduce: UOp) -> set[UOp]:
    """Return the loaded and stored blocks that a reduction reads element by element."""
    blocks = toposort(reduce.src[:1], lambda x: x.src if x.op in Group.ELEMENTWISE else ())
    return {x for x in blocks if x.op in (Op.LOAD, Op.ARG, Op.RESULT) or _is_computed(x)}


def _is_computed(block: UOp) -> bool:
    return block.dtype.is_floating() and block.op in Group.ELEMENTWISE


def _can_join(reduce: UOp, members: list[UOp], times: dict[UOp, int]) -> bool:
    first = members[0]
    if len(members) == _MOST_BLOCKS or (reduce.arg, reduce.src[0].shape) != (
        first.arg,
        first.src[0].shape,
    ):
        return False

    def is_late(node: UOp) -> bool:
        return times.get(node, -1) >= times[first]

    late = toposort(filter(is_late, reduce.src), lambda x: filter(is_late, outside_combiners(x)))
    return all(node.op.nature is PURE and node.op not in Group.REDUCE_SCAN for node in late)


def _merged(members: list[UOp], new: dict[UOp, UOp]) -> UOp:
    lefts, rights = ([UOp(Op.ARG, x.body.args[0].type) for x in members] for _ in range(2))
    totals = [inline(x.body, pair)[1][0] for x, *pair in zip(members, lefts, rights)]
    blocks = (new[member.src[0]] for member in members)
    return members[0].with_src((*blocks, region([*lefts, *rights], [], totals)))

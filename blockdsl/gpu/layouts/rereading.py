"""Lets each dot read a large operand from shared memory for itself: laid-out UOps in and out.

A dot loads its operand a fragment at a time. If two dots shared those loads, as equal pure nodes
do, the whole operand would stay in registers from the first dot to the second.
"""

from __future__ import annotations

import collections
import dataclasses

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.layout_ops import LayoutOp
from blockdsl.gpu.layouts.costs import Costs
from blockdsl.ir.ops import Group
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import Schedule, toposort
from blockdsl.ir.uop import Program, UOp


def reread_operands(program: Program, context: Context) -> Program:
    """Give each dot but the first its own loads of a large operand that is not loop-invariant."""
    costs, readers = Costs(context), collections.defaultdict[UOp, list[UOp]](list)
    for dot in toposort([program.body]):
        if dot.op is LayoutOp.DOT:
            for block in dict.fromkeys(map(_behind_views, dot.operands("a", "b"))):
                if _is_reread(block, costs):
                    readers[block].append(dot)
    if all(len(dots) == 1 for dots in readers.values()):
        return program
    region_of = Schedule(program.body).region_of
    turns = {
        (dot, block): turn
        for block, dots in readers.items()
        for turn, dot in enumerate(dots)
        if region_of[dot] is region_of[block]
    }

    def with_own_loads(old: UOp, dot: UOp) -> UOp | None:
        if old.op is not LayoutOp.DOT:
            return None
        a, b = (
            _read_again(new, turns.get((old, _behind_views(operand)), 0))
            for operand, new in zip(old.operands("a", "b"), dot.src)
        )
        return dot.with_operands(a=a, b=b)

    return program.with_body(transform(program.body, with_own_loads))


def _behind_views(node: UOp) -> UOp:
    while node.op in Group.VIEW:
        node = node.src[0]
    return node


def _is_reread(block: UOp, costs: Costs) -> bool:
    """Return whether `block` is loaded from one whole buffer, and is too large to keep."""
    staging = block.arg.staging if block.op is LayoutOp.CONVERT_LAYOUT else None
    is_loaded = block.op is LayoutOp.LOCAL_LOAD or (staging and not staging.rounds)
    return bool(is_loaded) and costs.is_reread(block.type.layout, block.dtype.itemsize)


def _read_again(operand: UOp, turn: int) -> UOp:
    """Return `operand` with loads that are equal only to those of the same turn."""
    if not turn:
        return operand
    if operand.op in Group.VIEW:
        return operand.with_src([_read_again(operand.src[0], turn)])
    if operand.op is LayoutOp.LOCAL_LOAD:
        return operand.replace(arg=dataclasses.replace(operand.arg, turn=turn))
    staging = operand.arg.staging
    staging = staging._replace(load=dataclasses.replace(staging.load, turn=turn))
    return operand.replace(arg=dataclasses.replace(operand.arg, staging=staging))

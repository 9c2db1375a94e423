"""Cuts loop nests short where they would compute only what no store needs.

passes/demand.py has told each product how many of its rows and columns are needed. Whatever is
computed from its other elements is not needed either, so those counts are taken forwards: in
attention, from the scores through the maximum, the exponentials and the sum.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from blockdsl.backends.cpu.fusion.plan import FusionPlan, Limits, LoopNest
from blockdsl.backends.cpu.index import Index, operands, whole
from blockdsl.backends.cpu.ops import PRODUCTS, CpuOp
from blockdsl.backends.cpu.passes.demand import run_in_user, uncombined_bits
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.shapes import axis_bits
from blockdsl.ir.uop import VOID, UOp


def limit_nests(plan: FusionPlan) -> None:
    """Set the `limits` of each loop nest."""
    if not any(node.op in PRODUCTS for node in plan.nests):
        return
    found: dict[UOp, Limits] = {}
    for node in plan.times:
        if isinstance(node, UOp) and (limits := _limits_of(node, found)):
            found[node] = limits
    nests = plan.all_nests()
    for nest in nests:
        nest.limits = _limits_of_nest(nest, found)
    readers = Counter(block for nest in nests for block, _ in nest.inputs)
    for product in (node for node in plan.nests if node.op in PRODUCTS):
        rows, a = product.operands("rows", "a")
        if (
            (packer := plan.nests.get(a)) is None
            or not a.shape
            or readers[a] > 1
            or a.op in PRODUCTS
        ):
            continue
        only_computes = packer.check is None and a.op not in (Op.ATOMIC, Op.HISTOGRAM)
        if only_computes and plan.times[rows] < packer.time:
            packer.limits = packer.limits | _on_axis(a, -2, rows)


def _on_axis(block: UOp, axis: int, count: UOp) -> Limits:
    axis %= len(block.shape)
    is_whole = count.is_const(block.shape[axis]) or block.shape[axis] == 1
    return {} if is_whole else {axis_bits(block.shape, axis): count}


def _moved(limits: Limits, index: Index) -> Limits:
    return {to: count for run, count in limits.items() if (to := run_in_user(index, run))}


def _common(blocks: Iterable[UOp], found: dict[UOp, Limits]) -> Limits:
    first, *others = (found.get(block, {}) for block in blocks)
    return {run: x for run, x in first.items() if all(other.get(run) is x for other in others)}


def _limits_of(node: UOp, found: dict[UOp, Limits]) -> Limits:
    if node.op in PRODUCTS:
        return _on_axis(node, -2, node.operand("rows")) | _on_axis(
            node, -1, node.operand("columns")
        )
    if node.op is Op.RESULT and (combine := node.src[0]).op in Group.REDUCE_SCAN:
        return _moved(_common(combine.operands("blocks"), found), uncombined_bits(combine))
    limits: Limits = {}
    if (node.op in Group.ELEMENTWISE or node.op in Group.VIEW) and not found.keys().isdisjoint(
        node.src
    ):
        for source, index in operands(node, whole(node.numel)):
            limits |= _moved(found.get(source, {}), index)
    return limits


def _limits_of_nest(nest: LoopNest, found: dict[UOp, Limits]) -> Limits:
    node = nest.node
    if nest.into is None and node.op is CpuOp.PACK:
        return _on_axis(node.operand("x"), 0, node.operand("rows"))
    if nest.into is None and node.op is CpuOp.STREAMED:
        return _on_axis(node.operand("b"), -2 if node.arg.along_k else -1, node.operand("columns"))
    if node.op in Group.REDUCE_SCAN:
        blocks = node.operands("blocks")
        shared = _common([*blocks, *nest.outputs[len(blocks) :]], found)
        return {run: x for run, x in shared.items() if run_in_user(uncombined_bits(node), run)}
    return {} if node.type == VOID else found.get(node, {})

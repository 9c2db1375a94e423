"""Layout assignment: block UOps in, laid-out UOps out (see gpu/ir/layout_ops.py).

anchors.py first chooses the layouts in which each block is computed. The regions are then walked
in order. Each op that needs its operands in a certain layout has a rule here or in
dot_operands.py, which asks the `Rematerializer` for them and returns the effects that stand in the
op's place. Elementwise ops, views and plain loads need no rule: they are made when asked for.
"""

from __future__ import annotations

import dataclasses

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.layout_ops import LayoutOp, laid_out
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.layouts.anchors import Anchors
from blockdsl.gpu.layouts.coalescing import plan_global_access
from blockdsl.gpu.layouts.conversion import (
    plan_reduce_exchange,
    plan_scan_exchange,
    through_shared_memory,
)
from blockdsl.gpu.layouts.dot_operands import Effects, OperandAssignment, operand_rules
from blockdsl.gpu.layouts.gather import plan_gather
from blockdsl.gpu.layouts.linear import Layout, axis_bases
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.traverse import outside_combiners
from blockdsl.ir.uop import VOID, Program, Region, UOp, located, region, results_of

rules = Rules[Effects](operand_rules)


class Assignment(OperandAssignment):
    """The state of one run of `assign_layouts`."""

    def __init__(self, program: Program, context: Context) -> None:
        anchors = Anchors(program, context)
        super().__init__(anchors, anchors.schedule)
        self.used: set[UOp] = set()  # the nodes whose value something takes
        for node in self.anchors.order:
            self.used.update(node.results if isinstance(node, Region) else node.src)

    def region(self, old: Region, args: list[Layout], results: list[Layout]) -> Region:
        """Return `old` laid out, with its arguments and results in those layouts."""
        new_args = [UOp(Op.ARG, laid_out(arg, layout)) for arg, layout in zip(old.args, args)]
        self.defined.update(zip(old.args, new_args))
        places = []  # A load's list is still empty. It fills as later nodes ask for the load.
        for node in located(self.schedule[old]):
            if node.op is Op.LOAD and not node.arg.volatile:
                places.append(self.loads[node])
            elif effects := rules.apply(node, self):
                places.append(effects)
        values = [self.exactly(value, layout) for value, layout in zip(old.results, results)]
        return region(new_args, [effect for place in places for effect in place], values)

    def define_results(self, old: UOp, new: UOp) -> Effects:
        self.defined.update(zip(results_of(old), results_of(new)))
        return [new] if new.is_effect else []

    def together(self, node: UOp) -> tuple[list[UOp], Layout]:
        """Return the operands of an op that reads them all in one layout, and that layout."""
        layout = self.anchors.access_layout(node)
        return [self.get(operand, layout) for operand in outside_combiners(node)], layout


def assign_layouts(program: Program, context: Context) -> Program:
    """Give each block a layout and a memory space, and make every conversion an op."""
    return program.with_body(Assignment(program, context).region(program.body, [], []))


@rules.rule(Pat(Group.LOOP))
def _loop(state: Assignment, loop: UOp) -> Effects:
    layouts = [state.anchors[arg] for arg in loop.body.args]
    carried = layouts[loop.op is Op.FOR :]
    first = [state.exactly(source, layout) for source, layout in zip(loop.src, layouts)]
    body = state.region(loop.body, layouts, [*carried, state.uniform])
    return state.define_results(loop, loop.with_src((*first, body)))


@rules.rule(Pat(Op.IF))
def _if(state: Assignment, branch: UOp) -> Effects:
    layouts = [state.anchors[result] for result in results_of(branch)]
    condition = state.scalar(branch.src[0])
    regions = [state.region(inner, [], layouts) for inner in branch.regions]
    return state.define_results(branch, branch.with_src((condition, *regions)))


@rules.rule(Pat(Group.MEMORY))
def _access(state: Assignment, access: UOp) -> Effects:
    """Lay out a store, an atomic or a volatile load, which only the first replica does."""
    anchors, context = state.anchors, state.context
    pointer, mask, *operands = access.src
    pattern, layout = anchors.patterns[access], anchors.access_layout(access)
    plan, strides = plan_global_access(access, pointer, pattern, layout, context)
    data = [state.get(mask, plan.masks), *(state.get(each, plan.values) for each in operands)]
    src = (state.get(pointer, plan.pointers), *data, *map(state.scalar, strides))
    gives = access.op is Op.LOAD or access in state.used
    if gives and plan.values.replicas:
        broadcast = through_shared_memory(plan.values, plan.values, pattern.itemsize, context.chip)
        plan = dataclasses.replace(plan, broadcast=broadcast)
    type = laid_out(access, plan.values) if gives else VOID
    return state.define(access, UOp(LayoutOp[access.op.name], type, src, plan))


@rules.rule(Pat(Group.REDUCE_SCAN))
def _reduce_or_scan(state: Assignment, node: UOp) -> Effects:
    (blocks, layout), shape, axis = state.together(node), node.src[0].shape, node.arg.axis
    itemsizes = [block.dtype.itemsize for block in blocks]
    plan = plan_scan_exchange if node.op is Op.SCAN else plan_reduce_exchange
    exchange = plan(layout, axis_bases(shape, axis), itemsizes, state.context.chip)
    new = node.replace(src=(*blocks, node.body), arg=node.arg._replace(exchange=exchange))
    return state.define_results(node, new)


@rules.rule(Pat(Op.GATHER, "block", "index"))
def _gather(state: Assignment, gather: UOp, block: UOp, index: UOp) -> Effects:
    anchors, layout = state.anchors, state.anchors[gather].compact()
    plan = plan_gather(gather, layout, anchors[block], block not in anchors, state.context.chip)
    src = (state.get(block, plan.source), state.get(index, layout))
    return state.define(gather, UOp(LayoutOp.GATHER, laid_out(gather, layout), src, plan))


@rules.rule(Pat((Op.CUSTOM, Op.CUSTOM_EFFECT)))
def _custom(state: Assignment, custom: UOp) -> Effects:
    return state.define_results(custom, custom.with_src(state.together(custom)[0]))


@rules.rule(Pat((Op.PRINT, Op.ASSERT)))
def _print_or_assert(state: Assignment, node: UOp) -> Effects:
    return [node.with_src(state.together(node)[0])]


@rules.rule(Pat((Op.BARRIER, AsyncOp.ASYNC_TMA_LOAD, *ThreadOp)))
def _on_scalars(state: Assignment, node: UOp) -> Effects:
    return state.define(node, node.with_src(map(state.scalar, node.src)))

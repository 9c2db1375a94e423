"""Block UOps in, thread UOps out.

Regions are walked in order. The ops that decide something (accesses that write, folds, dots and
control) have a rule here; each asks `Values` for its sources in the layouts that it wants, and
gives the effects that stand in its place. What needs shared memory is still pure afterwards.
"""

from __future__ import annotations

import math
import operator

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.registers import (
    Fragment,
    array_type,
    do,
    indices,
    restored,
    split,
    storable,
    stored_dtype,
    thread_bits_are,
)
from blockdsl.gpu.ir.thread_ops import PrintLines, SharedAccess, ThreadOp
from blockdsl.gpu.layouts.assignment import Homes, reduced
from blockdsl.gpu.layouts.coalescing import plan_access
from blockdsl.gpu.layouts.linear import Layout, axis_bases, bits, selecting
from blockdsl.gpu.layouts.shared import SharedLayout, plan_walk, stage
from blockdsl.gpu.lower.convert_layout import through_memory
from blockdsl.gpu.lower.dots import TileLowering, tile_rules
from blockdsl.gpu.lower.reduce_scan import Folder
from blockdsl.gpu.lower.rematerialize import Values
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.shapes import log2
from blockdsl.ir.traverse import Schedule
from blockdsl.ir.uop import VOID, Program, Region, UOp, current_graph, region, results_of

Effects = list[UOp]
rules = Rules[Effects](tile_rules)


class Lowering(TileLowering):
    def __init__(self, program: Program, context: Context) -> None:
        super().__init__(Values(Homes(program, context)), Schedule(program.body))
        self.used: set[UOp] = set()  # the nodes whose value something takes
        for node in self.homes.order:
            self.used.update(node.results if isinstance(node, Region) else node.src)

    def region(self, old: Region, args: list[Layout], results: list[Layout]) -> Region:
        """`old` for one thread, with its arguments and results in those layouts."""
        graph = current_graph()
        new_args = [UOp(Op.ARG, array_type(a.dtype, at.length)) for a, at in zip(old.args, args)]
        for arg, new, layout in zip(old.args, new_args, args):
            self.values.define(arg, new, layout)
        places = []  # a load's list is still empty: it fills as later nodes ask for the load
        for node in self.schedule[old]:
            graph.location = node.loc
            if node.op is Op.LOAD and not node.arg.volatile:
                places.append(self.values.loads[node])
            elif effects := rules.apply(node, self):
                places.append(effects)
        values = [self.values.get(value, layout) for value, layout in zip(old.results, results)]
        return region(new_args, [effect for place in places for effect in place], values)

    def define_results(self, old: UOp, new: UOp, layouts: list[Layout]) -> Effects:
        for position, (result, layout) in enumerate(zip(results_of(old), layouts)):
            member = new.result(position, array_type(result.dtype, layout.length))
            self.values.define(result, member, layout)
        return [new] if new.is_effect else []


def lower_to_threads(program: Program, context: Context) -> Program:
    return program.with_body(Lowering(program, context).region(program.body, [], []))


@rules.rule(Pat(Group.LOOP))
def _loop(lowering: Lowering, loop: UOp) -> Effects:
    values = lowering.values
    layouts = [lowering.homes[arg] for arg in loop.body.args]
    carried = layouts[loop.op is Op.FOR :]
    first = [values.get(source, layout) for source, layout in zip(loop.src, layouts)]
    body = lowering.region(loop.body, layouts, [*carried, values.uniform])
    current_graph().location = loop.loc
    return lowering.define_results(loop, loop.with_src((*first, body)), carried)


@rules.rule(Pat(Op.IF))
def _if(lowering: Lowering, branch: UOp) -> Effects:
    layouts = [lowering.homes[result] for result in results_of(branch)]
    condition = lowering.values.scalar(branch.src[0])
    regions = [lowering.region(inner, [], layouts) for inner in branch.regions]
    current_graph().location = branch.loc
    return lowering.define_results(branch, branch.with_src((condition, *regions)), layouts)


@rules.rule(Pat(Group.MEMORY))
def _access(lowering: Lowering, access: UOp) -> Effects:
    """A store, an atomic or a volatile load happens once: in the first replica."""
    values, homes, context = lowering.values, lowering.homes, lowering.context
    pointer, mask, *operands = access.src
    plan = plan_access(access, pointer, homes.patterns[access], homes.site(access), context)
    layout = plan.values
    masks = values.get(mask, plan.masks)
    if layout.replicas:
        masks &= thread_bits_are(layout.replicas)
    data = [storable(values.get(operand, layout)) for operand in operands]
    src = (values.addresses(pointer, plan), masks, *data)
    gives = access.op is Op.LOAD or access in lowering.used
    new = UOp(ThreadOp[access.op.name], data[0].type if gives else VOID, src, plan.arg)
    if gives:
        old = new
        if layout.replicas:  # the others get the result from the first
            old = through_memory(Fragment(new, layout), layout, context.chip)
        values.define(access, restored(old, access.dtype), layout)
    return [new]


@rules.rule(Pat(Group.REDUCE_SCAN))
def _fold(lowering: Lowering, fold: UOp) -> Effects:
    blocks, shape = fold.src[:-1], fold.src[0].shape
    layout, axis = lowering.homes.joint(blocks), axis_bases(shape, fold.arg.axis)
    arrays = [lowering.values.get(block, layout) for block in blocks]
    folder = Folder(fold, lowering.context.chip)
    if fold.op is Op.SCAN:
        results, _ = folder.scan(arrays, layout, axis)
    else:
        results = folder.reduce(arrays, layout, axis)
        layout = reduced(layout, shape, fold.arg.axis)
    for result, value in zip(results_of(fold), results):
        lowering.values.define(result, value, layout)
    return []


@rules.rule(Pat(Op.GATHER, "block", "index"))
def _gather(lowering: Lowering, gather: UOp, block: UOp, index: UOp) -> Effects:
    """The block goes to shared memory, in row-major order, and each thread reads its picks."""
    source, layout = lowering.values.at_home(block), lowering.homes[gather]
    itemsize, axis = block.dtype.itemsize, gather.arg
    tile = SharedLayout.plain(bits(log2(block.numel)), itemsize)
    walk = plan_walk(source.layout, tile, lowering.context.chip, storing=True)
    start = stage(source, tile, walk, "the source of a gather", eager=False).start
    own, theirs = axis_bases(gather.shape, axis), axis_bases(block.shape, axis)
    step = math.prod(block.shape[axis + 1 :])
    above = step << len(own)
    # The index in the block of each element of the result, with 0 along the axis.
    fixed = layout.map(lambda at: at % step + at // above * (step << len(theirs)))
    chosen = lowering.values.get(index, layout) & (block.shape[axis] - 1)
    offsets = (indices(fixed) + chosen * step) * itemsize
    type = array_type(stored_dtype(block.dtype), layout.length)
    read = UOp(
        ThreadOp.PURE_SHARED_LOAD, type, (start, offsets), SharedAccess((0,) * layout.length)
    )
    lowering.values.define(gather, restored(read, block.dtype), layout)
    return []


@rules.rule(Pat((Op.CUSTOM, Op.CUSTOM_EFFECT)))
def _custom(lowering: Lowering, custom: UOp) -> Effects:
    """A thread with fewer than `pack` elements repeats them."""
    layout = lowering.homes.joint(custom.src) if custom.src else lowering.values.uniform
    missing = max(0, log2(custom.arg.pack) - len(layout.registers))
    layout = layout.with_registers(layout.registers + (0,) * missing)
    new = custom.with_src(lowering.values.get(source, layout) for source in custom.src)
    return lowering.define_results(custom, new, [layout] * len(custom.arg.results))


@rules.rule(Pat(Op.PRINT))
def _print(lowering: Lowering, printing: UOp) -> Effects:
    layout = lowering.homes.joint(printing.src) if printing.src else lowering.values.uniform
    shape = printing.src[0].shape if printing.src else ()
    places = [indices(layout.map(selecting(axis_bases(shape, axis)))) for axis in range(len(shape))]
    shown = [lowering.values.get(source, layout) for source in printing.src]
    lines = PrintLines(printing.arg.prefix, printing.arg.hex, len(shape))
    return [do(ThreadOp.PRINT, thread_bits_are(layout.replicas), *places, *shown, arg=lines)]


@rules.rule(Pat(Op.ASSERT, "condition"))
def _assert(lowering: Lowering, assertion: UOp, condition: UOp) -> Effects:
    holds, layout = lowering.values.at_home(condition)
    while holds.numel > 1:
        holds = operator.and_(*split(holds, 2))
    return [do(ThreadOp.ASSERT, holds, thread_bits_are(layout.replicas), arg=assertion.arg)]


@rules.rule(Pat(Op.BARRIER), Pat(list(ThreadOp)))
def _already_for_threads(lowering: Lowering, node: UOp) -> Effects:
    new = node.with_src(map(lowering.values.scalar, node.src))
    if node.dtype is not dtypes.void:
        lowering.values.define(node, new, lowering.values.uniform)
    return [new] if new.is_effect else []

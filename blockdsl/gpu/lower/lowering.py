"""Lowering: laid-out UOps in, thread UOps out.

Each node is lowered by itself, after its operands, to the array of registers that one thread has of
it. Lowering chooses nothing: layouts, conversions and swizzles are all in the types and arguments
of its input. What needs shared memory is still pure afterwards, so that it can leave loops.
"""

from __future__ import annotations

import operator

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.layout_ops import LayoutOp
from blockdsl.gpu.ir.operand_layouts import SCALAR, operand_layouts
from blockdsl.gpu.ir.registers import (
    Fragment,
    array_type,
    concatenate,
    do,
    indices,
    shuffle_vector,
    split,
    thread_bits_are,
)
from blockdsl.gpu.ir.thread_ops import PrintLines, ThreadOp
from blockdsl.gpu.layouts.linear import axis_bases, selecting, span
from blockdsl.gpu.lower.convert_layout import convert_layout
from blockdsl.gpu.lower.dots import dot_rules
from blockdsl.gpu.lower.gather import lower_gather
from blockdsl.gpu.lower.memory import memory_rules
from blockdsl.gpu.lower.reduce_scan import ReduceScan
from blockdsl.gpu.lower.state import Lowering, Registers
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.shapes import log2
from blockdsl.ir.traverse import outside_combiners, toposort
from blockdsl.ir.uop import Program, Region, Type, UOp, located, region

# A rule is given the registers of the node's operands, and returns those of its value.
rules = Rules[UOp](memory_rules, dot_rules)


def lower_to_threads(program: Program, context: Context) -> Program:
    """Replace each block by one thread's registers of it."""
    lowering = Lowering(context)
    lowered = lowering.lowered
    for node in located(toposort([program.body], outside_combiners)):
        src = [
            lowered[source]
            if wanted is None or wanted == source.type.layout
            else Fragment(lowered[source], source.type.layout or SCALAR).renamed(wanted)
            for source, wanted in zip(outside_combiners(node), operand_layouts(node))
        ]
        new = rules.apply(node, lowering, src)
        lowered[node] = new or node.replace(type=_register_type(node), src=src)
    return program.with_body(lowered[program.body])


def _register_type(node: UOp) -> Type:
    layout = node.type.layout
    return node.type if layout is None else array_type(node.dtype, layout.length)


@rules.rule(Pat(Op.REGION))
def _region(lowering: Lowering, src: Registers, old: Region) -> UOp:
    effects = [lowering.effects.get(effect) or lowering.lowered[effect] for effect in old.effects]
    return region(src[: len(old.args)], effects, src[len(old.args) + len(effects) :])


@rules.rule(Pat((*Group.VIEW, LayoutOp.MEMDESC_VIEW, LayoutOp.MEMDESC_ADDRESS)))
def _view(lowering: Lowering, src: Registers, view: UOp) -> UOp:
    return src[0]


@rules.rule(Pat(Op.IOTA))
def _iota(lowering: Lowering, src: Registers, iota: UOp) -> UOp:
    return indices(iota.type.layout)


@rules.rule(Pat(Op.STACK))
def _stack(lowering: Lowering, src: Registers, stack: UOp) -> UOp:
    (first, second), layout = src, stack.type.layout
    sides = layout.map(lambda index: index & 1)
    if 1 in layout.threads:
        return indices(sides).ne(0).where(second, first)
    places = enumerate(span(sides.registers, sides.origin))
    return shuffle_vector(concatenate(src), (side * layout.length + at for at, side in places))


@rules.rule(Pat(LayoutOp.REPEAT))
def _repeat(lowering: Lowering, src: Registers, repeat: UOp) -> UOp:
    [fewer] = operand_layouts(repeat)
    assert fewer is not None
    return Fragment(src[0], fewer).renamed(repeat.type.layout)


@rules.rule(Pat(LayoutOp.EVALUATE))
def _evaluate(lowering: Lowering, src: Registers, node: UOp) -> UOp:
    return do(ThreadOp.EVALUATE, *src)


@rules.rule(Pat(LayoutOp.CONVERT_LAYOUT))
def _convert_layout(lowering: Lowering, src: Registers, convert: UOp) -> UOp:
    source = Fragment(src[0], lowering.common_layout(convert))
    return convert_layout(source, convert.type.layout, convert.arg)


@rules.rule(Pat(LayoutOp.GATHER))
def _gather(lowering: Lowering, src: Registers, gather: UOp) -> UOp:
    return lower_gather(gather, *src)


@rules.rule(Pat(Group.REDUCE_SCAN))
def _reduce_or_scan(lowering: Lowering, src: Registers, node: UOp) -> UOp:
    emitter, layout = ReduceScan(node, lowering.context.chip), lowering.common_layout(node)
    axis = axis_bases(node.src[0].shape, node.arg.axis)
    if node.op is Op.SCAN:
        results, _ = emitter.scan(src, layout, axis)
    else:
        results = emitter.reduce(src, layout, axis)
    return UOp(Op.TUPLE, node.type, tuple(results))


@rules.rule(Pat((Op.CUSTOM, Op.CUSTOM_EFFECT)))
def _custom(lowering: Lowering, src: Registers, custom: UOp) -> UOp:
    """Repeat the elements of a thread that has fewer than `pack`."""
    layout = lowering.common_layout(custom)
    repeats = (0,) * max(0, log2(custom.arg.pack) - len(layout.registers))
    padded = layout.with_registers(layout.registers + repeats)
    return custom.with_src(Fragment(value, layout).renamed(padded) for value in src)


@rules.rule(Pat(Op.RESULT))
def _result(lowering: Lowering, src: Registers, result: UOp) -> UOp | None:
    [whole], count = src, (result.type.layout or SCALAR).length
    if whole.op is Op.TUPLE:
        member: UOp = whole.src[result.arg]
        return member
    if whole.op in (Op.CUSTOM, Op.CUSTOM_EFFECT) and count < whole.arg.pack:
        padded = whole.result(result.arg, array_type(result.dtype, whole.arg.pack))
        return shuffle_vector(padded, range(count))
    return None


@rules.rule(Pat(Op.PRINT))
def _print(lowering: Lowering, src: Registers, node: UOp) -> UOp:
    layout, shape = lowering.common_layout(node), node.src[0].shape if src else ()
    places = [indices(layout.map(selecting(axis_bases(shape, axis)))) for axis in range(len(shape))]
    lines = PrintLines(node.arg.prefix, node.arg.hex, len(shape))
    return do(ThreadOp.PRINT, thread_bits_are(layout.replicas), *places, *src, arg=lines)


@rules.rule(Pat(Op.ASSERT))
def _assert(lowering: Lowering, src: Registers, node: UOp) -> UOp:
    [holds], first = src, thread_bits_are(lowering.common_layout(node).replicas)
    while holds.numel > 1:
        holds = operator.and_(*split(holds, 2))
    return do(ThreadOp.ASSERT, holds, first, arg=node.arg)

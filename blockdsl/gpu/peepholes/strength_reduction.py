"""Strength reduction: a loop carries each 64-bit address that costs more to compute than to step.

    for i in range(n):                        p = x + first * stride + column
        load(x + (first + i) * stride   ->    for i in range(n):
               + column)                          load(p);  p += stride

This undoes the closed forms of passes/induction.py where the analyses no longer need them. LLVM
does the same for AMD, but `ptxas` does not for a 64-bit product.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import NamedTuple

from blockdsl.analysis.memo import Memo
from blockdsl.analysis.ranges import range_before_wrapping
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.peepholes.facts import Facts
from blockdsl.ir.cloning import clone_slice
from blockdsl.ir.dtypes import i32, i64
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import substitute, transform
from blockdsl.ir.traverse import Schedule, all_effects, toposort
from blockdsl.ir.uop import Program, UOp, const, region
from blockdsl.passes.simplify import Simplifier

FEWEST_INSTRUCTIONS = 5  # A step takes two, and two registers.


class Induction(NamedTuple):
    """A scalar that grows by the int64 `step` in each iteration. A pointer's counts elements."""

    step: UOp
    is_exact: bool  # It does not wrap, so it grows alike in a wider type.


class Carried(NamedTuple):
    arg: UOp
    initial: UOp
    step: UOp


def reduce_strength(program: Program, context: Context) -> Program:
    """Make each loop carry the addresses that are linear in its counter, where that pays."""
    loops = [effect for effect in all_effects(program.body) if effect.op is Op.FOR]
    if not loops:
        return program
    schedule, facts = Schedule(program.body), Facts(program.body, context.threads)
    chosen = {loop: _worth_carrying(loop, schedule, facts) for loop in loops}
    args = {node: each.arg for carried in chosen.values() for node, each in carried.items()}
    now: dict[UOp, UOp] = {}

    def change(old: UOp, new: UOp) -> UOp:
        if carried := chosen.get(old):
            values = [value for each in carried.values() for value in (each.initial, each.step)]
            values = list(map(Simplifier(), substitute(values, now)))
            new = _carrying(new, [each.arg for each in carried.values()], values[::2], values[1::2])
        now[old] = args.get(old, new)
        return now[old]

    return program.with_body(transform(program.body, change)) if args else program


def _carrying(loop: UOp, args: list[UOp], initial: list[UOp], steps: list[UOp]) -> UOp:
    body = loop.body
    following = [x.index(step) if x.dtype.is_ptr() else x + step for x, step in zip(args, steps)]
    body = region([*body.args, *args], body.effects, [*body.results, *following])
    return loop.with_operands(initial=[*loop.operands("initial"), *initial], body=body)


def _worth_carrying(loop: UOp, schedule: Schedule, facts: Facts) -> dict[UOp, Carried]:
    """Return the loop's 64-bit inductions that are costly, and that something else reads.

    A loop of matrix instructions has no registers to spare. It carries only what all threads
    share, which a warp keeps in its uniform registers.
    """
    body, counter = loop.body, loop.body.args[0]
    inside = [
        node for node in schedule.region_of if schedule.encloses(body, schedule.region_of[node])
    ]
    variant, is_uniform = set(inside), Memo(_is_uniform)
    multiplies = any(node.op in (ThreadOp.MMA, ThreadOp.WGMMA) for node in inside)
    inductions = {counter: Induction(const(1, i64), facts.ranges[counter].low >= 0)}
    for node in schedule[body]:
        moving = [source for source in node.src if source in variant]
        if moving and not node.shape and all(source in inductions for source in moving):
            found = _induction(node, inductions, facts)
            if found and (not multiplies or is_uniform[node]):
                inductions[node] = found
    readers = (node for node in (*inside, body) if node not in inductions)
    read = {source for node in readers for source in node.src}
    chosen = {}
    for node, (step, _) in inductions.items():
        if node in read and node.dtype.bits == 64:
            work = toposort([node], lambda each: [x for x in each.src if x in inductions])
            if sum(map(_instructions, work)) >= FEWEST_INSTRUCTIONS:
                initial = clone_slice(work, {counter: counter.const_like(0)})[node]
                chosen[node] = Carried(UOp(Op.ARG, node.type), initial, step)
    return chosen


def _induction(node: UOp, known: dict[UOp, Induction], facts: Facts) -> Induction | None:
    """Return how `node` grows, given that each operand is either in `known` or loop-invariant."""
    op, still = node.op, Induction(const(0, i64), True)
    a, b = (known.get(source, still) for source in (node.src[0], node.src[-1]))
    if op is Op.INDEX:
        is_linear = b.is_exact or node.src[1].dtype is i64
        return Induction(a.step + b.step, False) if is_linear else None
    if node.dtype not in (i32, i64):
        return None
    if op is Op.CAST and (a.is_exact or node.dtype is i32):
        step = a.step
    elif op is Op.ADD or op is Op.SUB:
        step = a.step.alu(op, b.step)
    elif op is Op.MUL and (a is still or b is still):
        step = b.step * node.src[0].cast(i64) if a is still else a.step * node.src[1].cast(i64)
    else:
        return None
    fits = range_before_wrapping(node, facts.ranges).fits(node.dtype)
    return Induction(step, a.is_exact and b.is_exact and fits)


def _instructions(node: UOp) -> int:
    """Return about how many instructions compute `node` from its operands."""
    if node.op is Op.ARG or node.op is Op.CAST:
        return 0
    if node.dtype.bits < 64 or (node.op is Op.INDEX and node.src[1].dtype is i32):
        return 1
    is_wide = node.op is Op.MUL and any(x.op not in (Op.CAST, Op.CONST) for x in node.src)
    return 3 if is_wide else 1 if node.op is Op.MUL else 2


def _is_uniform(node: UOp) -> Generator[UOp, bool, bool]:
    """Return whether `node` is computed with no thread id, and from nothing that was loaded."""
    if node.is_effect or node.op is ThreadOp.THREAD_ID:
        return False
    for source in node.src:
        if not (yield source):
            return False
    return True

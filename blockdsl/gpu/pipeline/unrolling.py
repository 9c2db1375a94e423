"""Unrolls each short loop whose tiles were all requested before it began: thread UOps in and out.

Such a loop has a slot for each iteration. Unrolled, it has constant addresses and no counter, its
first dot starts from zero, and the wgmmas of one iteration overlap the work of the next.

It comes after lowering, so that layouts are chosen for one copy of the body.
"""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.registers import do, shuffle_vector
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.pipeline.dot_graph import unpermuted
from blockdsl.gpu.pipeline.register_pressure import SPARE_WORDS, RegisterPressure
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import inline, sequence, transform
from blockdsl.ir.traverse import Schedule, all_effects, outside_combiners
from blockdsl.ir.uop import Program, UOp

MOST_OPERATIONS = 1200  # of a thread, in all the iterations
_WAITS = {ThreadOp.CP_ASYNC_WAIT, ThreadOp.MBARRIER_WAIT}
_COPIES = {ThreadOp.CP_ASYNC, ThreadOp.TMA_LOAD}


def unroll_prefetched_loops(program: Program, context: Context) -> Program:
    """Unroll each small loop that waits for tiles and requests none."""
    loops = list(filter(_is_prefetched, all_effects(program.body)))
    schedule = Schedule(program.body) if loops else None
    chosen = {loop for loop in loops if schedule and _is_small(loop, schedule[loop.body], context)}
    if not chosen:
        return program
    body = transform(program.body, lambda old, new: _unrolled(new) if old in chosen else None)
    return program.with_body(transform(body, _folded))


def _is_prefetched(loop: UOp) -> bool:
    if loop.op is not Op.FOR or loop.operand("trip_count").op is not Op.CONST:
        return False
    ops = {effect.op for effect in all_effects(loop.body)}
    return not ops.isdisjoint(_WAITS) and ops.isdisjoint({*_COPIES, *Group.LOOP})


def _is_small(loop: UOp, nodes: Sequence[UOp], context: Context) -> bool:
    """Return whether the loop's own instructions matter, and its body has registers to spare.

    In a longer body they do not, and `ptxas` spills what it moves from one iteration to another.
    """
    operations = sum(node.numel for node in nodes if node.op is not ThreadOp.SHUFFLE_VECTOR)
    sources = {node: tuple(outside_combiners(node)) for node in nodes}
    peak = max(RegisterPressure(loop.body, nodes, sources, context).live)
    short = 0 < loop.operand("trip_count").arg * operations <= MOST_OPERATIONS
    return bool(short and peak + SPARE_WORDS <= context.registers)


def _unrolled(loop: UOp) -> UOp:
    trip_count, *values = loop.operands("trip_count", "initial")
    effects: list[UOp] = []
    for iteration in range(trip_count.arg):
        done, values = inline(loop.body, [trip_count.const_like(iteration), *values])
        effects += [effect for effect in done if effect.op is not ThreadOp.TILES_READY]
        # Its pure work stays in the iteration, which so needs no more registers than in the loop.
        if pure := [x for x in values if x.shape and not unpermuted(x).is_effect]:
            effects.append(do(ThreadOp.EVALUATE, *pure))
    return sequence(effects, values)


def _folded(old: UOp, new: UOp) -> UOp | None:
    """Fold what the first values of the loop's arguments have made constant."""
    if new.op is ThreadOp.SHUFFLE_VECTOR and len(new.src) == 1:
        return shuffle_vector(new.src[0], new.arg)
    if new.op is ThreadOp.TMA_STORE_WAIT:  # The first iteration has no earlier store's buffer.
        return new.with_src(buffer for buffer in new.src if buffer.op is not Op.CONST)
    return None

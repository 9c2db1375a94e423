"""Puts the accesses to shared memory, and the MMAs that they feed, in an order.

Lowering leaves them as pure values, so the schedule has moved them out of loops and dropped those
that nothing reads. Here they become allocations, stores, loads and MMAs, which are effects.
"""

from __future__ import annotations

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.pipeline.effect_scheduling import schedule_as_effects
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.uop import VOID, Program, UOp

_EFFECT_FORMS: dict[OpKind, OpKind] = {
    ThreadOp.PURE_SHARED_LOAD: ThreadOp.SHARED_LOAD,
    ThreadOp.PURE_MMA: ThreadOp.MMA,
}
_LOADS = (ThreadOp.PURE_SHARED_LOAD, ThreadOp.LOAD)


def order_shared(program: Program, context: Context) -> Program:
    """Turn the pure nodes that use shared memory or the tensor cores into effects."""
    return schedule_as_effects(program, _needs_order, _as_effects, _stores_first)


def _needs_order(node: UOp) -> bool:
    return node.op in (ThreadOp.PURE_SHARED_STORE, ThreadOp.SEQUENCE_POINT, *_EFFECT_FORMS)


def _as_effects(node: UOp, src: tuple[UOp, ...]) -> tuple[list[UOp], UOp]:
    if node.op is ThreadOp.SEQUENCE_POINT:
        return [], src[0]
    if node.op in _EFFECT_FORMS:
        effect = node.replace(op=_EFFECT_FORMS[node.op], src=src)
        return [effect], effect
    buffer = UOp(ThreadOp.SHARED_ALLOC, node.type, (), node.arg.space)
    return [buffer, UOp(ThreadOp.SHARED_STORE, VOID, (buffer, *src[:3]), node.arg.access)], buffer


def _stores_first(nodes: list[UOp]) -> list[UOp]:
    """Move each eager store, with what it needs, above the earlier loads that it does not need.

    Then one barrier serves both operands of a dot, or several independent reductions, and a
    prefetched tile leaves its registers before the next is loaded.
    """
    arranged: list[UOp] = []
    waiting: dict[UOp, None] = {}  # the nodes since the first load after any other effect
    for node in nodes:
        if node.op is ThreadOp.PURE_SHARED_STORE and node.arg.eager and waiting:
            needed, pending = {node}, [node]
            while pending:
                fresh = [s for s in pending.pop().src if s in waiting and s not in needed]
                needed.update(fresh)
                pending += fresh
            if not any(each.op in _LOADS for each in needed):
                arranged += [*(each for each in waiting if each in needed), node]
                waiting = {each: None for each in waiting if each not in needed}
                continue
        if (node.is_effect and node.op not in _LOADS) or node.op is ThreadOp.PURE_SHARED_STORE:
            arranged += [*waiting, node]
            waiting = {}
        elif waiting or node.op in _LOADS:
            waiting[node] = None
        else:
            arranged.append(node)
    return [*arranged, *waiting]

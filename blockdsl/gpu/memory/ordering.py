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


def order_shared(program: Program, context: Context) -> Program:
    """Turn the pure nodes that use shared memory or the tensor cores into effects."""
    return schedule_as_effects(program, _needs_order, _as_effects)


def _needs_order(node: UOp) -> bool:
    return node.op in (ThreadOp.PURE_SHARED_STORE, ThreadOp.SEQUENCE_POINT, *_EFFECT_FORMS)


def _as_effects(node: UOp, src: tuple[UOp, ...]) -> tuple[list[UOp], UOp]:
    if node.op is ThreadOp.SEQUENCE_POINT:
        return [], src[0]
    if node.op in _EFFECT_FORMS:
        form = _EFFECT_FORMS[node.op]
        named = dict(zip(node.op.positions, src))
        effect = node.replace(op=form, src=[named[name] for name in form.positions])
        return [effect], effect
    buffer = UOp(ThreadOp.SHARED_ALLOC, node.type, (), node.arg.space)
    return [buffer, UOp(ThreadOp.SHARED_STORE, VOID, (buffer, *src[:3]), node.arg.access)], buffer

"""Finds the part of a loop that runs an iteration early, so that its dots overlap its other work.

In attention, a dot feeds the softmax, which feeds a dot that only accumulates. Nothing of one
iteration can run beside the softmax. But the accumulating dot of the iteration before can:

    scores = dot(q, k[i + 1]);  acc = dot(weights, v[i], acc);  weights = softmax(scores)

The *late* dots are those that take another's result, and feed none. The early part is all that does
not depend on them, or on an effect that must keep its place. There may be any number of each.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.layouts.shared import WORD
from blockdsl.gpu.layouts.views import VIEWS
from blockdsl.gpu.pipeline.multibuffer import Multibuffers
from blockdsl.gpu.pipeline.prefetches import Prefetches, size_of
from blockdsl.gpu.pipeline.register_pressure import SPARE_WORDS
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import UOp


class Rotation(NamedTuple):
    """The `effects` of the early part, and the pure `values` that it hands on."""

    effects: list[UOp]
    values: list[UOp]


def find_rotation(loads: Prefetches, buffers: Multibuffers, context: Context) -> Rotation | None:
    """Return the early part of the loop, if it has one and the registers allow it."""
    body, dots, top = loads.body, loads.body.async_dots, loads.body.region.effects
    simple = all(x in top and x.arg.promotion_depth is None and buffers.holds(x, "b") for x in dots)
    nested = any(effect.op in Group.LOOP for effect in body.effects)
    if len(dots) < 2 or not simple or nested or not context.options.overlap:
        return None
    feeding = set(body.slice(x for dot in dots for x in dot.operands("a", "b")))
    late_dots = [dot for dot in dots if dot not in feeding and body.follows_a_dot(dot)]
    needed = set(body.slice(dot.operand("a") for dot in late_dots))
    fixed = [x for x in body.effects if x not in loads and not (x in needed and _moves(x, loads))]
    late = body.dependents(fixed)
    if not late_dots or any(dot.operand("a") in late for dot in late_dots):
        return None
    effects = [effect for effect in top if effect not in late and effect not in loads]
    derived = body.dependents(x for x in effects if x.op is not Op.LOAD) - late
    users = [x for x in body.varying if x in late]
    taken = [*(x for user in users for x in body.inputs(user)), *body.region.results]
    renames = {*VIEWS, Op.REGION}
    crossing = toposort(taken, lambda x: body.inputs(x) if x in derived and x.op in renames else ())
    handed_on = [x for x in crossing if x in derived and x.op not in renames]
    words = sum(map(size_of, (*handed_on, *dots))) // (WORD * context.threads)
    if words + SPARE_WORDS > context.registers:
        return None
    return Rotation(effects, [x for x in handed_on if not x.is_effect and x.op is not Op.ARG])


def _moves(effect: UOp, loads: Prefetches) -> bool:
    """Return whether an effect of the loop's own region may pass the previous iteration's."""
    if effect.op is Op.LOAD:
        return loads.obstacles.get(effect) == ""
    if effect.op is Op.IF:
        return effect in loads.body.region.effects and not any(x.effects for x in effect.regions)
    return effect.op in (AsyncOp.ASYNC_DOT, AsyncOp.DOT_WAIT)

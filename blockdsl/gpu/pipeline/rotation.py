"""Finds the part of a loop that runs an iteration early, so that its dots overlap its other work.

In attention, a dot feeds the softmax, which feeds a dot that only accumulates. Nothing of one
iteration can run beside the softmax. But the accumulating dot of the iteration before can:

    scores = dot(q, k[i + 1]);  acc = dot(weights, v[i], acc);  weights = softmax(scores)

The *late* dots are those that take another's result, and feed none. The early part is all that does
not depend on them, or on an effect that must keep its place. There may be any number of each.

If no dot feeds another, the early part is the arithmetic that makes their operands, such as
unpacking weights. That is worth its registers only if no other program can use the tensor cores.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.layouts.shared import WORD
from blockdsl.gpu.layouts.views import VIEWS
from blockdsl.gpu.pipeline.loop_body import LoopBody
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

    def __bool__(self) -> bool:
        return bool(self.effects or self.values)


def find_rotation(
    loads: Prefetches, buffers: Multibuffers, shared_bytes: int, context: Context
) -> Rotation | None:
    """Return the early part of the loop, if it has one and the registers allow it."""
    body, dots, top = loads.body, loads.body.async_dots, loads.body.region.effects
    simple = all(dot in top and dot.arg.promotion_depth is None for dot in dots)
    nested = any(effect.op in Group.LOOP for effect in body.effects)
    if not (dots and simple and context.options.overlap) or nested:
        return None
    feeding = set(body.slice(x for dot in dots for x in dot.operands("a", "b")))
    sums = sum(map(size_of, dots)) // (WORD * context.threads) + SPARE_WORDS
    if chained := not feeding.isdisjoint(dots):
        late_dots = [dot for dot in dots if dot not in feeding and body.follows_a_dot(dot)]
        suits = all(buffers.holds(dot, "b") for dot in dots)
        operands = [dot.operand("a") for dot in late_dots]
    else:
        suits = context.chip.resident(context.threads, sums, shared_bytes) == 1
        operands = [x for dot in dots for x in dot.operands("a", "b") if body.computes(x)]
    if not (suits and operands):
        return None
    needed = set(body.slice(operands))
    fixed = [x for x in body.effects if x not in loads and not (x in needed and _moves(x, loads))]
    late = body.dependents(fixed)
    if not late.isdisjoint(operands):
        return None
    effects = [effect for effect in top if effect not in late and effect not in loads]
    derived = body.dependents(x for x in effects if x.op is not Op.LOAD)
    if not chained:  # Addresses are not handed on: an earlier stage may need them.
        indices = {index for load in loads for index in loads.indices[load]}
        derived |= needed & body.dependents(x for x in needed - indices if x.op is Op.LOAD)
    handed_on = _crossing(body, derived - late, late)
    values = [x for x in handed_on if not x.is_effect and x.op is not Op.ARG]
    # A left operand is made from wider values, which wait while the dot before reads its registers.
    wider = (
        [] if chained else [dot.operand("a") for dot in dots if dot.operand("a") in operands] * 2
    )
    words = sums + sum(map(size_of, (*handed_on, *wider))) // (WORD * context.threads)
    return Rotation(effects, values) if words <= context.registers else None


def _crossing(body: LoopBody, early: set[UOp], late: set[UOp]) -> list[UOp]:
    """Return the `early` values that the `late` nodes or the next iteration take, behind views."""
    taken = [x for user in body.varying if user in late for x in body.inputs(user)]
    renames = {*VIEWS, Op.REGION}

    def follow(node: UOp) -> Sequence[UOp]:
        return body.inputs(node) if node in early and node.op in renames else ()

    found = toposort([*taken, *body.region.results], follow)
    return [node for node in found if node in early and node.op not in renames]


def _moves(effect: UOp, loads: Prefetches) -> bool:
    """Return whether an effect of the loop's own region may pass the previous iteration's."""
    if effect.op is Op.LOAD:
        return loads.obstacles.get(effect) == ""
    if effect.op is Op.IF:
        return effect in loads.body.region.effects and not any(x.effects for x in effect.regions)
    return effect.op in (AsyncOp.ASYNC_DOT, AsyncOp.DOT_WAIT)

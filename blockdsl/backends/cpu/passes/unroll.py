"""Unrolls the short loops that only read memory into the blocks that they carry.

    for down in range(3):                       total = load(p) + load(p + 1) + ...
        for right in range(3):          ->
            total += load(p + down * n + right)

A loop passes its blocks through scratch memory in every iteration. Unrolled, a window of a
convolution, a pool or a stencil fuses into one loop nest, and its offsets and masks are constants.
"""

from __future__ import annotations

from blockdsl.ir.declaration import PURE
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import inline, sequence, transform
from blockdsl.ir.traverse import dependents, toposort
from blockdsl.ir.uop import Program, UOp
from blockdsl.passes.simplify import simplify

# The limits on a loop after unrolling, which keep its compile time short.
_MOST_LOADS, _MOST_OPS = 12, 256
_MATH_OPS = 32  # about what a math function expands to
_FUSIBLE = Group.ELEMENTWISE | {Op.HINT, Op.EXPAND, Op.RESHAPE}


def unroll_short_loops(program: Program, context: object = None) -> Program:
    body = transform(program.body, _unrolled)
    return program if body is program.body else simplify(program.with_body(body))


def _unrolled(old: UOp, loop: UOp) -> UOp | None:
    if loop.op is not Op.FOR or not _is_short(loop):
        return None
    effects: list[UOp] = []
    values, trip_count = loop.operands("initial"), loop.operand("trip_count")
    for counter in range(trip_count.arg):
        own, results = inline(loop.body, [trip_count.const_like(counter), *values])
        effects, values = effects + own, tuple(results)
    return sequence(effects, values)


def _is_short(loop: UOp) -> bool:
    trip_count, body = loop.operand("trip_count"), loop.body
    if trip_count.op is not Op.CONST or not any(value.shape for value in body.results):
        return False
    if any(effect.op is not Op.LOAD or effect.arg.fetches_anew for effect in body.effects):
        return False
    own = {*body.args, *body.effects}
    nodes = toposort(
        body.src, lambda node: node.src if node.op.nature is PURE or node in own else ()
    )
    varying = dependents(own, {node: node.src for node in nodes}) - own
    if any(node.op not in _FUSIBLE for node in varying):
        return False
    blocks = [node for node in varying if node.shape and node.op not in Group.VIEW]
    ops = sum(_MATH_OPS if node.op is Op.MATH else 1 for node in blocks)
    loads = sum(bool(load.shape) for load in body.effects)
    count: int = trip_count.arg
    return 0 < count * max(ops, 1) <= _MOST_OPS and count * loads <= _MOST_LOADS

"""Sinks each load of the next iteration's tile below the store that frees this tile's registers.

    next = load(i + 1)                      shared_store(tile)
    shared_store(tile)          becomes     next = load(i + 1)
    dot                                     dot

On the left both tiles are live at once, so the loop needs registers for two and ends by copying
one to the other, which waits for the load. On the right the load stays in flight under the dot.
"""

from __future__ import annotations

from collections.abc import Iterable

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.declaration import PURE
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Program, UOp, region


def delay_prefetches(program: Program, context: Context) -> Program:
    return program.with_body(transform(program.body, _delayed))


def _inputs(nodes: Iterable[UOp]) -> set[UOp]:
    return set(toposort(nodes, lambda node: node.src if node.op.nature is PURE else ()))


def _can_be_passed(effect: UOp) -> bool:
    if effect.op is ThreadOp.LOAD:
        return not effect.arg.how.fetches_anew
    stays_on_chip = effect.op in (ThreadOp.SHARED_LOAD, ThreadOp.SHARED_STORE, ThreadOp.MMA)
    return stays_on_chip or (effect.op is Op.BARRIER and effect.arg == "shared")


def _delayed(old: UOp, loop: UOp) -> UOp | None:
    if loop.op is not Op.FOR:
        return None
    body = loop.body
    effects = list(body.effects)
    stored = {x: _inputs(x.operands("value")) for x in effects if x.op is ThreadOp.SHARED_STORE}
    if not stored:
        return None
    used = {source for node in toposort(effects) for source in node.src}
    for tile, following in zip(body.args[1:], body.results):
        unread = _inputs([following]) - used
        for load in [x for x in effects if x in unread and x.op is ThreadOp.LOAD]:
            start = place = effects.index(load)
            for position in range(start, len(effects)):
                if not _can_be_passed(effects[position]):
                    break
                if tile in stored.get(effects[position], ()):
                    place = position
            effects.insert(place, effects.pop(start))
    return loop.with_operands(body=region(body.args, effects, body.results))

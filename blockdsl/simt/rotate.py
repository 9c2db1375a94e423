"""Keeps the tensor cores busy across the barrier of a pipelined loop.

A trip begins with a wait, a barrier and the loads of its first fragments, and nothing can be
multiplied until they are done. So they move into the trip before, ahead of its last products:

    wait; barrier; a = load(0)                      first = (wait; barrier; load(0))
    copy; mma(a)                        becomes     loop:  copy; mma(first)
    b = load(1); mma(b)                                    b = load(1)
                                                           first = (wait; barrier; load(0)); mma(b)

After the last trip this reads a slot that was filled with zeros, and nothing uses the result.
"""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import sequence, substitute, transform
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, Region, UOp, region
from blockdsl.simt.context import Context
from blockdsl.simt.ops import ThreadOp
from blockdsl.simt.shared import buffers_of

CARRIED_BYTES = 128  # of fragments, in each thread


def rotate_loops(program: Program, context: Context) -> Program:
    if not any(map(_is_pipelined, all_effects(program.body))):
        return program
    body = transform(program.body, lambda old, new: _rotated(new) if _is_pipelined(new) else None)
    return program.with_body(body)


def _is_pipelined(loop: UOp) -> bool:
    ops = [effect.op for effect in loop.body.effects] if loop.op is Op.FOR else []
    synchronous = ThreadOp.MMA in ops and ThreadOp.SIGNAL_WAIT not in ops
    return synchronous and ops[:2] == [ThreadOp.COPY_WAIT, Op.BARRIER]


def _first_loads(body: Region) -> list[UOp]:
    """Those from this loop's rings, whose addresses depend only on the slot."""
    loads, room, rings = [], CARRIED_BYTES, set(buffers_of(body.effects[0]))
    for effect in body.effects:
        if effect.op is ThreadOp.MMA:
            break
        if effect.op is ThreadOp.SHARED_LOAD and rings.issuperset(buffers_of(effect)):
            room -= effect.numel * effect.dtype.itemsize
            loads += [effect] * (room >= 0)
    return loads


def _copies_later(effects: Sequence[UOp]) -> list[UOp]:
    """Loads from shared memory queue behind copies, so with stages to spare those start halfway."""
    copies = [each for each in effects if each.op in (ThreadOp.COPY, ThreadOp.COPY_COMMIT)]
    others = [each for each in effects if each not in copies]
    products = [at for at, each in enumerate(others) if each.op is ThreadOp.MMA]
    middle = products[(len(products) - 1) // 2]
    return [*others[:middle], *copies, *others[middle:]]


def _rotated(loop: UOp) -> UOp:
    body, loads = loop.body, _first_loads(loop.body)
    head = [*body.effects[:2], *loads]

    def copy_of_head(values: Sequence[UOp]) -> list[UOp]:
        carried = dict(zip(body.args[1:], values))
        return [effect.with_src(substitute(effect.src, carried)) for effect in head]

    early, fragments = copy_of_head(loop.src[1:-1]), [UOp(Op.ARG, load.type) for load in loads]
    late = copy_of_head(body.results)
    gone = {effect: sequence([]) for effect in head[:2]}
    gone |= {load: sequence([], fragment) for load, fragment in zip(loads, fragments)}
    [rest] = substitute([body], gone)
    assert isinstance(rest, Region)
    effects = _copies_later(rest.effects) if head[0].arg else list(rest.effects)
    last = max(at for at, effect in enumerate(effects) if effect.op is not ThreadOp.MMA) + 1
    effects[last:last] = late
    new = region([*rest.args, *fragments], effects, [*rest.results, *late[2:]])
    rotated = loop.with_src((*loop.src[:-1], *early[2:], new))
    return sequence([*early, rotated], rotated)

"""Gives shared memory an order and addresses.

Lowering leaves staged blocks as pure values, so the schedule has moved them out of loops and
dropped those that nothing reads. Here they become buffers, stores and loads, and buffers whose
lives do not meet come to share bytes.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator

from blockdsl.errors import OutOfResources
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.pipeline.effect_scheduling import schedule_as_effects
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.uop import VOID, Program, Region, UOp

PRIVATE_BYTES = 1024  # small buffers share no bytes, up to this total: sharing costs barriers
_IN_ORDER: dict[OpKind, OpKind] = {
    ThreadOp.PURE_SHARED_LOAD: ThreadOp.SHARED_LOAD,
    ThreadOp.PURE_MMA: ThreadOp.MMA,
}
_LOADS = (ThreadOp.PURE_SHARED_LOAD, ThreadOp.LOAD)


def order_shared(program: Program, context: Context) -> Program:
    """Make effects of the pure nodes that use shared memory or the tensor cores."""
    return schedule_as_effects(program, _is_staged, _as_effects, _stores_first)


def _is_staged(node: UOp) -> bool:
    return node.op in (ThreadOp.PURE_SHARED_STORE, ThreadOp.SEQUENCE_POINT, *_IN_ORDER)


def _as_effects(node: UOp, src: tuple[UOp, ...]) -> tuple[list[UOp], UOp]:
    if node.op is ThreadOp.SEQUENCE_POINT:
        return [], src[0]
    if node.op in _IN_ORDER:
        effect = UOp(_IN_ORDER[node.op], node.type, src, node.arg)
        return [effect], effect
    buffer = UOp(ThreadOp.SHARED_ALLOC, node.type, (), node.arg.space)
    return [buffer, UOp(ThreadOp.SHARED_STORE, VOID, (buffer, *src), node.arg.access)], buffer


def _stores_first(nodes: list[UOp]) -> list[UOp]:
    """Move each eager PURE_SHARED_STORE, with what it needs, above the loads before it that it does not need.

    Then one barrier serves both operands of a dot, or several independent reductions, and a
    prefetched tile leaves its registers before the next is loaded.
    """
    arranged: list[UOp] = []
    waiting: dict[UOp, None] = {}  # from the first load since the last other effect on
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


def buffers_of(effect: UOp) -> Iterator[UOp]:
    """The buffers that an effect has an address in. Offsets are only ever added to the right."""
    for source in effect.src if isinstance(effect.op, ThreadOp) else ():
        while source.op is Op.ADD and not source.shape:
            source = source.src[0]
        if source.op is ThreadOp.SHARED_ALLOC:
            yield source


def overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


@dataclasses.dataclass
class _Life:
    """From one effect to another, counted through the program."""

    first: int
    last: int

    def meets(self, other: _Life) -> bool:
        return self.first <= other.last and other.first <= self.last


def _lives(body: Region) -> dict[UOp, _Life]:
    lives: dict[UOp, _Life] = {}
    now = 0

    def walk(region: Region) -> None:
        nonlocal now
        for effect in region.effects:
            now = start = now + 1
            if effect.op is ThreadOp.SHARED_ALLOC:
                lives[effect] = _Life(now, now)
            for buffer in buffers_of(effect):
                lives[buffer].last = now
            for inner in effect.regions:
                walk(inner)
            if effect.op in Group.LOOP:  # the next trip needs again what this one did
                for life in lives.values():
                    if life.first < start <= life.last:
                        life.last = now

    walk(body)
    return lives


def allocate(program: Program, context: Context) -> dict[UOp, range]:
    """The bytes of each buffer: the largest first, each at the lowest address that is free."""
    lives = _lives(program.body)
    spare = PRIVATE_BYTES
    for buffer in sorted(lives, key=lambda buffer: buffer.arg.size):
        if (spare := spare - buffer.arg.size) >= 0:
            lives[buffer] = _Life(0, sys.maxsize)
    places: dict[UOp, range] = {}
    for buffer in sorted(lives, key=lambda buffer: -buffer.arg.size):
        size, alignment, *_ = buffer.arg
        taken = [place for other, place in places.items() if lives[other].meets(lives[buffer])]
        start = 0
        for place in sorted(taken, key=lambda place: place.start):
            if start + size > place.start:
                start = max(start, -(-place.stop // alignment) * alignment)
        places[buffer] = range(start, start + size)
    context.shared_bytes = max((place.stop for place in places.values()), default=0)
    if context.shared_bytes > context.chip.shared_bytes:
        raise _too_much(program, context, places, lives)
    return places


def _too_much(
    program: Program, context: Context, places: dict[UOp, range], lives: dict[UOp, _Life]
) -> OutOfResources:
    highest = max(places, key=lambda buffer: places[buffer].stop)
    together = [buffer for buffer in places if lives[buffer].meets(lives[highest])]
    lines = [f"{b.arg.size} bytes for {b.arg.purpose} ({b.loc})" for b in together[:4]]
    staged = any(buffer.arg.managed for buffer in together)
    return OutOfResources(
        f"`{program.name}` needs {context.shared_bytes} bytes of shared memory in each program, "
        f"and {context.chip.name} has {context.chip.shared_bytes}",
        "\n".join([*lines, f"Use smaller blocks{' or a lower num_stages' if staged else ''}."]),
        together[0].loc,
    )

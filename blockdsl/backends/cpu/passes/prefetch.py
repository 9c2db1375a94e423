"""Software prefetching: while a program computes, the cache fetches the blocks that come next.

The pass expects each access to recur in the next iteration of its loop or, outside loops and in a
loop's last iteration, in the next program. It puts a PREFETCH of that next block at the start of
the region. The fusion plan gives it to the region's longest loop nest, which prefetches a few cache
lines in each iteration (codegen/prefetch.py).

A block may be at an address that the region loads, as a row of an embedding or a page of a cache
is. The pass then loads the next such address early, if it is within its array.
"""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import NamedTuple

from blockdsl.analysis.aliasing import base_pointer
from blockdsl.backends.cpu.ops import CpuOp, has_contiguous_rows, has_scalar_origin
from blockdsl.backends.cpu.passes.bounds_checks import is_in_bounds
from blockdsl.backends.cpu.passes.grid_order import fastest_axis
from blockdsl.backends.cpu.runtime.abi import CACHE_LINE
from blockdsl.ir.cloning import clone_slice
from blockdsl.ir.declaration import PURE
from blockdsl.ir.dtypes import i32, pointee
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import VOID, Program, Region, Type, UOp, region

_LARGEST_BLOCK = 256 << 10  # bytes; more would push out of the cache what is in use
_SMALLEST_BLOCK = 4 * CACHE_LINE  # The processor's own look-ahead covers a smaller one.
_DISTANCE = 4096  # bytes; a block that is prefetched from nearer than this arrives late
_MOST_BLOCKS = 8  # that one region prefetches
_SHORTEST_STORED_ROW = 1024  # bytes; shorter ones run slower if they are fetched ahead
_NEAR = 8  # Blocks that are within this share of their size from each other are nearly the same.
_FOLLOWED = Group.ELEMENTWISE | Group.VIEW | {Op.HINT, CpuOp.STRIDED, CpuOp.BOX, CpuOp.GUARDED}


class _Recurrence(NamedTuple):
    """What is one higher when a region next runs. `loop` is the counter's FOR, if it has one."""

    counter: UOp
    loop: UOp | None = None
    outer: _Recurrence | None = None


def add_prefetches(program: Program, context: object) -> Program:
    # The body of a WHILE has no recurrence.
    recurrences = {
        program.body: _Recurrence(UOp(Op.PROGRAM_ID, Type(i32), (), fastest_axis(program)))
    }
    pending = [program.body]
    while pending:
        outer = pending.pop()
        for effect in outer.effects:
            for inner in effect.regions if effect.op is not Op.WHILE else ():
                own = _Recurrence(inner.args[0], effect, recurrences[outer]) if inner.args else None
                recurrences[inner] = own or recurrences[outer]
                pending.append(inner)
    now: dict[UOp, UOp] = {}

    def change(old: UOp, new: UOp) -> UOp:
        if isinstance(new, Region) and old in recurrences:
            new = _with_prefetches(new, recurrences[old], now)
        now[old] = new
        return new

    return program.with_body(transform(program.body, change))


def _with_prefetches(body: Region, recurrence: _Recurrence, now: Mapping[UOp, UOp]) -> Region:
    blocks: list[UOp] = []
    for access in filter(_worth_prefetching, body.effects):
        block = _usual(access.operand("pointer"))
        if len(blocks) < _MOST_BLOCKS and not any(_nearly_same(block, x) for x in blocks):
            blocks.append(block)
    effects: list[UOp] = []
    early: dict[tuple[UOp, UOp], UOp] = {}
    for block in blocks:
        steps = max(1, _DISTANCE // _bytes(block)) if block.numel == block.shape[-1] else 1
        origin = _later(block, recurrence.counter, steps, {*body.effects}, early)
        if origin is not None:
            origin = _past_the_end(block, origin, recurrence, steps, now)
            effects.append(UOp(CpuOp.PREFETCH, VOID, (block.with_operands(origin=origin),)))
    return (
        region(body.args, [*early.values(), *effects, *body.effects], body.results)
        if effects
        else body
    )


def _usual(pointer: UOp) -> UOp:
    return pointer.operand("usual") if pointer.op is CpuOp.GUARDED else pointer


def _bytes(pointer: UOp) -> int:
    return pointer.numel * pointee(pointer.dtype).itemsize


def _worth_prefetching(effect: UOp) -> bool:
    """Return whether an effect is an access that runs faster if its block is prefetched."""
    if effect.op not in Group.MEMORY or not has_contiguous_rows(block := _usual(effect.src[0])):
        return False
    if not _SMALLEST_BLOCK <= _bytes(block) <= _LARGEST_BLOCK:
        return False
    rows = block.numel // block.shape[-1]
    return effect.op is not Op.STORE or rows == 1 or _bytes(block) // rows >= _SHORTEST_STORED_ROW


def _later(
    block: UOp, counter: UOp, steps: int, own: set[UOp], early: dict[tuple[UOp, UOp], UOp]
) -> UOp | None:
    """Return a block's origin `steps` on, if that can be known before any effect in `own`.

    The loads that it needs are added to `early`.
    """

    def follow(node: UOp) -> tuple[UOp, ...]:
        return node.src if node.op.nature is PURE or (node.op is Op.LOAD and node in own) else ()

    nodes = toposort(block.src, follow)
    loads = [node for node in nodes if node in own]
    if not all(map(_can_load_early, loads)) or any(
        x in own for x in toposort(block.src[1:], follow)
    ):
        return None
    pure = [node for node in nodes if node.op.nature is PURE]
    if any(node.src and node.op not in _FOLLOWED and node.op is not Op.RESULT for node in pure):
        return None
    ahead = counter + steps

    def rebuild(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op is not Op.LOAD:
            return node.with_src(src)
        if (node, ahead) not in early:
            pointer = _usual(src[0])
            early[node, ahead] = node.with_src((pointer, src[1] & is_in_bounds(pointer), src[2]))
        return early[node, ahead]

    if counter not in nodes:
        return None
    return clone_slice([x for x in nodes if follow(x)], {counter: ahead}, loads, rebuild).get(
        block.src[0]
    )


def _can_load_early(load: UOp) -> bool:
    if load.op is not Op.LOAD or load.arg.fetches_anew or not load.dtype.is_int():
        return False
    pointer = _usual(load.operand("pointer"))
    base = base_pointer(pointer)
    return bool(base and not base.arg.shared and (has_scalar_origin(pointer) or not load.shape))


def _past_the_end(
    block: UOp, origin: UOp, recurrence: _Recurrence, steps: int, now: Mapping[UOp, UOp]
) -> UOp:
    """Return `origin`, or in a loop's last `steps` iterations that of the loop's next run."""
    counter, loop, outer = recurrence
    if loop is None or outer is None or origin.shape:
        return origin
    nodes = toposort(block.src[:1], lambda node: node.src if node.op.nature is PURE else ())
    if outer.counter not in nodes or any(node.is_effect for node in nodes):
        return origin
    trip_count = now[loop.operand("trip_count")]
    moved = {counter: counter + steps - trip_count, outer.counter: outer.counter + 1}
    wrapped = clone_slice([x for x in nodes if x.op.nature is PURE], moved)[block.src[0]]
    return (counter + steps).lt(trip_count).where(origin, wrapped)


def _nearly_same(a: UOp, b: UOp) -> bool:
    """Guess whether two blocks mostly overlap, as a stencil's do, by trying them on numbers."""
    if (
        a is b
        or a.type != b.type
        or a.src[1:] != b.src[1:]
        or not all(map(has_scalar_origin, (a, b)))
    ):
        return a is b
    values: dict[UOp, int] = {}
    draw = random.Random(0).getrandbits
    for node in toposort([*a.src, b.src[0]], lambda x: x.src if x.op.nature is PURE else ()):
        if node.op in (Op.ADD, Op.INDEX, Op.CAST, Op.HINT):
            values[node] = sum(values[source] for source in node.src)
        elif node.op in (Op.SUB, Op.NEG):
            values[node] = sum(values[x] for x in node.src[:-1]) - values[node.src[-1]]
        elif node.op is Op.MUL:
            values[node] = values[node.src[0]] * values[node.src[1]]
        else:
            values[node] = node.arg if node.op is Op.CONST and node.dtype.is_int() else draw(40)
    distance = values[a.src[0]] - values[b.src[0]]
    for stride, size in zip(a.operands("strides"), a.shape):
        if (step := values[stride]) and size > 1:
            moved = (2 * distance + step) // (2 * step)
            distance -= moved * step if abs(moved) * _NEAR <= size else 0
    return distance == 0

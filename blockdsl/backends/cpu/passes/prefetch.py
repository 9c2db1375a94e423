"""Software prefetching: while a program computes, the cache fetches the blocks that come next.

The pass expects each access to recur in the next iteration of its loop or, outside loops, in the
next program. It puts a PREFETCH of that next block at the start of the region. The fusion plan
gives it to the region's longest loop nest, which prefetches a few cache lines in each iteration
(codegen/prefetch.py).
"""

from __future__ import annotations

from blockdsl.backends.cpu.ops import CpuOp, has_contiguous_rows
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
_MOST_BLOCKS = 8  # that one region prefetches
_SHORTEST_STORED_ROW = 1024  # bytes; shorter ones run slower if they are fetched ahead


def add_prefetches(program: Program, context: object) -> Program:
    # `advancing` maps each region to the scalar that is one higher when the region next runs. A
    # WHILE has none.
    advancing = {program.body: UOp(Op.PROGRAM_ID, Type(i32), (), fastest_axis(program))}
    pending = [program.body]
    while pending:
        outer = pending.pop()
        for effect in outer.effects:
            for inner in effect.regions if effect.op is not Op.WHILE else ():
                advancing[inner] = inner.args[0] if effect.op is Op.FOR else advancing[outer]
                pending.append(inner)

    def change(old: UOp, new: UOp) -> UOp | None:
        if not isinstance(new, Region) or old not in advancing:
            return None
        own = set(new.effects)
        accesses = [effect for effect in new.effects if _worth_prefetching(effect)]
        blocks = dict.fromkeys(
            _next_block(a.operand("pointer"), advancing[old], own) for a in accesses[:_MOST_BLOCKS]
        )
        hints = [UOp(CpuOp.PREFETCH, VOID, (block,)) for block in blocks if block is not None]
        return region(new.args, [*hints, *new.effects], new.results) if hints else None

    return program.with_body(transform(program.body, change))


def _worth_prefetching(effect: UOp) -> bool:
    """Return whether an effect is an access that runs faster if its block is prefetched."""
    if effect.op is not Op.STORE:
        return effect.op is Op.LOAD
    value = effect.operand("value")
    row = value.shape[-1] if value.shape else 1
    return row == value.numel or row * value.dtype.itemsize >= _SHORTEST_STORED_ROW


def _next_block(pointer: UOp, counter: UOp, own: set[UOp]) -> UOp | None:
    """Return `pointer` at the next `counter`, if that is known before any effect in `own`."""
    pointer = pointer.operand("usual") if pointer.op is CpuOp.GUARDED else pointer
    if not has_contiguous_rows(pointer):
        return None
    if not CACHE_LINE <= pointer.numel * pointee(pointer.dtype).itemsize <= _LARGEST_BLOCK:
        return None
    nodes = toposort(pointer.src, lambda n: n.src if n.op.nature is PURE else ())
    if any(
        node in own or node.op in Group.REDUCE_SCAN or node.op is CpuOp.PARTIAL_DOT
        for node in nodes
    ):
        return None
    pure = [node for node in nodes if node.op.nature is PURE]
    origin = clone_slice(pure, {counter: counter + 1}).get(pointer.operand("origin"))
    return origin and pointer.with_operands(origin=origin)

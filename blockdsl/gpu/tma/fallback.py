"""Copies a tile one element at a time, in the rare program where TMA cannot.

TMA skips the elements at negative coordinates. A mask with no lower bound does not skip them: they
are at addresses before the row or the tensor. Such a coordinate comes from a negative divisor,
mostly in the spare programs of a grid that is larger than its work. The kernel tests the sign, and
those programs run a short loop of plain accesses. The other programs pay for one branch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from blockdsl.analysis.masks import Limit
from blockdsl.gpu.ir.registers import INT, do, thread_id, thread_part
from blockdsl.gpu.ir.thread_ops import AliasInfo, GlobalAccess, SharedAccess, ThreadOp
from blockdsl.gpu.layouts.linear import Layout, axis_bases, selecting
from blockdsl.gpu.layouts.shared import canonical_layout
from blockdsl.ir.dtypes import i32, i64, pointee, u1
from blockdsl.ir.ops import Loop, Op
from blockdsl.ir.rewrite import substitute
from blockdsl.ir.uop import Type, UOp, const, region

# This aliases nothing, since TMA takes only accesses that conflict with no other.
_APART = AliasInfo(frozenset([-1]), Layout((), ()), replicated=False)


class Fallback(NamedTuple):
    """Scalars that say whether the copy is `needed`, and what a thread moves in each `step`."""

    needed: UOp
    pointer: UOp
    mask: UOp
    offset: UOp  # in the canonical shared layout, in bytes
    step: UOp
    steps: UOp

    @classmethod
    def of(
        cls,
        needed: UOp,
        block: Type,
        inner: int,
        origin: UOp,
        stride: UOp,
        limits: Sequence[Limit],
        threads: int,
    ) -> Fallback:
        """Return the copy of a block at `origin`, with rows along `inner` and `stride` apart."""
        tile, step = canonical_layout(block, inner), UOp(Op.ARG, INT)
        index, along = step * threads + thread_id(), axis_bases(block.shape, inner)
        across = tuple(bit for bit in tile.order if bit not in along)
        order = along + across
        column, row = (thread_part([*map(selecting(x), order)], index) for x in (along, across))
        mask = const(True, u1)
        for limit in limits:
            at = limit.origin + (column if limit.axis == inner else row).cast(limit.origin.dtype)
            below = at.lt(limit.bound) if limit.strict else at.le(limit.bound)
            mask &= below if limit.upper else ~below
        pointer = origin.index(row.cast(i64) * stride.cast(i64)).index(column)
        offset = thread_part([*map(tile.offset, order)], index)
        steps = const(max(1, math.prod(block.shape) // threads), i32)
        return cls(needed, pointer, mask, offset, step, steps)

    def replaced(self, new: Mapping[UOp, UOp]) -> Fallback:
        return Fallback(*(new.get(scalar, scalar) for scalar in self))

    def copy(self, access: UOp, start: UOp) -> UOp:
        """Return a branch that does `access`, to or from the tile in shared memory at `start`.

        The branch has only scalars, so it may stand in a block program: lowering keeps it.
        """
        step = UOp(Op.ARG, INT)
        pointer, mask, offset = substitute(
            [self.pointer, self.mask, self.offset], {self.step: step}
        )
        arg, zero = GlobalAccess((0,), access.arg, _APART), const(0, pointee(pointer.dtype))
        if access.op is Op.LOAD:
            value = UOp(ThreadOp.LOAD, zero.type, (pointer, mask, zero), arg)
            src = (start, offset, const(True, u1), value)
            write, after = do(ThreadOp.SHARED_STORE, *src, arg=SharedAccess((0,))), [do(Op.BARRIER)]
        else:
            value = UOp(ThreadOp.SHARED_LOAD, zero.type, (start, offset), SharedAccess((0,)))
            write, after = do(ThreadOp.STORE, pointer, mask, value, arg=arg), []
        loop = do(Op.FOR, self.steps, region([step], [value, write]), arg=Loop())
        return do(Op.IF, self.needed, region([], [loop, *after]), region([], []))

"""Copies a tile one element at a time, in the rare program where TMA cannot.

TMA skips the elements at negative coordinates. A mask with no lower bound does not: they are at
addresses before the row or the tensor. Such a coordinate comes of a negative divisor, mostly in the
spare programs of a grid that is larger than its work. A test of the sign and a short loop serve
those, and cost the other programs one branch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from blockdsl.ir.dtypes import i32, i64, pointee, u1
from blockdsl.ir.ops import Loop, Op
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import Type, UOp, const, region
from blockdsl.simt.layout import Layout, axis_bases, bits
from blockdsl.simt.ops import Global, Reach, Shared, ThreadOp
from blockdsl.simt.registers import INT, do, thread_index, thread_part
from blockdsl.simt.tiles import standard_tile

# An overlap number of its own: TMA takes only accesses that conflict with no other.
_APART = Reach(-1, Layout((), ()), replicated=False)


class Fallback(NamedTuple):
    """Scalars that describe an access, and say whether it is `needed` in place of TMA.

    Element (r, c) of the tile is at `origin + r * stride + c`. The mask is true where
    `first_row <= r < row_end` and `first_column <= c < column_end`.
    """

    needed: UOp
    origin: UOp
    stride: UOp
    first_column: UOp
    column_end: UOp
    first_row: UOp
    row_end: UOp

    def replaced(self, new: Mapping[UOp, UOp]) -> Fallback:
        return Fallback(*(new.get(scalar, scalar) for scalar in self))

    def copy(self, access: UOp, inner: int, start: UOp, threads: int) -> UOp:
        """Return a branch that does `access`, to or from the standard tile at the address `start`.

        It stands in a block program, whose lowering leaves scalars as they are.
        """
        block = Type(pointee(self.origin.dtype), access.src[0].shape)
        tile, count = standard_tile(block, inner), math.prod(block.shape)
        along = axis_bases(block.shape, inner)
        across = [bit for bit in bits(log2(count)) if bit not in along]
        step = UOp(Op.ARG, INT)
        index = step * threads + thread_index()
        row, column = index >> len(along) & (1 << len(across)) - 1, index & (1 << len(along)) - 1
        mask = row.lt(self.row_end) & column.lt(self.column_end)
        for at, first in ((row, self.first_row), (column, self.first_column)):
            mask = mask if first.is_const(0) else mask & at.ge(first)
        pointer = self.origin.index(row.cast(i64) * self.stride.cast(i64) + column.cast(i64))
        place = start, thread_part([tile.offset(bit) for bit in (*along, *across)], index)
        arg, zero = Global((0,), access.arg, _APART), const(0, block.dtype)
        if access.op is Op.LOAD:
            value = UOp(ThreadOp.LOAD, zero.type, (pointer, mask, zero), arg)
            write = do(ThreadOp.SHARED_STORE, *place, const(True, u1), value, arg=Shared((0,)))
        else:
            value = UOp(ThreadOp.SHARED_LOAD, zero.type, place, Shared((0,)))
            write = do(ThreadOp.STORE, pointer, mask, value, arg=arg)
        steps = const(max(1, count // threads), i32)
        effects = [do(Op.FOR, steps, region([step], [value, write]), arg=Loop(num_stages=1))]
        if access.op is Op.LOAD:
            effects.append(do(Op.BARRIER, arg="shared"))
        return do(Op.IF, self.needed, region([], effects), region([], []))

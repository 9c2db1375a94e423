"""Block ops that say when data moves. The first GPU passes bring them in, and lowering ends them.

Beside them a block program may hold thread ops whose sources are all scalars, such as waits.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.ir.ops import EFFECT, Op, OpKind
from blockdsl.ir.uop import Type


class TileOp(OpKind):
    RING = EFFECT  # arg: Ring. The address of shared memory with a slot for each block in flight.
    FILL = EFFECT  # (ring, slot, pointer, mask), arg: Pattern. Starts to copy a block to a slot.
    BULK_FILL = EFFECT  # (ring, slot, signal, coordinates...), arg: Window. Likewise.
    FETCH = EFFECT  # (ring, slot). The block in that slot, until the slot is filled again.
    # (block), arg: the axis that rows run along. The address of a standard tile that holds it.
    LOCAL_STORE = EFFECT
    # (a, b, acc), arg: AsyncDot. A DOT that groups of warps start in the background. Only an AWAIT,
    # or another PRODUCT as its acc, may take the result.
    PRODUCT = EFFECT
    AWAIT = EFFECT  # (product), arg: how many of the newest products may still be in flight.


DOTS = (Op.DOT, TileOp.PRODUCT)


class AsyncDot(NamedTuple):
    promotion_depth: int | None  # see `tiling.promotion_depth`
    in_place: bool = False  # acc has no other use


class Ring(NamedTuple):
    """With an `inner` axis, a slot is a standard tile whose rows run along it."""

    block: Type
    slots: int
    inner: int | None = None


class Window(NamedTuple):
    """The tensor map that a bulk copy goes through, and the block's axis that is contiguous."""

    tensor_map: int
    inner: int

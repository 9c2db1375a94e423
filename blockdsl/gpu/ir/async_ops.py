"""Block ops that say when data moves. The first GPU passes bring them in, and lowering ends them.

Beside them a block program may hold thread ops whose sources are all scalars, such as waits.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.ir.ops import EFFECT, Op, OpKind
from blockdsl.ir.uop import Type


class AsyncOp(OpKind):
    MULTIBUFFER = EFFECT  # arg: Multibuffer. The address of shared memory with a slot for each block in flight.
    ASYNC_COPY = (
        EFFECT  # (ring, slot, pointer, mask), arg: AccessPattern. Starts to copy a block to a slot.
    )
    ASYNC_TMA_LOAD = EFFECT  # (ring, slot, signal, coordinates...), arg: TmaTile. Likewise.
    LOCAL_LOAD = EFFECT  # (ring, slot). The block in that slot, until the slot is filled again.
    # (block), arg: the axis that rows run along. The address of a standard tile that holds it.
    LOCAL_STORE = EFFECT
    # (a, b, acc), arg: AsyncDot. A DOT that groups of warps start in the background. Only an DOT_WAIT,
    # or another ASYNC_DOT as its acc, may take the result.
    ASYNC_DOT = EFFECT
    DOT_WAIT = EFFECT  # (product), arg: how many of the newest products may still be in flight.


DOTS = (Op.DOT, AsyncOp.ASYNC_DOT)


class AsyncDot(NamedTuple):
    promotion_depth: int | None  # see `tiling.promotion_depth`
    in_place: bool = False  # acc has no other use


class Multibuffer(NamedTuple):
    """With an `inner` axis, a slot is a standard tile whose rows run along it."""

    block: Type
    slots: int
    inner: int | None = None


class TmaTile(NamedTuple):
    """The tensor map that a bulk copy goes through, and the block's axis that is contiguous."""

    tensor_map: int
    inner: int

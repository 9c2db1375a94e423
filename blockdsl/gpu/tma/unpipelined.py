"""Uses TMA loads outside pipelined loops, where they beat per-thread loads.

An aligned tile that is clipped at an odd column, as a descriptor's may be, is not a run of whole
vectors, and TMA clips it for free. Any other tile goes straight to registers.
"""

from __future__ import annotations

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import AsyncOp, Multibuffer
from blockdsl.gpu.ir.registers import INT
from blockdsl.gpu.layouts.coalescing import MASK_VARIES, access_pattern
from blockdsl.gpu.tma.accesses import TmaAccess, match_tma_access
from blockdsl.gpu.tma.mbarriers import Mbarriers
from blockdsl.gpu.tma.ordering import note_counters
from blockdsl.gpu.tma.tiles import fills_with_zeros
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import sequence, transform
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, UOp, const

# A smaller tile gains nothing, and a larger one takes too much shared memory.
TILE_BYTES = range(4 << 10, (64 << 10) + 1)


def gains_from_tma(load: UOp, context: Context) -> bool:
    """Return whether an effect is a load that is worth TMA even if it is not pipelined."""
    return (
        load.op is Op.LOAD
        and load.numel * load.dtype.itemsize in TILE_BYTES
        and fills_with_zeros(load)
        and access_pattern(load, context).limit == MASK_VARIES
    )


def load_by_tma(program: Program, context: Context) -> Program:
    """Turn the loads that are left, and that gain from it, into TMA loads."""
    if not context.uses_tma:
        return program
    note_counters(program, context)
    chosen = {x for x in all_effects(program.body) if gains_from_tma(x, context)}

    def convert(old: UOp, load: UOp) -> UOp | None:
        tma = match_tma_access(load, context) if old in chosen else None
        return _loaded(load, tma) if tma else None

    return program.with_body(transform(program.body, convert)) if chosen else program


def _loaded(load: UOp, tma: TmaAccess) -> UOp:
    """Return a TMA load into a multibuffer of one slot, its wait, and the local load."""
    mbarriers, zero, always = Mbarriers(1), const(0, dtypes.i32), const(True, dtypes.u1)
    buffer = UOp(AsyncOp.MULTIBUFFER, INT, (), Multibuffer(load.type, 1, tma.tile.inner))
    tile = UOp(AsyncOp.LOCAL_LOAD, load.type, (buffer, zero))
    arrival = [
        *mbarriers.start_loads(always, zero, {buffer: tma}),
        mbarriers.wait(always, zero, zero),
    ]
    return sequence([buffer, *mbarriers.init(), *arrival, *mbarriers.invalidate(), tile], tile)

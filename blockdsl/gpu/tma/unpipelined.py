"""Uses TMA loads and stores outside pipelined loops, where they beat per-thread accesses.

A dot's result passes through shared memory anyway to be coalesced, and from there one thread can
store it with TMA. An aligned tile that is clipped at an odd column, as a descriptor's may be, would
otherwise move one element at a time. Any other tile goes straight to or from registers.
"""

from __future__ import annotations

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import DOTS, AsyncOp, Multibuffer
from blockdsl.gpu.ir.registers import INT, do, warp_start
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.layouts.coalescing import MASK_VARIES, access_pattern
from blockdsl.gpu.tma.accesses import TmaAccess, fills_with_zeros, match_tma_access, tma_boxes
from blockdsl.gpu.tma.mbarriers import Mbarriers
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import sequence, transform
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import Program, UOp, const, region

# A smaller tile gains nothing, and a larger one takes too much shared memory.
TILE_BYTES = range(4 << 10, (64 << 10) + 1)


def convert_to_tma(program: Program, context: Context) -> Program:
    """Turn the accesses that gain from it into TMA loads and stores.

    A store in a loop stays as it is, because the next iteration's store could overtake it.
    """
    if not context.tma_candidates:
        return program
    effects = list(all_effects(program.body))
    stores = [effect for effect in program.body.effects if effect.op is Op.STORE]
    loads = [effect for effect in effects if effect.op is Op.LOAD and fills_with_zeros(effect)]
    chosen = {each for each in (*loads, *stores) if _gains(each, context)}

    def convert(old: UOp, access: UOp) -> UOp | None:
        if old not in chosen or (tma := match_tma_access(access, context)) is None:
            return None
        return (_loaded if access.op is Op.LOAD else _stored)(access, tma)

    return program.with_body(transform(program.body, convert)) if chosen else program


def _gains(access: UOp, context: Context) -> bool:
    """Return whether TMA would beat per-thread accesses for this load or store."""
    block = access.operand("other" if access.op is Op.LOAD else "value")
    if block.numel * block.dtype.itemsize not in TILE_BYTES:
        return False
    if access_pattern(access, context).limit == MASK_VARIES:
        return True
    return any(node.op in DOTS for node in toposort([block]))


def _loaded(load: UOp, tma: TmaAccess) -> UOp:
    """Return a TMA load into a multibuffer of one slot, its wait, and the local load."""
    mbarriers, zero, always = Mbarriers(1), const(0, dtypes.i32), const(True, dtypes.u1)
    buffer = UOp(AsyncOp.MULTIBUFFER, INT, (), Multibuffer(load.type, 1, tma.tile.inner))
    tile = UOp(AsyncOp.LOCAL_LOAD, load.type, (buffer, zero))
    arrival = [
        *mbarriers.start_loads(always, zero, {buffer: tma}),
        mbarriers.wait(always, zero, zero),
    ]
    if tma.fallback:
        arrival.append(tma.fallback.copy(load, buffer))
    return sequence([buffer, *mbarriers.init(), *arrival, *mbarriers.invalidate(), tile], tile)


def _stored(store: UOp, tma: TmaAccess) -> UOp:
    """Return a store of the block to shared memory, and the first warp's TMA store from there."""
    block, (tile, wanted, coordinates, fallback) = store.operand("value"), tma
    staged, instead = UOp(AsyncOp.LOCAL_STORE, INT, (block,), tile.inner), []
    # Neither a store nor a reduction may sink into a branch of one warp.
    ready = [UOp(ThreadOp.SEQUENCE_POINT, x.type, (x,)) for x in (staged, *coordinates)]
    if fallback:
        wanted, instead = wanted & ~fallback.needed, [fallback.copy(store, ready[0])]
    copy = do(ThreadOp.TMA_STORE, *ready, arg=tma_boxes(block.type, tile))
    sending = do(Op.IF, wanted & warp_start().eq(0), region([], [copy]), region([], []))
    wait = do(ThreadOp.TMA_STORE_WAIT, ready[0])
    return sequence([staged, *ready, do(Op.BARRIER), sending, *instead, wait])

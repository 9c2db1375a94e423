"""Operand prefetch: keeps the tensor cores busy across the barrier of a pipelined `mma.sync` loop.

Thread UOps come in and go out. An iteration begins with a head: a cp.async wait, a barrier, the
copies that refill a slot, and the first loads of operand fragments from shared memory. No MMA
can start until the head is done. So the loop is rotated, and the head moves into the previous
iteration, ahead of its last MMAs:

    loop:  a = head()                               a = head()
           mma(a)                   becomes         loop:  mma(a)
           b = load(); mma(b)                              b = load(); a = head(); mma(b)

After the last iteration the head copies nothing, and reads a slot of zeros that nothing uses.
"""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.memory.aliasing import SharedAliases
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import inline, sequence, substitute, transform
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import VOID, Program, Region, UOp, region

BUSY_BYTES = 512  # beyond this, a thread has no registers for the prefetched fragments
CARRIED_BYTES = 128  # the most prefetched fragments that a thread holds


def prefetch_operands(program: Program, context: Context) -> Program:
    """Rotate each loop of cp.async and MMAs, so that it loads some operands early."""
    if not any(map(_is_pipelined, all_effects(program.body))):
        return program
    body = transform(program.body, lambda old, new: _rotated(new) if _is_pipelined(new) else None)
    return program.with_body(body)


def _is_pipelined(loop: UOp) -> bool:
    """Return whether this is a loop of cp.async and MMAs that has registers to spare."""
    ops = [effect.op for effect in loop.body.effects] if loop.op is Op.FOR else []
    only_copies = not {ThreadOp.MBARRIER_WAIT, ThreadOp.WGMMA} & set(ops)
    pipelined = (
        only_copies and ThreadOp.MMA in ops and ops[:2] == [ThreadOp.CP_ASYNC_WAIT, Op.BARRIER]
    )
    return pipelined and _busy_bytes(loop.body) <= BUSY_BYTES


def _busy_bytes(body: Region) -> int:
    """Return a thread's bytes of accumulators, and of operands loaded before the loop."""
    mmas = [effect for effect in body.effects if effect.op is ThreadOp.MMA]
    accumulators = [mma for mma in mmas if mma.operand("acc") not in mmas]
    operands = [x for mma in mmas for x in mma.operands("a", "b")]
    pieces = {
        piece for x in operands for piece in (x.src if x.op is ThreadOp.SHUFFLE_VECTOR else [x])
    }
    invariant = [x for x in pieces if x.op is ThreadOp.SHARED_LOAD and x not in body.effects]
    return sum(x.numel * x.dtype.itemsize for x in (*accumulators, *invariant))


def _head(body: Region) -> list[UOp]:
    """Return the effects to move. Shared loads would queue behind copies, so they go first."""
    wait, barrier, *effects = body.effects
    end = [effect.op for effect in effects].index(ThreadOp.CP_ASYNC_COMMIT) + 1
    buffers_of = SharedAliases(body).accessed_by
    loads, room, buffers = [], CARRIED_BYTES, set(buffers_of(wait))
    for effect in effects[end:]:
        if effect.op is ThreadOp.MMA:
            break
        if effect.op is ThreadOp.SHARED_LOAD and buffers.issuperset(buffers_of(effect)):
            room -= effect.numel * effect.dtype.itemsize
            if room >= 0:
                loads.append(effect)
    return [wait, barrier, *loads, *effects[:end]]


def _rotated(loop: UOp) -> UOp:
    body, head = loop.body, _head(loop.body)
    carried = {effect: UOp(Op.ARG, effect.type) for effect in head if effect.type != VOID}

    def copy_of_head(args: Sequence[UOp]) -> dict[UOp, UOp]:
        copies, _ = inline(region(body.args, head), args)
        return dict(zip(head, copies))

    [rest] = substitute([body], {each: sequence([], carried.get(each, ())) for each in head})
    assert isinstance(rest, Region)
    counter = body.args[0]
    early = copy_of_head([counter.const_like(0), *loop.operands("initial")])
    late = copy_of_head([counter + 1, *rest.results])
    indices = [effect for effect in late.values() if effect.op is ThreadOp.LOAD]
    last = -1 if rest.effects[-1].op is ThreadOp.MMA else len(rest.effects)
    effects = [*indices, *rest.effects[:last]]  # index loads get an iteration to arrive
    effects += [*(each for each in late.values() if each not in indices), *rest.effects[last:]]
    results = [*rest.results, *(late[each] for each in carried)]
    new = region([*rest.args, *carried.values()], effects, results)
    initial = [*loop.operands("initial"), *(early[each] for each in carried)]
    rotated = loop.with_operands(initial=initial, body=new)
    return sequence([*early.values(), rotated], rotated)

"""Finds where a proxy fence must come between the threads' accesses and those of TMA or wgmma.

TMA and wgmma reach shared memory through the async proxy, which a barrier alone does not order
against ordinary accesses. They need a fence before they read what threads wrote, and before they
overwrite what threads read or wrote:

    ldmatrix slot; fence; barrier; TMA load into slot

Every thread fences its own accesses, before a barrier. Of the places on the way, the fence takes
the last that is in the fewest loops, so that one fence serves many accesses.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.memory.allocation import buffers_of, overlap
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Region, UOp

# For each op, whether it writes. A `cp.async` has written only once it has been waited for.
_ORDINARY = {
    ThreadOp.SHARED_LOAD: False,
    ThreadOp.SHARED_STORE: True,
    ThreadOp.CP_ASYNC_WAIT: True,
    ThreadOp.MBARRIER_INIT: True,
    ThreadOp.MBARRIER_INVAL: True,
}
_ASYNC = {ThreadOp.WGMMA: False, ThreadOp.TMA_STORE: False, ThreadOp.TMA_LOAD: True}


class Fence(NamedTuple):
    """A place for a fence: after an access, or before the barrier that is or precedes `effect`."""

    effect: UOp
    after: bool


class _Unfenced(NamedTuple):
    place: range
    writes: bool
    fence: Fence  # the best place so far
    depth: int  # the count of loops around that place
    # Whether a barrier has followed. Until one has, an async access is to another stage's bytes.
    published: bool = False

    def past_barrier(self, fence: Fence, depth: int) -> _Unfenced:
        moved = self._replace(fence=fence, depth=depth) if depth <= self.depth else self
        return moved._replace(published=True)


def find_fences(body: Region, places: Mapping[UOp, range], guarded: Collection[UOp]) -> set[Fence]:
    """`places` has the bytes of each buffer, and `guarded` the effects that will get a barrier."""
    fences: set[Fence] = set()

    def past(effect: UOp, unfenced: set[_Unfenced], depth: int) -> set[_Unfenced]:
        if effect.op is Op.BARRIER or effect in guarded:
            here = Fence(effect, after=False)
            unfenced = set() if here in fences else {x.past_barrier(here, depth) for x in unfenced}
        touched = [places[buffer] for buffer in buffers_of(effect)]
        if effect.op in _ORDINARY:
            writes, after = _ORDINARY[effect.op], Fence(effect, after=True)
            return unfenced | {_Unfenced(place, writes, after, depth) for place in touched}
        if effect.op in _ASYNC:
            fences.update(
                each.fence
                for each in unfenced
                if each.published and (each.writes or _ASYNC[effect.op])
                if any(overlap(each.place, place) for place in touched)
            )
            return {each for each in unfenced if each.fence not in fences}
        return unfenced

    def through(region: Region, unfenced: set[_Unfenced], depth: int) -> set[_Unfenced]:
        for effect in region.effects:
            if effect.op is Op.IF:
                taken, skipped = (through(branch, unfenced, depth) for branch in effect.regions)
                unfenced = taken | skipped
            elif effect.op in Group.LOOP:
                while not (end := through(effect.body, unfenced, depth + 1)) <= unfenced:
                    unfenced = unfenced | end
            else:
                unfenced = past(effect, unfenced, depth)
        return unfenced

    if any(effect.op in _ASYNC for effect in all_effects(body)):
        through(body, set(), 0)
    return fences

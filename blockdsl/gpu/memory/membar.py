"""Places buffers in shared memory, and puts a barrier wherever two threads could race.

The walk keeps the accesses since the last barrier, and adds one before any access that conflicts
with them. In shared memory that is any two on common bytes, if one writes. In global memory the
language promises order only to each element, and one thread has that for free; so accesses that may
alias conflict only if lowering gave them to different threads, or gave a load to several.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.analysis.aliasing import may_overlap
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.registers import do
from blockdsl.gpu.ir.thread_ops import AliasInfo, ThreadOp
from blockdsl.gpu.layouts.linear import Layout
from blockdsl.gpu.memory.allocation import allocate, buffers_of, overlap
from blockdsl.gpu.memory.proxy_fences import Fence, find_fences
from blockdsl.gpu.pipeline.effect_scheduling import schedule_as_effects
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, Region, UOp

_READS = frozenset(
    (
        ThreadOp.SHARED_LOAD,
        ThreadOp.WGMMA,
        ThreadOp.WGMMA_WAIT,
        ThreadOp.TMA_STORE,
        ThreadOp.TMA_STORE_WAIT,
    )
)


class _SharedUse(NamedTuple):
    place: range
    writes: bool

    def follows_safely(self, earlier: _Use) -> bool:
        if not isinstance(earlier, _SharedUse) or not (self.writes or earlier.writes):
            return True
        return not overlap(self.place, earlier.place)


class _GlobalUse(NamedTuple):
    reach: AliasInfo
    writes: bool
    acquires: bool = False
    releases: bool = False

    def follows_safely(self, earlier: _Use) -> bool:
        if not isinstance(earlier, _GlobalUse):
            return True
        if self.releases or earlier.acquires:
            return False
        own, other = self.reach, earlier.reach
        apart = not may_overlap(own.allocations, other.allocations)
        one_thread = own.layout == other.layout and not (own.replicated or other.replicated)
        return apart or one_thread or not (self.writes or earlier.writes)


_Use = _SharedUse | _GlobalUse


def _global_uses(effect: UOp) -> list[_Use]:
    if effect.op is ThreadOp.CP_ASYNC:
        return [_GlobalUse(effect.arg.source.reach, False)]
    if effect.op is ThreadOp.LOAD or effect.op is ThreadOp.STORE:
        return [_GlobalUse(effect.arg.reach, effect.op is ThreadOp.STORE)]
    if effect.op is Op.CUSTOM_EFFECT and any(source.dtype.is_ptr() for source in effect.src):
        return [_GlobalUse(AliasInfo(None, Layout((), ()), replicated=True), True)]
    if effect.op is not ThreadOp.ATOMIC:
        return []
    kind, ordering, _ = effect.arg.how
    acquires, releases = ordering in ("acquire", "acq_rel"), ordering in ("release", "acq_rel")
    return [_GlobalUse(effect.arg.reach, kind != "load", acquires, releases)]


class _Walk:
    """Finds the effects that need a barrier before them."""

    def __init__(self, places: dict[UOp, range]) -> None:
        self.places = places
        self.guarded: set[UOp] = set()

    def uses(self, effect: UOp) -> tuple[list[_Use], list[_Use]]:
        """Those to check against earlier ones, and those that later ones are checked against."""
        if effect.op is ThreadOp.SHARED_ALLOC:
            return [_SharedUse(self.places[effect], True)] if effect.arg.managed else [], []
        checked = _global_uses(effect)
        left = list(checked)
        for buffer in buffers_of(effect):
            use = _SharedUse(self.places[buffer], writes=effect.op not in _READS)
            left.append(use)
            if not buffer.arg.managed:
                checked.append(use)
        return checked, left

    def through(self, inside: Region, before: frozenset[_Use]) -> frozenset[_Use]:
        """The uses since the last barrier at the end of a region, from those at its start."""
        pending = set(before)
        for effect in inside.effects:
            if effect.op is Op.IF:
                ends = [self.through(branch, frozenset(pending)) for branch in effect.regions]
                pending = {*ends[0], *ends[1]}
            elif effect.op in Group.LOOP:
                start = frozenset(pending)
                while not (end := self.through(effect.body, start)) <= start:
                    start |= end
                pending = set(end | pending if effect.op is Op.FOR else end)
            else:
                checked, left = self.uses(effect)
                if not all(use.follows_safely(earlier) for use in checked for earlier in pending):
                    self.guarded.add(effect)
                if effect.op is Op.BARRIER or effect in self.guarded:
                    pending.clear()
                pending.update(left)
        return frozenset(pending)


def place_shared(program: Program, context: Context) -> Program:
    """Allocation comes first, because buffers that share bytes conflict too."""
    uses = {use for effect in all_effects(program.body) for use in _global_uses(effect)}
    independent = all(use.follows_safely(earlier) for use in uses for earlier in uses)
    places = allocate(program, context)
    walk = _Walk(places)
    walk.through(program.body, frozenset())
    fences = find_fences(program.body, places, walk.guarded)
    changed = {*places, *walk.guarded, *(fence.effect for fence in fences)}

    def placed(node: UOp, src: tuple[UOp, ...]) -> tuple[list[UOp], UOp]:
        before, after = (
            [do(ThreadOp.PROXY_FENCE)] if Fence(node, side) in fences else []
            for side in (False, True)
        )
        if node in walk.guarded:
            before.append(do(Op.BARRIER, arg="shared" if independent else None))
        if node.op is ThreadOp.SHARED_ALLOC:
            return before, UOp(ThreadOp.SHARED_ADDRESS, node.type, (), places[node].start)
        new = node.with_src(src)
        return [*before, new, *after], new

    return schedule_as_effects(program, changed.__contains__, placed)

"""Barrier insertion (membar): puts a barrier wherever two threads could race.

Thread UOps come in, with each address's buffers in its type. They go out with barriers and proxy
fences, and with addresses that are plain numbers.

The analysis keeps the accesses since the last barrier, and adds a barrier before any access that
conflicts with them. In shared memory, two accesses conflict if they have bytes in common and one
writes. In global memory the language promises order only to each element, and one thread has that
for free. So accesses that may alias conflict only if lowering gave them to different threads, or
gave a load to several.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from blockdsl.analysis.aliasing import may_overlap
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.addresses import Buffer, SharedPointer, buffers_of
from blockdsl.gpu.ir.registers import INT, do
from blockdsl.gpu.ir.thread_ops import AliasInfo, ThreadOp
from blockdsl.gpu.layouts.linear import Layout
from blockdsl.gpu.memory.aliasing import SharedAliases
from blockdsl.gpu.memory.proxy_fences import Fence, find_fences
from blockdsl.ir.declaration import GLOBAL, SHARED, Proxy
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import sequence, transform
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, Region, Type, UOp

LOOP_WEIGHT = 16  # A barrier in a loop counts as so many outside it.
_ANYWHERE = AliasInfo(None, Layout((), ()), replicated=True)


class _SharedUse(NamedTuple):
    buffer: Buffer
    writes: bool

    def follows_safely(self, earlier: _Use) -> bool:
        if not isinstance(earlier, _SharedUse) or not (self.writes or earlier.writes):
            return True
        return not self.buffer.overlaps(earlier.buffer)


class _GlobalUse(NamedTuple):
    alias: AliasInfo
    writes: bool
    acquires: bool = False
    releases: bool = False

    def follows_safely(self, earlier: _Use) -> bool:
        if not isinstance(earlier, _GlobalUse):
            return True
        if self.releases or earlier.acquires:
            return False
        own, other = self.alias, earlier.alias
        apart = not may_overlap(own.allocations, other.allocations)
        one_thread = own.layout == other.layout and not (own.replicated or other.replicated)
        return apart or one_thread or not (self.writes or earlier.writes)


_Use = _SharedUse | _GlobalUse


def _global_uses(effect: UOp) -> list[_Use]:
    """Return the effect's access to global memory, if it has one that could conflict.

    The TMA passes have already ordered their own accesses.
    """
    op, writes = effect.op, GLOBAL in effect.op.writes
    if not (writes or GLOBAL in op.reads) or op.declaration.proxy is Proxy.ASYNC:
        return []
    if op is Op.CUSTOM_EFFECT:
        return [_GlobalUse(_ANYWHERE, writes)] if any(x.dtype.is_ptr() for x in effect.src) else []
    if op is not ThreadOp.ATOMIC:
        return [_GlobalUse(effect.arg.reach, writes)]
    kind, ordering, _ = effect.arg.how
    acquires, releases = ordering in ("acquire", "acq_rel"), ordering in ("release", "acq_rel")
    return [_GlobalUse(effect.arg.reach, kind != "load", acquires, releases)]


class _Analysis:
    """Finds the effects in `body` that need a barrier before them, which are `guarded`.

    `buffers` gives those that an effect accesses, or the one that it allocates.
    """

    def __init__(self, body: Region, buffers: Callable[[UOp], Sequence[Buffer]]) -> None:
        self.guarded: set[UOp] = set()
        # For each effect, the uses since the last barrier before it, and the loops around it.
        self.since: dict[UOp, tuple[frozenset[_Use], int]] = {}
        self.uses = {effect: _uses(effect, buffers(effect)) for effect in all_effects(body)}
        self._through(body, frozenset(), 0)

    def _through(self, inside: Region, pending: frozenset[_Use], depth: int) -> frozenset[_Use]:
        """Return the uses since the last barrier at a region's end, given those at its start."""
        for effect in inside.effects:
            if effect.op is Op.IF:
                taken, skipped = (self._through(x, pending, depth) for x in effect.regions)
                pending = taken | skipped
            elif effect.op in Group.LOOP:
                pending = self._through_loop(effect, pending, depth)
            elif effect.op is Op.BARRIER:
                pending = frozenset()
            elif any(uses := self.uses[effect]):
                checked, left = uses
                if not all(use.follows_safely(earlier) for use in checked for earlier in pending):
                    self.guarded.add(effect)
                if effect in self.guarded:
                    pending = frozenset()
                self.since[effect] = pending, depth
                pending = pending.union(left)
        return pending

    def _through_loop(self, loop: UOp, before: frozenset[_Use], depth: int) -> frozenset[_Use]:
        """A barrier that only the first iteration needs goes before the loop."""
        start = frozenset[_Use]()
        while not (end := self._through(loop.body, start, depth + 1)) <= start:
            start |= end
        if before and loop not in self.guarded:
            steady, since = set(self.guarded), dict(self.since)
            entered = self._through(loop.body, start | before, depth + 1)
            if self.guarded == steady:
                return entered | before if loop.op is Op.FOR else entered
            self.guarded, self.since = steady | {loop}, since
        return end


def _uses(effect: UOp, buffers: Sequence[Buffer]) -> tuple[list[_Use], list[_Use]]:
    """Return the uses to check against earlier ones, and those to check later ones against.

    The accesses to a managed buffer are already ordered among themselves. So only its allocation is
    checked, against the buffers that had its bytes before.
    """
    if effect.op is ThreadOp.SHARED_ALLOC:
        return [_SharedUse(buffer, True) for buffer in buffers if buffer.managed], []
    shared = [_SharedUse(buffer, SHARED in effect.op.writes) for buffer in buffers]
    others = _global_uses(effect)
    return [*others, *(use for use in shared if not use.buffer.managed)], [*others, *shared]


def costs_of_sharing(
    body: Region, allocs: Sequence[UOp], aliases: SharedAliases
) -> dict[UOp, dict[UOp, int]]:
    """Return the pairs of SHARED_ALLOCs that would need one more barrier if they shared bytes.

    Each pair comes both ways round, with a weight that grows with the loops around that barrier.
    """
    apart = {alloc: Buffer(at, at + 1, alloc.arg.managed) for at, alloc in enumerate(allocs)}

    def buffers(effect: UOp) -> list[Buffer]:
        return [apart[x] for x in ([effect] if effect in apart else aliases.accessed_by(effect))]

    analysis = _Analysis(body, buffers)
    costs: dict[UOp, dict[UOp, int]] = collections.defaultdict(dict)
    for effect, (pending, depth) in analysis.since.items():
        stores = [x for x in analysis.uses[effect][0] if isinstance(x, _SharedUse) and x.writes]
        for store, earlier in itertools.product(stores, pending):
            if isinstance(earlier, _SharedUse) and earlier.buffer != store.buffer:
                a, b = allocs[store.buffer.start], allocs[earlier.buffer.start]
                costs[a][b] = costs[b][a] = max(costs[a].get(b, 0), LOOP_WEIGHT**depth)
    return {alloc: costs[alloc] for alloc in allocs if alloc in costs}


def _placed_buffers(effect: UOp) -> Sequence[Buffer]:
    return effect.type.layout.buffers if effect.op is ThreadOp.SHARED_ALLOC else buffers_of(effect)


def insert_barriers(program: Program, context: Context) -> Program:
    """Insert barriers and proxy fences, and replace each allocation by its offset."""
    effects = list(all_effects(program.body))
    guarded = _Analysis(program.body, _placed_buffers).guarded
    if not guarded and all(effect.op is not ThreadOp.SHARED_ALLOC for effect in effects):
        return program
    uses = {use for effect in effects for use in _global_uses(effect)}
    independent = all(use.follows_safely(earlier) for use in uses for earlier in uses)
    fences = find_fences(program.body, guarded)
    changed = {*guarded, *(fence.effect for fence in fences)}

    def ordered(old: UOp, new: UOp) -> UOp | None:
        if old.op is Op.BARRIER and old.arg and not independent:
            new = new.replace(arg=None)  # The analysis counted on it for global memory too.
            changed.add(old)
        if old not in changed and old.op is not ThreadOp.SHARED_ALLOC:
            return (
                new.replace(type=Type(old.dtype, old.shape))
                if isinstance(old.type.layout, SharedPointer)
                else None
            )
        before, after = (
            [do(ThreadOp.PROXY_FENCE)] if Fence(old, side) in fences else []
            for side in (False, True)
        )
        if old in guarded:
            before.append(do(Op.BARRIER, arg="shared" if independent else None))
        if old.op is ThreadOp.SHARED_ALLOC:
            [buffer] = old.type.layout.buffers
            return sequence(before, UOp(ThreadOp.SHARED_ADDRESS, INT, (), buffer.start))
        return sequence([*before, new, *after], new)

    return program.with_body(transform(program.body, ordered))

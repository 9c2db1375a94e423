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

from typing import NamedTuple

from blockdsl.analysis.aliasing import may_overlap
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.addresses import Buffer, SharedPointer, buffers_of
from blockdsl.gpu.ir.registers import INT, do
from blockdsl.gpu.ir.thread_ops import AliasInfo, ThreadOp
from blockdsl.gpu.layouts.linear import Layout
from blockdsl.gpu.memory.proxy_fences import Fence, find_fences
from blockdsl.ir.declaration import GLOBAL, SHARED, Proxy
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import sequence, transform
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, Region, Type, UOp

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

    TMA is given only accesses that conflict with no other.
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


def _uses(effect: UOp) -> tuple[list[_Use], list[_Use]]:
    """Return the uses to check against earlier ones, and those to check later ones against.

    The accesses to a managed buffer are already ordered among themselves. So only its allocation is
    checked, against the buffers that had its bytes before.
    """
    if effect.op is ThreadOp.SHARED_ALLOC:
        [buffer] = effect.type.layout.buffers
        return [_SharedUse(buffer, True)] if buffer.managed else [], []
    shared = [_SharedUse(buffer, SHARED in effect.op.writes) for buffer in buffers_of(effect)]
    others = _global_uses(effect)
    return [*others, *(use for use in shared if not use.buffer.managed)], [*others, *shared]


def _needing_barriers(body: Region) -> set[UOp]:
    """Return the effects that need a barrier before them."""
    guarded: set[UOp] = set()

    def through(inside: Region, before: frozenset[_Use]) -> frozenset[_Use]:
        """Return the uses since the last barrier at a region's end, given those at its start."""
        pending = set(before)
        for effect in inside.effects:
            if effect.op is Op.IF:
                ends = [through(branch, frozenset(pending)) for branch in effect.regions]
                pending = {*ends[0], *ends[1]}
            elif effect.op in Group.LOOP:
                start = frozenset(pending)
                while not (end := through(effect.body, start)) <= start:
                    start |= end
                pending = set(end | pending if effect.op is Op.FOR else end)
            else:
                checked, left = _uses(effect)
                if not all(use.follows_safely(earlier) for use in checked for earlier in pending):
                    guarded.add(effect)
                if effect.op is Op.BARRIER or effect in guarded:
                    pending.clear()
                pending.update(left)
        return frozenset(pending)

    through(body, frozenset())
    return guarded


def insert_barriers(program: Program, context: Context) -> Program:
    """Insert barriers and proxy fences, and replace each allocation by its offset."""
    effects = list(all_effects(program.body))
    guarded = _needing_barriers(program.body)
    if not guarded and all(effect.op is not ThreadOp.SHARED_ALLOC for effect in effects):
        return program
    uses = {use for effect in effects for use in _global_uses(effect)}
    independent = all(use.follows_safely(earlier) for use in uses for earlier in uses)
    fences = find_fences(program.body, guarded)
    changed = {*guarded, *(fence.effect for fence in fences)}

    def ordered(old: UOp, new: UOp) -> UOp | None:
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

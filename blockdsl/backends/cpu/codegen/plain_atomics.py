"""Emits a block's atomics as plain loads and stores, under the lock of runtime/atomic_lock.py.

A locked instruction costs three plain updates, and many more where threads contend for a line. But
the lock lets only one thread work at a time, so whether it pays depends on the launch:

| Addresses | The lock is taken |
| --- | --- |
| Any | by a launch of one or two threads |
| In a small array, unless they are rows of floats | always: the threads would contend anyway |
| Rows of integers | by a launch of a few threads, since whole vectors are updated at once |

All the atomics on one array must choose alike. Rows of floats have the page locks of atomics.py.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from blockdsl.analysis.aliasing import allocations_of, base_pointer, may_alias, may_overlap
from blockdsl.backends.cpu.codegen.memory import (
    Address,
    IndexedAddress,
    StridedAddress,
    any_lane,
    lane_address,
    pointers,
)
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.ops import CpuOp, Extent, has_contiguous_rows
from blockdsl.backends.cpu.passes.legalize import addition
from blockdsl.backends.cpu.runtime import abi, atomic_lock
from blockdsl.backends.llvm.builder import Value
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import Region, UOp

_FEWEST_LANES = 16  # in a block that repays taking the lock
_SMALL_ARRAY_BYTES = 32 << 10
_FEW_THREADS = 16
_TRIP_COUNT = 16  # that is assumed for a loop
_LOCKED_SHARE = 0.75  # from which a second thread would mostly wait
_KINDS = ("add", "max", "min", "and", "or", "xor", "xchg")


def can_be_plain(codegen: Codegen, node: UOp) -> bool:
    """Return whether an atomic, and all that may meet it, can choose the lock by the same rule."""
    aliasing, pointer = codegen.plan.aliasing, node.operand("pointer")
    meeting = [x for x in aliasing.atomics if may_alias(x.operand("pointer"), pointer)]
    are_alike = base_pointer(pointer) is not None and all(
        other.numel >= _FEWEST_LANES
        and other.arg.kind in _KINDS
        and base_pointer(other.operand("pointer")) is base_pointer(pointer)
        and _traits(other) == _traits(node)
        and not aliasing.reaches_other_processes(other)
        for other in meeting
    )
    return are_alike and not may_read_stores(codegen, meeting)


def may_read_stores(codegen: Codegen, atomics: Collection[UOp]) -> bool:
    """Return whether the kernel uses the result of one of `atomics`, on an array that it stores to.

    That is how a program polls a flag which another sets by a store. A store takes no lock, so a
    plain update could put the old value back over it.
    """
    plan = codegen.plan
    stored = {allocations_of(x.operand("pointer")) for x in plan.nests if x.op is Op.STORE}
    exposed = {
        atomic
        for atomic in atomics
        if any(may_overlap(allocations_of(atomic.operand("pointer")), each) for each in stored)
    }
    if not exposed:
        return False
    users = (node.src for node in plan.schedule.region_of if not isinstance(node, Region))
    yields = (region.results for region in plan.schedule.depth)
    return not all(map(exposed.isdisjoint, (*users, *yields)))


def share_of_work(codegen: Codegen, body: Region) -> abi.Atomics:
    """Estimate how much of a program's work is atomics that may be done under the lock."""
    plan, locked, rest = codegen.plan, 0.0, 0.0
    if not plan.aliasing.atomics:
        return abi.Atomics.NONE
    for nest in plan.all_nests():
        node, depth = nest.node, sum(1 for _ in plan.loops_between(body, nest.region))
        work = nest.work * _TRIP_COUNT ** min(depth, 2)
        if nest.into is None and node.op is Op.ATOMIC and can_be_plain(codegen, node):
            locked += work * (1 if _traits(node)[0] else codegen.cpu.lanes())
        elif node.op is not CpuOp.FAULT:
            rest += work
    return abi.Atomics.MOST if locked > _LOCKED_SHARE * (locked + rest) else abi.Atomics.SOME


def _traits(node: UOp) -> tuple[bool, bool]:
    """Return whether an atomic is on rows, and whether on floats."""
    pointer = node.operand("pointer")
    pointer = pointer.operand("usual") if pointer.op is CpuOp.GUARDED else pointer
    return has_contiguous_rows(pointer), node.dtype.is_floating()


def under_lock(
    codegen: Codegen, node: UOp, plain: Callable[[], None], otherwise: Callable[[], None]
) -> None:
    """Emit `plain` under the lock, and `otherwise` for when the launch is not to use the lock."""
    f, base = codegen.f, base_pointer(node.operand("pointer"))
    assert base is not None
    words = abi.field(abi.get(codegen.thread, abi.Thread.LOCKS, "ptr"), abi.ATOMICS_AFTER_LOCKS)
    low, high = (codegen.extent(Extent(base.arg.position, end)) for end in ("low", "high"))
    on_rows, on_floats = _traits(node)
    most = f.integer(_FEW_THREADS if on_rows and not on_floats else atomic_lock.ALWAYS_LOCKED)
    if not (on_rows and on_floats):
        most = (
            (high - low).compare("ule", _SMALL_ARRAY_BYTES).select(most.like(abi.MAX_THREADS), most)
        )

    def yield_core() -> None:  # The lock is soon free, so the pool's answer does not matter.
        poll = abi.get(codegen.thread, abi.Thread.POLL, "ptr")
        f.call(poll, "i32", [codegen.thread, f.integer(1, "i32")])

    def locked() -> Value:
        atomic_lock.acquire(words, yield_core)
        still_sole = atomic_lock.sole_threads(words).compare("ne", 0)
        f.if_else(still_sole, plain, likely=True)
        atomic_lock.release(words)
        return still_sole

    pays = (atomic_lock.sole_threads(words) - 1).compare("ult", most)
    f.if_else(f.if_else_value(pays, locked, lambda: f.integer(0, "i1")), lambda: None, otherwise)


def update(vectorizer: Vectorizer, node: UOp, where: Address, mask: Value, value: Value) -> Value:
    """Update one vector's elements in order, and return their old values. Masked lanes give 0."""
    f, memory, lanes = vectorizer.f, vectorizer.memory, vectorizer.count
    zero, value = f.zero(value.element, lanes), value.splat(lanes)

    def at_once(first: Value) -> Value:
        old = memory.load_run(first, mask, zero)
        memory.store_run(first, mask, _updated(vectorizer.codegen, node, old, value))
        return old

    def each_lane() -> Value:
        olds = zero
        for lane, pointer in enumerate(memory.each_lane(scattered, mask, lanes)):
            old = pointer.load(value.element)
            pointer.store(_updated(vectorizer.codegen, node, old, value.extract(lane)))
            olds = f.emit(old.element, lanes, f"insertelement {olds}, {old}, i32 {lane}")
        return mask.select(olds, zero)

    def active() -> Value:
        if isinstance(where, StridedAddress) and where.offsets() == list(range(lanes)):
            return at_once(where.first())
        if isinstance(where, StridedAddress | IndexedAddress):
            return each_lane()
        adjacent = memory.adjacent(scattered, value.element)
        return f.if_else_value(adjacent, lambda: at_once(lane_address(scattered, 0)), each_lane)

    scattered = where if isinstance(where, IndexedAddress) else pointers(where).splat(lanes)
    return f.if_else_value(any_lane(mask), active, lambda: zero)


def _updated(codegen: Codegen, node: UOp, old: Value, value: Value) -> Value:
    kind, dtype = node.arg.kind, node.dtype
    if dtype.is_floating():
        return codegen.combine(addition(dtype, codegen.cpu), [old], [value])[0]
    if kind in ("max", "min"):
        return old.intrinsic(f"{'u' if dtype.is_int_unsigned() else 's'}{kind}", value)
    return value if kind == "xchg" else old.binary(kind, value)

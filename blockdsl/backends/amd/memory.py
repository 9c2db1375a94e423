"""Loads, stores and atomics in global memory and LDS, and barriers.

An access through an `AmdOp.WINDOW` is a buffer instruction, masked by its offset. Any other takes
64-bit addresses, under one branch for all the vectors that share a mask.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from blockdsl.backends.amd.buffers import AmdOp
from blockdsl.backends.amd.kernel import LDS_POINTER
from blockdsl.backends.amd.registers import (
    Register,
    Registers,
    from_raw,
    pack,
    raw_type,
    runs,
    to_raw,
    unpack,
)
from blockdsl.backends.amd.thread import Thread
from blockdsl.backends.llvm.builder import Value, vector_type
from blockdsl.backends.llvm.machine import llvm
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.dtypes import void
from blockdsl.ir.ops import Access, Atomic, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp

WINDOW_BYTES = (1 << 31) - 2
MASKED_OFF = 1 << 31  # an offset past every window
IMMEDIATE_LIMIT = 1 << 12  # a buffer instruction adds a constant below this for free
SCOPES = {"cta": "workgroup", "gpu": "agent", "sys": ""}

memory_rules = Rules[Registers]()
_WINDOW = Pat(AmdOp.WINDOW, name="window")


class _Spelling(NamedTuple):
    make_resource: str
    size: str  # the type of a resource's size
    fence_tag: str


def _spelling() -> _Spelling:
    """Return the names that this LLVM uses. llvmlite has LLVM 20 up to 0.47, and then LLVM 22."""
    if llvm().llvm_version_info[0] <= 20:
        return _Spelling("make.buffer.rsrc.p1", "i32", "amdgpu-as")
    return _Spelling("make.buffer.rsrc.p8.p1", "i64", "amdgpu-synchronize-as")


@memory_rules.rule(_WINDOW)
def _window_offsets(thread: Thread, node: UOp, window: UOp) -> Registers:
    """Return byte offsets. One that overflows is poison, which the simulator reports."""
    root, counts = window.src
    offsets = []
    for register in thread.registers[counts]:
        count = register.value.convert("trunc nsw", "i32")
        scaled = count.binary("mul nsw", window.arg) if window.arg > 1 else count
        offsets.append(Register(scaled + root.arg.window))
    return offsets


def _buffer_operands(thread: Thread, access: UOp, policy: int) -> list[tuple[Value | int, ...]]:
    """Return each vector's resource, lane offset, wave offset and cache policy."""
    f, root = thread.kernel, access.operand("pointer").operand("root")
    start = thread.scalar(root).gep(-root.arg.window)
    spelling = _spelling()
    layout = f.integer(0, "i16"), f.integer(WINDOW_BYTES, spelling.size), thread.chip.buffer_format
    resource = f.amdgcn(spelling.make_resource, "ptr addrspace(8)", start, *layout)
    operands: list[tuple[Value | int, ...]] = []
    for offset, mask, more in zip(*thread.sources(access)[:2], access.arg.offsets):
        free = more % IMMEDIATE_LIMIT
        masked = mask.value.select(offset.value + (more - free), MASKED_OFF)
        operands.append((resource, masked + free, 0, policy))
    return operands


def _streams(how: Access) -> bool:
    return how.cache == ".cs" or how.evict == "evict_first"


def bypasses_caches(how: Access) -> bool:
    """Return whether the access must be coherent with other compute units without a fence."""
    return how.fetches_anew or how.cache in (".cg", ".wt")


def _cache_policy(thread: Thread, how: Access) -> int:
    """Return the cache bits of a buffer instruction."""
    chip = thread.chip
    scope = {".cg": chip.coherent, ".wt": chip.write_through}.get(how.cache, 0)
    return scope | (chip.streaming if _streams(how) else 0)


def _cache_marks(thread: Thread, how: Access) -> tuple[str, str]:
    """Return the keyword and metadata that set the cache bits of a plain LLVM load or store."""
    metadata = f", !nontemporal {thread.kernel.metadata('!{i32 1}')}" if _streams(how) else ""
    return " volatile" if bypasses_caches(how) else "", metadata


def _vectors(thread: Thread, access: UOp, operand: str = "value") -> list[Registers]:
    """Return the registers of that operand of an access, in one list for each address."""
    [node] = access.operands(operand)
    values = thread.registers[node]
    return runs(values, len(values) // len(access.arg.offsets))


def _vector_bytes(access: UOp, values: UOp) -> int:
    return values.dtype.itemsize * values.numel // len(access.arg.offsets)


def _is_zero(values: UOp) -> bool:
    """Return whether every bit of `values` is 0, which is not so for -0.0."""
    return values.is_const(0) and math.copysign(1, values.arg) > 0


@memory_rules.rule(Pat(ThreadOp.LOAD, _WINDOW, "masks", "others"))
def _buffer_load(thread: Thread, load: UOp, window: UOp, masks: UOp, others: UOp) -> Registers:
    """A masked-off lane gets zeros."""
    element, lanes = raw_type(_vector_bytes(load, others))
    name = f"raw.ptr.buffer.load.{Value(thread.kernel, '', element, lanes).suffix}"
    places = _buffer_operands(thread, load, _cache_policy(thread, load.arg.how))
    result: Registers = []
    for place, mask, other in zip(places, thread.registers[masks], _vectors(thread, load, "other")):
        raw = thread.kernel.amdgcn(name, element, *place, lanes=lanes)
        raw = raw if _is_zero(others) else mask.value.select(raw, to_raw(other))
        result += from_raw(raw, thread.element(load))
    return result


@memory_rules.rule(Pat(ThreadOp.STORE, _WINDOW, Pat(), Pat()))
def _buffer_store(thread: Thread, store: UOp, window: UOp) -> Registers:
    places = _buffer_operands(thread, store, _cache_policy(thread, store.arg.how))
    for place, raw in zip(places, map(to_raw, _vectors(thread, store))):
        thread.kernel.amdgcn(f"raw.ptr.buffer.store.{raw.suffix}", "void", raw, *place)
    return []


def _ordered(thread: Thread, how: Atomic, atomics: Callable[[], list[Value]]) -> list[Value]:
    """Emit relaxed atomics between fences, so that several share the cost of one ordering."""
    scope = SCOPES[how.scope] and f'syncscope("{SCOPES[how.scope]}") '
    if how.ordering in ("release", "acq_rel"):
        thread.kernel.emit_void(f"fence {scope}release")
    old = atomics()
    if how.ordering in ("acquire", "acq_rel"):
        thread.kernel.emit_void(f"fence {scope}acquire")
    return old


@memory_rules.rule(Pat(ThreadOp.ATOMIC, _WINDOW, "masks", "values"))
def _buffer_atomic(thread: Thread, atomic: UOp, window: UOp, masks: UOp, values: UOp) -> Registers:
    how, dtype = atomic.arg.how, values.dtype
    sign = "s" if dtype.is_int_signed() else "u"
    kinds = {"xchg": "swap", "max": f"{sign}max", "min": f"{sign}min"}
    kind = "fadd" if dtype.is_floating() else kinds.get(how.kind, how.kind)

    def one(place: tuple[Value | int, ...], value: Value) -> Value:
        name = f"raw.ptr.buffer.atomic.{kind}.{value.suffix}"
        return thread.kernel.amdgcn(name, value.element, value, *place)

    places = _buffer_operands(thread, atomic, thread.chip.device_atomic)
    operands = [register.value for register in thread.registers[values]]
    old = _ordered(thread, how, lambda: list(map(one, places, operands)))
    if atomic.dtype is void:
        return []
    zero = thread.alu.constant(0, dtype)
    return unpack(*(mask.value.select(x, zero) for mask, x in zip(thread.registers[masks], old)))


def _under_masks(
    thread: Thread,
    access: UOp,
    perform: Callable[[dict[int, Value]], list[Value]],
    skipped: Callable[[int], Value] | None = None,
) -> list[Value]:
    """Emit one branch for each distinct mask, and return each vector's result.

    `perform` takes the addresses of the vectors under one mask, keyed by their numbers. `skipped`
    returns the result of a vector that is masked off.
    """
    pointers, masks = thread.sources(access)[:2]
    results: dict[int, Value] = {}
    by_mask: dict[Register, list[int]] = {}
    for number, mask in enumerate(masks):
        by_mask.setdefault(mask, []).append(number)
    for mask, numbers in by_mask.items():

        def active(numbers: list[int] = numbers) -> list[Value]:
            done = perform({n: pointers[n].value.gep(access.arg.offsets[n]) for n in numbers})
            return done if skipped else []

        def idle(numbers: list[int] = numbers) -> list[Value]:
            return [skipped(number) for number in numbers] if skipped else []

        results.update(zip(numbers, thread.kernel.if_else_values(mask.value, active, idle)))
    return [results[number] for number in sorted(results)]


@memory_rules.rule(Pat(ThreadOp.LOAD))
def _load(thread: Thread, load: UOp) -> Registers:
    size, others = _vector_bytes(load, load), _vectors(thread, load, "other")
    (keyword, metadata), raw = _cache_marks(thread, load.arg.how), raw_type(size)

    def perform(addresses: dict[int, Value]) -> list[Value]:
        start, end = f"load{keyword} {vector_type(*raw)}", f"align {size}{metadata}"
        return [thread.kernel.emit(*raw, f"{start}, {at}, {end}") for at in addresses.values()]

    loaded = _under_masks(thread, load, perform, lambda number: to_raw(others[number]))
    return [register for x in loaded for register in from_raw(x, thread.element(load))]


@memory_rules.rule(Pat(ThreadOp.STORE))
def _store(thread: Thread, store: UOp) -> Registers:
    size, vectors = _vector_bytes(store, store.operand("value")), _vectors(thread, store)
    keyword, metadata = _cache_marks(thread, store.arg.how)

    def perform(addresses: dict[int, Value]) -> list[Value]:
        for number, address in addresses.items():
            raw = to_raw(vectors[number])
            thread.kernel.emit_void(f"store{keyword} {raw}, {address}, align {size}{metadata}")
        return []

    _under_masks(thread, store, perform)
    return []


@memory_rules.rule(Pat(ThreadOp.ATOMIC))
def _atomic(thread: Thread, atomic: UOp) -> Registers:
    how, dtype = atomic.arg.how, atomic.operand("value").dtype
    names = ("value", "expected") if how.kind == "cas" else ("value",)
    operands = list(zip(*(_vectors(thread, atomic, name) for name in names)))
    relaxed = how._replace(ordering="relaxed")

    def one(number: int, address: Value) -> Value:
        values = [address, *map(pack, operands[number])]
        return thread.alu.atomic(relaxed, dtype, values, SCOPES[how.scope])

    def perform(addresses: dict[int, Value]) -> list[Value]:
        return _ordered(thread, how, lambda: list(itertools.starmap(one, addresses.items())))

    zero = thread.alu.constant(0, dtype).splat(len(operands[0][0]))
    skipped = None if atomic.dtype is void else lambda number: zero
    return unpack(*_under_masks(thread, atomic, perform, skipped))


@memory_rules.rule(Pat(ThreadOp.SHARED_ADDRESS))
def _shared(thread: Thread, node: UOp) -> Registers:
    return [Register(thread.kernel.integer(node.arg, "i32"))]


def _lds_addresses(thread: Thread, access: UOp) -> list[Value]:
    """Return the LDS address of each vector.

    All of LDS is dynamic, so it starts at 0; a symbol for it would cost an addition per address.
    The constant part is added last, so that it becomes the instruction's immediate offset.
    """
    (buffer,), addresses = thread.sources(access)[:2]
    fixed = buffer.value.known or 0
    varying = buffer.value.like(0) if fixed else buffer.value
    starts = [(address.value + varying).convert("inttoptr", LDS_POINTER) for address in addresses]
    constants = [buffer.value.like(fixed + offset) for offset in access.arg.offsets]
    return list(map(Value.gep, starts, constants))


@memory_rules.rule(Pat(ThreadOp.SHARED_LOAD))
def _shared_load(thread: Thread, load: UOp) -> Registers:
    size = _vector_bytes(load, load)
    loaded = [address.load(*raw_type(size), size) for address in _lds_addresses(thread, load)]
    return [register for raw in loaded for register in from_raw(raw, thread.element(load))]


@memory_rules.rule(Pat(ThreadOp.SHARED_STORE))
def _shared_store(thread: Thread, store: UOp) -> Registers:
    def perform() -> list[Value]:
        for address, vector in zip(_lds_addresses(thread, store), _vectors(thread, store)):
            address.store(to_raw(vector), _vector_bytes(store, store.operand("value")))
        return []

    thread.kernel.if_else_values(thread.scalar(store.operand("predicate")), perform, list)
    return []


@memory_rules.rule(Pat(Op.BARRIER))
def _barrier(thread: Thread, barrier: UOp) -> Registers:
    """A fence for LDS alone does not wait for the global loads that are in flight.

    On CDNA no fence for a work-group waits for stores, so a flag that follows the barrier could
    reach another compute unit before the data that were written through.
    """
    f, only = thread.kernel, ""
    if barrier.arg == "shared":
        only = ", !mmra " + f.metadata(f'!{{!"{_spelling().fence_tag}", !"local"}}')
    elif thread.writes_through and not thread.chip.rdna:
        f.amdgcn("s.waitcnt", "void", 0)
    f.emit_void(f'fence syncscope("workgroup") release{only}')
    f.amdgcn("s.barrier", "void")
    f.emit_void(f'fence syncscope("workgroup") acquire{only}')
    return []

"""Emits atomics on blocks.

Where it can, a block takes one lock and is updated plainly (plain_atomics.py). Otherwise:

Integer atomics use the processor's instructions, lane by lane. The processor has no atomic float
add, and a compare-and-swap for each element is slow. So a float add takes a lock on the page that
it touches, and then adds whole vectors. A thread holds one lock at a time, for as long as it stays
on that page. Any other atomic on floats arrives here as one on their bits, and takes the lock too.

The locks belong to one process. Where they may not cover every writer, an add also makes a
compare-and-swap for each element.
"""

from __future__ import annotations

from collections.abc import Callable

from blockdsl.backends.cpu.codegen import plain_atomics
from blockdsl.backends.cpu.codegen.loop_nest import EVERY_BIT, NestEmitter
from blockdsl.backends.cpu.codegen.memory import Address, StridedAddress, any_lane, pointers
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.fusion.plan import LoopNest
from blockdsl.backends.cpu.index import Index
from blockdsl.backends.cpu.ops import has_contiguous_rows
from blockdsl.backends.cpu.passes.legalize import addition
from blockdsl.backends.cpu.runtime import abi
from blockdsl.backends.llvm.builder import Value, vector_type
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Atomic
from blockdsl.ir.uop import UOp

_PAGE_BITS = 12
_SPINS = 256  # before a thread that waits for a lock yields its core
_LOCK, _UNLOCK = Atomic("xchg", "acquire"), Atomic("store", "release")
_RELAXED_LOAD = Atomic("load", "relaxed")


# Emits the atomic for a vector's addresses, mask and values, and returns the old values.
_Update = Callable[[Vectorizer, Address, Value, list[Value]], Value]


def atomic(codegen: Codegen, nest: LoopNest) -> None:
    def update(vectorizer: Vectorizer, where: Address, mask: Value, values: list[Value]) -> Value:
        return plain_atomics.update(vectorizer, nest.node, where, mask, values[0])

    if plain_atomics.can_be_plain(codegen, nest.node):
        unroll = 4 if has_contiguous_rows(nest.node.operand("pointer")) else 1
        plain_atomics.under_lock(
            codegen,
            nest.node,
            lambda: _each_vector(codegen, nest, update, split=True, unroll=unroll),
            lambda: _shared(codegen, nest),
        )
    else:
        _shared(codegen, nest)


def _shared(codegen: Codegen, nest: LoopNest) -> None:
    """Emit an atomic in the form that any number of threads and launches may run at once."""
    node = nest.node
    lock = _PageLock(codegen) if codegen.plan.aliasing.changes_floats(node) else None
    adder = _FloatAdder(codegen, nest, lock) if lock and node.dtype.is_floating() else None

    def one_lane(operands: list[Value]) -> Value:
        if lock:
            lock.hold(_page(operands[0]))
        if adder:
            return adder.add_one(*operands)
        return codegen.alu.atomic(node.arg, node.dtype, operands)

    def update(vectorizer: Vectorizer, where: Address, mask: Value, values: list[Value]) -> Value:
        def each_lane() -> Value:
            return _each_lane(codegen, vectorizer.count, mask, [pointers(where), *values], one_lane)

        if adder and adder.exclusive and vectorizer.count > 1:
            return adder.add_vector(vectorizer, where, mask, values[0], each_lane)
        return each_lane()

    _each_vector(codegen, nest, update, split=bool(adder and node.shape))
    if lock:
        lock.release()


def _each_vector(
    codegen: Codegen, nest: LoopNest, update: _Update, split: bool, unroll: int = 1
) -> None:
    node = nest.node

    def vector(vectorizer: Vectorizer, index: Index) -> None:
        where = vectorizer.address(node.operand("pointer"), index)
        mask, *values = (vectorizer.value(source, index) for source in node.src[1:])
        values = [codegen.stored(value, node.dtype) for value in values]
        old = update(vectorizer, where, mask, values)
        codegen.note_change(node, lambda: mask & _changes(node, old, *values))
        old = codegen.loaded(old, node.dtype)
        if nest.outputs:
            vectorizer.write_buffer(node, node.dtype, index, old)
        elif not node.shape:
            codegen.scalars[node] = old

    emitter = NestEmitter(codegen, nest, unroll=unroll, may_transpose=False, may_walk=EVERY_BIT)
    emitter.run(vector, split)


def _page(pointer: Value) -> Value:
    return pointer.convert("ptrtoint", "i64") >> _PAGE_BITS


def _changes(node: UOp, old: Value, value: Value, *compared: Value) -> Value:
    """Return the lanes in which an atomic that found `old` may have left another value."""
    kind = node.arg.kind
    if kind in ("load", "store"):
        return old.function.integer(kind == "store", "i1")
    if kind in ("add", "xor"):
        return value.convert("bitcast", f"i{node.dtype.bits}").compare("ne", 0)
    if kind in ("max", "min"):
        value = old.intrinsic(f"{'u' if node.dtype.is_int_unsigned() else 's'}{kind}", value)
    elif kind in ("and", "or"):
        value = old.binary(kind, value)
    elif kind == "cas":
        value = old.compare("eq", *compared).select(value, old)
    return value.compare("ne", old)


def _each_lane(
    codegen: Codegen,
    count: int,
    mask: Value,
    operands: list[Value],
    act: Callable[[list[Value]], Value],
) -> Value:
    """Run `act` on the operands of each unmasked lane, in a loop. Masked lanes give 0."""
    f, element = codegen.f, operands[1].element
    zero = f.zero(element, count)
    if count == 1:
        return f.if_else_value(mask, lambda: act(operands), lambda: zero)

    def spill(value: Value) -> Value:
        slot = f.alloca(vector_type(value.element, count))
        slot.store(value.splat(count))
        return slot

    slots, olds = [spill(value) for value in operands], spill(zero)
    on = mask.splat(count).convert("bitcast", f"i{count}", 1).convert("zext", "i64")
    with f.for_range(count) as lane, f.if_then((on >> lane).convert("trunc", "i1")):
        values = [s.gep(lane, x.element).load(x.element) for s, x in zip(slots, operands)]
        olds.gep(lane, element).store(act(values))
    return olds.load(element, count)


class _FloatAdder:
    """Emits a float `atomic_add` under a page lock.

    It is `exclusive` if the lock is enough: no atomic that ignores the locks, in this process or
    another, can touch the same memory, and the add does not watch for a store.
    """

    def __init__(self, codegen: Codegen, nest: LoopNest, lock: _PageLock) -> None:
        self.codegen, self.dtype, self.lock = codegen, nest.node.dtype, lock
        aliasing = codegen.plan.aliasing
        self.exclusive = not (
            aliasing.meets_unlocked_atomic(nest.node)
            or aliasing.reaches_other_processes(nest.node)
            or plain_atomics.may_read_stores(codegen, [nest.node])
        )
        self.sum = addition(self.dtype, codegen.cpu)

    def add_one(self, pointer: Value, value: Value) -> Value:
        f, alu = self.codegen.f, self.codegen.alu
        if self.exclusive:
            old = pointer.load(value.element)
            pointer.store(self._plus(old, value))
            return old
        word = dtypes.integer(self.dtype.bits, signed=False)
        with f.infinite_loop() as break_if:
            seen = alu.atomic(_RELAXED_LOAD, word, [pointer, alu.constant(0, word)])
            old = seen.convert("bitcast", value.element)
            new = self._plus(old, value).convert("bitcast", seen.element)
            break_if(alu.atomic(Atomic("cas"), word, [pointer, new, seen]).compare("eq", seen))
        return old

    def add_vector(
        self,
        vectorizer: Vectorizer,
        where: Address,
        mask: Value,
        value: Value,
        each_lane: Callable[[], Value],
    ) -> Value:
        """Add a whole vector if its lanes are adjacent and on one page, and else lane by lane."""
        f, count = self.codegen.f, vectorizer.count
        if isinstance(where, StridedAddress) and where.offsets() == list(range(count)):
            first, adjacent = where.first(), f.integer(1, "i1")
        else:
            where = pointers(where).splat(count)
            first, adjacent = where.extract(0), vectorizer.memory.adjacent(where, value.element)
        page = _page(first)
        one_page = page.compare("eq", _page(first.gep(count * self.dtype.itemsize - 1)))
        zero = f.zero(value.element, count)

        def at_once() -> Value:
            self.lock.hold(page)
            old = vectorizer.memory.load_run(first, mask, zero)
            vectorizer.memory.store_run(first, mask, self._plus(old, value))
            return old

        def active() -> Value:
            return f.if_else_value(adjacent & one_page, at_once, each_lane, likely=True)

        return f.if_else_value(any_lane(mask), active, lambda: zero)

    def _plus(self, a: Value, b: Value) -> Value:
        return self.codegen.combine(self.sum, [a], [b])[0]


class _PageLock:
    """The one lock that a loop nest may hold. The program must not return before `release`."""

    def __init__(self, codegen: Codegen) -> None:
        self.codegen = codegen
        self.held = codegen.f.variable(codegen.f.integer(-1))  # the page whose lock it has, or -1

    def _lock(self, page: Value) -> Value:
        locks = abi.get(self.codegen.thread, abi.Thread.LOCKS, "ptr")
        return locks.gep((page & (abi.LOCK_COUNT - 1)) * abi.CACHE_LINE)

    def hold(self, page: Value) -> None:
        """Take this page's lock, after releasing that of any other page."""
        f, alu = self.codegen.f, self.codegen.alu
        with f.if_then(self.held.get().compare("ne", page)):
            self.release()
            self.held.set(page)
            lock, spins = self._lock(page), f.variable(f.integer(0))
            with f.infinite_loop() as break_if:
                break_if(alu.atomic(_LOCK, dtypes.i64, [lock, f.integer(1)]).compare("eq", 0))
                with f.infinite_loop() as stop_waiting_if:
                    taken = alu.atomic(_RELAXED_LOAD, dtypes.i64, [lock, f.integer(0)])
                    stop_waiting_if(taken.compare("eq", 0))
                    spins.set(spins.get() + 1)
                    with self.codegen.every(_SPINS, spins.get()):
                        self.codegen.poll(waiting=True)

    def release(self) -> None:
        f, page = self.codegen.f, self.held.get()
        with f.if_then(page.compare("ne", -1)):
            self.codegen.alu.atomic(_UNLOCK, dtypes.i64, [self._lock(page), f.integer(0)])

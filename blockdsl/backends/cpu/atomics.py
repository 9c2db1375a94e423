"""Atomics on blocks.

Integer atomics are the processor's own, lane by lane. It has no float add, and a compare-and-swap
for each element is slow, so a float add takes a lock on the page that it touches and then adds
whole vectors. A thread holds one lock at a time, for as long as it stays on that page.
"""

from __future__ import annotations

from collections.abc import Callable

from blockdsl.backends.cpu import abi
from blockdsl.backends.cpu.evaluate import Frame, Lanes
from blockdsl.backends.cpu.index import Index
from blockdsl.backends.cpu.legalize import addition
from blockdsl.backends.cpu.memory import Place, Where, any_lane, pointers
from blockdsl.backends.cpu.nest import Nest
from blockdsl.backends.cpu.plan import Step
from blockdsl.backends.llvm.builder import Value, vector_type
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Atomic

_PAGE_BITS = 12
_SPINS = 256  # before a thread that waits for a lock yields its core
_LOCK, _UNLOCK = Atomic("xchg", "acquire"), Atomic("store", "release")
_PEEK = Atomic("load", "relaxed")


def atomic(frame: Frame, step: Step) -> None:
    node = step.node
    adder = _FloatAdder(frame, step) if node.dtype.is_floating() else None

    def one_lane(operands: list[Value]) -> Value:
        if adder:
            return adder.add_one(*operands)
        return frame.alu.atomic(node.arg, node.dtype, operands)

    def vector(lanes: Lanes, index: Index) -> None:
        where = lanes.location(node.src[0], index)
        mask, *values = (lanes.value(source, index) for source in node.src[1:])
        values = [frame.stored(value, node.dtype) for value in values]

        def each_lane() -> Value:
            return _each_lane(frame, lanes.count, mask, [pointers(where), *values], one_lane)

        if adder and adder.alone and lanes.count > 1:
            old = adder.add_vector(lanes, where, mask, values[0], each_lane)
        else:
            old = each_lane()
        old = frame.loaded(old, node.dtype)
        if step.makes:
            lanes.keep(node, node.dtype, index, old)
        elif not node.shape:
            frame.scalars[node] = old

    Nest(frame, step, unroll=1, may_transpose=False).run(vector, split=bool(adder and node.shape))
    if adder:
        adder.release()


def _each_lane(
    frame: Frame,
    count: int,
    mask: Value,
    operands: list[Value],
    act: Callable[[list[Value]], Value],
) -> Value:
    """Run `act` on the operands of each lane that is on, in a loop; the others give 0."""
    f, element = frame.f, operands[1].element
    zero = f.zero(element, count)
    if count == 1:
        return f.choose(mask, lambda: act(operands), lambda: zero)

    def spill(value: Value) -> Value:
        slot = f.reserve(vector_type(value.element, count))
        slot.store(value.splat(count))
        return slot

    slots, olds = [spill(value) for value in operands], spill(zero)
    on = mask.splat(count).convert("bitcast", f"i{count}", 1).convert("zext", "i64")
    with f.count(count) as lane, f.when((on >> lane).convert("trunc", "i1")):
        values = [s.offset(lane, x.element).load(x.element) for s, x in zip(slots, operands)]
        olds.offset(lane, element).store(act(values))
    return olds.load(element, count)


class _FloatAdder:
    """`alone`: no integer atomic of this kernel, which would ignore the locks, can meet these."""

    def __init__(self, frame: Frame, step: Step) -> None:
        self.frame, self.dtype = frame, step.node.dtype
        self.alone = not frame.plan.aliasing.meets_integer_atomic(step.node)
        self.sum = addition(self.dtype, frame.cpu)
        self.held = frame.f.variable(frame.f.integer(-1))  # the page whose lock it has, or -1

    def add_one(self, pointer: Value, value: Value) -> Value:
        f, alu = self.frame.f, self.frame.alu
        self._hold(pointer.convert("ptrtoint", "i64") >> _PAGE_BITS)
        if self.alone:
            old = pointer.load(value.element)
            pointer.store(self._plus(old, value))
            return old
        word = dtypes.integer(self.dtype.bits, signed=False)
        with f.forever() as stop_if:
            seen = alu.atomic(_PEEK, word, [pointer, alu.constant(0, word)])
            old = seen.convert("bitcast", value.element)
            new = self._plus(old, value).convert("bitcast", seen.element)
            stop_if(alu.atomic(Atomic("cas"), word, [pointer, new, seen]).compare("eq", seen))
        return old

    def add_vector(
        self,
        lanes: Lanes,
        where: Where,
        mask: Value,
        value: Value,
        each_lane: Callable[[], Value],
    ) -> Value:
        """Add at once if the lanes are adjacent and on one page."""
        f, count = self.frame.f, lanes.count
        if isinstance(where, Place) and where.offsets() == list(range(count)):
            first, adjacent = where.first(), f.integer(1, "i1")
        else:
            where = pointers(where).splat(count)
            first, adjacent = where.lane(0), lanes.memory.adjacent(where, value.element)
        address = first.convert("ptrtoint", "i64")
        page = address >> _PAGE_BITS
        last = address + (count * self.dtype.itemsize - 1)
        one_page = page.compare("eq", last >> _PAGE_BITS)
        zero = f.zero(value.element, count)

        def at_once() -> Value:
            self._hold(page)
            old = lanes.memory.load_run(first, mask, zero)
            lanes.memory.store_run(first, mask, self._plus(old, value))
            return old

        def active() -> Value:
            return f.choose(adjacent & one_page, at_once, each_lane, likely=True)

        return f.choose(any_lane(mask), active, lambda: zero)

    def _plus(self, a: Value, b: Value) -> Value:
        return self.frame.combine(self.sum, [a], [b])[0]

    def _lock(self, page: Value) -> Value:
        locks = abi.get(self.frame.thread, abi.Thread.LOCKS, "ptr")
        return locks.offset((page & (abi.LOCK_COUNT - 1)) * abi.CACHE_LINE)

    def _hold(self, page: Value) -> None:
        """Have this page's lock, and no other."""
        f, alu = self.frame.f, self.frame.alu
        with f.when(self.held.get().compare("ne", page)):
            self.release()
            self.held.set(page)
            lock, spins = self._lock(page), f.variable(f.integer(0))
            with f.forever() as stop_if:
                stop_if(alu.atomic(_LOCK, dtypes.i64, [lock, f.integer(1)]).compare("eq", 0))
                with f.forever() as stop_waiting_if:
                    taken = alu.atomic(_PEEK, dtypes.i64, [lock, f.integer(0)])
                    stop_waiting_if(taken.compare("eq", 0))
                    spins.set(spins.get() + 1)
                    self.frame.poll(spins.get(), waiting=True, period=_SPINS)

    def release(self) -> None:
        f, page = self.frame.f, self.held.get()
        with f.when(page.compare("ne", -1)):
            self.frame.alu.atomic(_UNLOCK, dtypes.i64, [self._lock(page), f.integer(0)])

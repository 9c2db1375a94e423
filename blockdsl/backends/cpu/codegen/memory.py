"""Vector loads and stores: picks the cheapest instructions to access some elements of a block.

A `StridedAddress` gives each bit of an index a stride, so the lanes' offsets are often known at
compile time. Adjacent lanes take a plain access, and nearby ones add a shuffle. Lanes that run down
a column take two reads, with one lane bit exchanged for a constant bit of the row, and a shuffle.
Over an unrolled square of vectors those reads are shared, and add up to a transpose in registers.
Other accesses are gathers and scatters.

No access branches on single lanes, since a mask may be as unpredictable as the data. Where the
processor has no masked instruction, the lanes that are masked off go to a slot on the stack.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from blockdsl.backends.cpu.codegen import masked
from blockdsl.backends.cpu.index import CONSTANT, LANE, Bit, Index
from blockdsl.backends.cpu.target import Cpu
from blockdsl.backends.llvm.builder import Function, Value, splat_together
from blockdsl.ir.shapes import log2, next_power_of_2

# At most this many vectors are accessed whole for the sake of some of their elements.
_WIDEST_RUN = 4
_STREAM_ALIGNMENT = 16  # bytes; the least that x86's non-temporal vector stores need
_SMALLEST_PAGE = 4096  # bytes


class Stride(NamedTuple):
    """A stride of `factor` elements, times `scale` if part of it is known only at run time."""

    factor: int
    scale: Value | None = None


def row_major(count: int) -> tuple[Stride, ...]:
    return tuple(Stride(1 << position) for position in range(count))


def shared_offsets(f: Function, index: Index, strides: Sequence[Stride]) -> list[Value]:
    """Return the offset terms that all lanes share: counters, outermost first, then constants."""
    terms = []
    fixed: dict[Value | None, int] = {}  # for each scale, what the constant bits add
    start = 0
    while start < len(index):
        bit, (factor, scale) = index[start], strides[start]
        run = 1  # how many successive bits of one counter have doubling strides
        if bit.source.counter is not None:
            while (
                start + run < len(index)
                and index[start + run] == bit._replace(position=bit.position + run)
                and strides[start + run] == Stride(factor << run, scale)
            ):
                run += 1
            field = bit.source.counter >> bit.position
            if bit.position + run < bit.source.width:
                field &= (1 << run) - 1
            field ^= (1 << run) - 1 if bit.inverted else 0
            terms.append(field * factor if scale is None else field * (scale * factor))
        elif bit.source is CONSTANT and bit.inverted:
            fixed[scale] = fixed.get(scale, 0) + factor
        start += run
    scaled = [scale * factor for scale, factor in fixed.items() if scale is not None]
    return [*reversed(terms), *scaled, f.integer(fixed.get(None, 0))]


def lane_offsets(
    index: Index, strides: Sequence[Stride], lanes: int
) -> dict[Value | None, list[int]]:
    """Return, for each scale, the multiple of it that each lane adds to the offset."""
    offsets: dict[Value | None, list[int]] = {}
    for bit, (factor, scale) in zip(index, strides):
        if bit.source is LANE and factor:
            offsets[scale] = [
                offset + factor * bit.in_lane(lane)
                for lane, offset in enumerate(offsets.get(scale, [0] * lanes))
            ]
    return offsets


def coordinate(f: Function, index: Index, lanes: int) -> Value:
    """Return the value of the bits of `index` in each lane, as an int32."""
    strides = row_major(len(index))
    first = sum(shared_offsets(f, index, strides), f.integer(0)).convert("trunc", "i32")
    offsets = lane_offsets(index, strides, lanes)
    return first + f.integers(offsets[None], "i32") if offsets else first


def any_lane(mask: Value) -> Value:
    if mask.lanes == 1:
        return mask
    return mask.convert("bitcast", f"i{mask.lanes}", 1).compare("ne", 0)


def every_lane(mask: Value) -> Value:
    return ~any_lane(~mask)


@dataclasses.dataclass(frozen=True)
class StridedAddress:
    """The addresses of the elements `index`. `origin` is a vector if it differs between lanes."""

    origin: Value
    element: str
    strides: tuple[Stride, ...]
    index: Index
    lanes: int

    def first(self) -> Value:
        """Return the address at which every lane bit is 0."""
        pointer = self.origin
        for term in shared_offsets(pointer.function, self.index, self.strides):
            pointer = pointer.gep(term, self.element)
        return pointer

    def offsets(self) -> list[int] | None:
        """Return each lane's distance from `first`, or None if only the run can tell."""
        offsets = lane_offsets(self.index, self.strides, self.lanes)
        known = self.origin.lanes == 1 and set(offsets) <= {None}
        return offsets.get(None, [0] * self.lanes) if known else None

    def pointers(self) -> Value:
        f = self.origin.function
        total = f.integer(0)
        for scale, offsets in lane_offsets(self.index, self.strides, self.lanes).items():
            total += f.integers(offsets) * (scale or 1)
        return self.first().gep(total, self.element)

    def with_bits(self, changes: dict[int, Bit]) -> StridedAddress:
        index = tuple(changes.get(position, bit) for position, bit in enumerate(self.index))
        return StridedAddress(self.origin, self.element, self.strides, index, self.lanes)


class GuardedAddress(NamedTuple):
    """Addresses that are `strided` if the scalar `guard` is true. Else `general` emits them."""

    guard: Value
    strided: StridedAddress
    general: Callable[[], Value]


class IndexedAddress(NamedTuple):
    """The addresses at a vector of `offsets` from the scalar `base`, counted in elements."""

    base: Value
    offsets: Value
    element: str

    def pointers(self) -> Value:
        return self.base.gep(self.offsets, self.element)


class SplitAddress(NamedTuple):
    """The addresses of a vector that meets two runs. The lanes `is_later` are in the second."""

    first: StridedAddress
    second: StridedAddress
    is_later: Value

    def pointers(self) -> Value:
        return self.is_later.select(self.second.pointers(), self.first.pointers())

    @property
    def is_compact(self) -> bool:
        """Return whether one access for each run beats one for each lane."""
        offsets = self.first.offsets()
        return offsets is not None and max(offsets) - min(offsets) < self.first.lanes


# Pointers, with as much as is known of their spacing.
Address = Value | StridedAddress | GuardedAddress | IndexedAddress | SplitAddress


def pointers(where: Address) -> Value:
    """Return an address as plain pointers. A plain value, of any type, is returned as it is."""
    if isinstance(where, GuardedAddress):
        guard, address, general = where
        return guard.function.if_else_value(
            guard,
            lambda: address.pointers().splat(address.lanes),
            lambda: general().splat(address.lanes),
        )
    return where if isinstance(where, Value) else where.pointers()


def lane_address(where: Value | IndexedAddress, lane: int) -> Value:
    """Return one lane's pointer. An offset comes out of a vector more cheaply than a pointer."""
    if isinstance(where, Value):
        return where.extract(lane)
    return where.base.gep(where.offsets.extract(lane), where.element)


def _itemsize(element: str) -> int:
    return {"float": 4, "double": 8, "ptr": 8}.get(element) or int(element[1:]) // 8


class _Run(NamedTuple):
    """A range of adjacent elements that covers those of an access."""

    start: Value
    mask: Value
    lanes: list[int]  # the lane that has each element of the run
    positions: list[int]  # the element that each lane has


class Memory:
    """Emits the accesses of one stretch of code. A mask that is the constant true is left out."""

    def __init__(self, function: Function, cpu: Cpu) -> None:
        self.f, self.cpu = function, cpu
        self._reads: dict[StridedAddress, Value] = {}

    def load(self, where: Address, element: str, mask: Value, other: Value) -> Value:
        if mask.known == 0:
            return other
        if isinstance(where, GuardedAddress):
            branch, lanes = Memory(self.f, self.cpu), where.strided.lanes
            return self.f.if_else_value(
                where.guard,
                lambda: branch.load(where.strided, element, mask, other).splat(lanes),
                lambda: self.load(where.general(), element, mask, other).splat(lanes),
                likely=True,
            )
        if isinstance(where, SplitAddress):
            if not where.is_compact:
                return self._gather(where.pointers(), element, mask, other)
            other = self.load(where.first, element, mask & ~where.is_later, other)
            return self.load(where.second, element, mask & where.is_later, other)
        if not isinstance(where, StridedAddress):
            return self._load_anywhere(where, element, mask, other)
        if mask.known:
            return self.read(where)
        if mask.lanes == 1 and where.offsets() != [0] * where.lanes:
            return self.f.if_else_value(
                mask,
                lambda: Memory(self.f, self.cpu).read(where).splat(where.lanes),
                lambda: other.splat(where.lanes),
            )
        if where.lanes > 1 and (run := self._as_run(where, mask)):
            other = other.splat(where.lanes).shuffle(run.lanes)
            return self.load_run(run.start, run.mask, other).shuffle(run.positions)
        return self._gather(where.pointers(), element, mask, other)

    def store(self, where: Address, mask: Value, value: Value) -> None:
        if isinstance(where, GuardedAddress):
            self.f.if_else(
                where.guard,
                lambda: self.store(where.strided, mask, value),
                lambda: self.store(where.general(), mask, value),
                likely=True,
            )
        elif isinstance(where, SplitAddress) and where.is_compact:
            with self.f.if_then(any_lane(earlier := mask & ~where.is_later)):
                self.store(where.first, earlier, value)
            self.store(where.second, mask & where.is_later, value)
        elif isinstance(where, SplitAddress):
            self._scatter(where.pointers(), mask, value)
        elif not isinstance(where, StridedAddress):
            self._store_anywhere(where, mask, value)
        elif run := self._as_run(where, mask):
            self.store_run(run.start, run.mask, value.splat(where.lanes).shuffle(run.lanes))
        else:
            self._scatter(where.pointers(), mask, value)

    def _as_run(self, address: StridedAddress, mask: Value) -> _Run | None:
        """Return the access as one to adjacent elements with gaps masked off, if that is cheap."""
        if (offsets := address.offsets()) is None:
            return None
        positions = [offset - min(offsets) for offset in offsets]
        lane_at = {position: lane for lane, position in enumerate(positions)}
        span = next_power_of_2(max(positions) + 1)
        if len(lane_at) < address.lanes and not mask.known:
            return None
        if span > (_WIDEST_RUN * address.lanes if self.cpu.cheap_masks else len(lane_at)):
            return None
        if mask.known and span == len(lane_at):
            on = mask.function.integer(1, "i1")
        else:
            off = self.f.integer(0, "i1").splat(address.lanes)
            picks = [lane_at.get(position, address.lanes) for position in range(span)]
            on = mask.splat(address.lanes).shuffle(picks, off)
        start = address.first().gep(min(offsets), address.element)
        return _Run(start, on, [lane_at.get(position, 0) for position in range(span)], positions)

    def stream(self, address: StridedAddress, value: Value, wanted: Value) -> None:
        """Store adjacent lanes. The store is non-temporal if `wanted` and if it is aligned."""
        start, value = address.first(), value.splat(address.lanes)
        aligned = (start.convert("ptrtoint", "i64") & (_STREAM_ALIGNMENT - 1)).compare("eq", 0)
        streamed = f"store {value}, {start}, align {_STREAM_ALIGNMENT}, !nontemporal !{{i32 1}}"
        self.f.if_else(
            wanted & aligned, lambda: self.f.emit_void(streamed), lambda: start.store(value)
        )

    def read(self, address: StridedAddress) -> Value:
        """Emit an unmasked load. It may also read the elements that differ in a constant bit."""
        if address not in self._reads:
            self._reads[address] = self._read(address)
        return self._reads[address]

    def _read(self, address: StridedAddress) -> Value:
        offsets = address.offsets()
        span = max(offsets) - min(offsets) + 1 if offsets else None
        if address.origin.lanes == 1 and (span is None or span > address.lanes):
            # These are positions in the index. `near` bits have strides within a vector, `far` ones
            # are the other lane bits, and `spare` ones are the constant bits that a far one could
            # change places with.
            near = [n for n, s in enumerate(address.strides) if s in row_major(log2(address.lanes))]
            far = [n for n, bit in enumerate(address.index) if bit.source is LANE and n not in near]
            spare = [n for n in near if address.index[n].source is CONSTANT]
            if far and spare:
                natural = Stride(1 << address.index[far[0]].position)
                partner = min(spare, key=lambda n: address.strides[n] != natural)
                return self._merge(address, far[0], partner)
            if 0 < len(far) <= 2 and (span is None or span > _WIDEST_RUN * address.lanes):
                return self._merge(address, far[-1], None)
        if offsets and span and span <= _WIDEST_RUN * address.lanes:
            low = min(offsets)
            value = address.first().gep(low, address.element).load(address.element, span)
            return value.shuffle([offset - low for offset in offsets])
        f, element = self.f, address.element
        scales = list(lane_offsets(address.index, address.strides, address.lanes))

        def gather() -> Value:
            return self._gather(address.pointers(), element, f.integer(1, "i1"), f.zero(element))

        if address.origin.lanes > 1 or len(scales) != 1 or scales[0] is None:
            return gather()
        # A stride that is an argument is often 0, for an array that is broadcast.
        is_zero = scales[0].compare("eq", 0)
        return f.if_else_value(
            is_zero, lambda: address.first().load(element).splat(address.lanes), gather
        )

    def _merge(self, address: StridedAddress, far: int, partner: int | None) -> Value:
        """Read both values of the lane bit at `far`, which moves to `partner`, and shuffle them."""
        bit, lanes = address.index[far], address.lanes
        moved = {} if partner is None else {partner: Bit(LANE, bit.position)}
        low, high = (
            self.read(address.with_bits({**moved, far: Bit(CONSTANT, 0, one)})).splat(lanes)
            for one in (False, True)
        )
        picks = []
        for lane in range(lanes):
            upper = bit.in_lane(lane)
            if partner is not None:
                lane &= ~(1 << bit.position)
                lane |= address.index[partner].inverted << bit.position
            picks.append(lane + upper * lanes)
        return low.shuffle(picks, high)

    def adjacent(self, where: Value | IndexedAddress, element: str) -> Value:
        """Emit the test that the lanes point at adjacent elements."""
        if isinstance(where, Value):
            run = where.extract(0).gep(self.f.integers(range(where.lanes)), element)
            return every_lane(where.compare("eq", run))
        offsets = where.offsets
        steps = self.f.integers(range(offsets.lanes), offsets.element)
        first, highest = offsets.extract(0), (1 << 8 * _itemsize(offsets.element) - 1) - 1
        follow = every_lane(offsets.compare("eq", first + steps))
        return self.f.if_else_value(
            follow, lambda: first.compare("sle", highest - offsets.lanes), lambda: follow
        )

    def _load_anywhere(
        self, where: Value | IndexedAddress, element: str, mask: Value, other: Value
    ) -> Value:
        # Under a mask of single lanes, adjacent ones are too rare to be worth a test.
        is_sparse = mask.known is None and mask.lanes > 1 and masked.has_gather(self.cpu, element)
        if (lanes := pointers(where).lanes) == 1 or is_sparse:
            return self._gather(where, element, mask, other)
        other = other.splat(lanes)
        return self.f.if_else_value(
            self.adjacent(where, element),
            lambda: self.load_run(lane_address(where, 0), mask, other),
            lambda: self._gather(where, element, mask, other),
        )

    def _store_anywhere(self, where: Value | IndexedAddress, mask: Value, value: Value) -> None:
        if (lanes := pointers(where).lanes) == 1:
            self._scatter(where, mask, value)
            return
        self.f.if_else(
            self.adjacent(where, value.element),
            lambda: self.store_run(lane_address(where, 0), mask, value.splat(lanes)),
            lambda: self._scatter(where, mask, value),
        )

    def load_run(self, start: Value, mask: Value, other: Value) -> Value:
        """Load as many adjacent elements as `other` has lanes."""
        element, lanes = other.element, other.lanes
        if mask.known is not None or mask.lanes == 1:
            plain = self._plain(mask)
            return self.f.if_else_value(plain, lambda: start.load(element, lanes), lambda: other)
        if masked.has_runs(self.cpu, element):
            return masked.load(self.cpu, start, mask, other)
        # The page of a lane that is not masked off can be read anywhere.
        first = any_lane(mask).select(start, self.f.alloca(other.type))
        within = first.convert("ptrtoint", "i64") & (_SMALLEST_PAGE - 1)
        return self.f.if_else_value(
            within.compare("ule", _SMALLEST_PAGE - lanes * _itemsize(element)),
            lambda: mask.select(first.load(element, lanes), other),
            lambda: self._gather(self._run(start, other), element, mask, other),
            likely=True,
        )

    def store_run(self, start: Value, mask: Value, value: Value) -> None:
        def partly() -> None:
            if mask.lanes > 1 and masked.has_runs(self.cpu, value.element):
                masked.store(self.cpu, start, mask, value)
            elif mask.lanes > 1:
                self._scatter(self._run(start, value), mask, value)

        self.f.if_else(self._plain(mask), lambda: start.store(value), partly)

    def _run(self, start: Value, data: Value) -> Value:
        return start.gep(self.f.integers(range(data.lanes)), data.element)

    def _plain(self, mask: Value) -> Value:
        """Emit the test of whether to use an instruction without a mask."""
        if mask.known is not None:
            return self.f.integer(mask.known, "i1")
        if mask.lanes == 1:
            return mask
        return self.f.integer(0, "i1") if self.cpu.cheap_masks else every_lane(mask)

    def each_lane(self, where: Value | IndexedAddress, mask: Value, lanes: int) -> list[Value]:
        """Return each lane's pointer, which is to a slot on the stack if the lane is masked off."""
        if not mask.known:
            where = mask.select(pointers(where), self.f.alloca("i64"))
        return [lane_address(where, lane) for lane in range(lanes)]

    def _gather(
        self, where: Value | IndexedAddress, element: str, mask: Value, other: Value
    ) -> Value:
        f, addresses = self.f, pointers(where)
        if addresses.lanes == 1:
            value = self.load_run(addresses, any_lane(mask), f.zero(element))
            return mask.select(value, other)
        if masked.has_gather(self.cpu, element) and not (mask.known and self.cpu.slow_gathers):
            base, offsets = (f.zero("ptr"), where) if isinstance(where, Value) else where[:2]
            return masked.gather(self.cpu, base, offsets, mask, other)
        value = Value(f, "poison", element, addresses.lanes)
        for lane, pointer in enumerate(self.each_lane(where, mask, addresses.lanes)):
            insert = f"insertelement {value}, {pointer.load(element)}, i32 {lane}"
            value = f.emit(element, value.lanes, insert)
        return mask.select(value, other)

    def _scatter(self, where: Value | IndexedAddress, mask: Value, value: Value) -> None:
        addresses, mask, value = splat_together(pointers(where), mask, value)
        if addresses.lanes == 1:
            self.store_run(addresses, mask, value)
        elif masked.has_scatter(self.cpu, value.element) and not (
            mask.known and self.cpu.slow_gathers
        ):
            masked.scatter(self.cpu, addresses, mask, value)
        else:
            for lane, pointer in enumerate(self.each_lane(where, mask, addresses.lanes)):
                pointer.store(value.extract(lane))

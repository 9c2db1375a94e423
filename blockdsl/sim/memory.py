"""Global memory, which is the host's own, and each thread's local (private) memory.

Data moves as arrays of bytes with a row for each access. `threads` gives each row's lane. No state
here grows with the size of an argument.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from blockdsl.errors import KernelFault, out_of_bounds, valid_offsets
from blockdsl.sim.arguments import Pointer
from blockdsl.sim.lanes import CHUNK, Array, Geometry, first, some
from blockdsl.sim.release_acquire import InterBlockRaces

# No host maps anything outside these addresses, so they fault even in an unchecked launch.
MAPPABLE = range(1 << 12, 1 << 56)
NEAR_NULL = 1 << 22  # an address below this is reported as a null pointer, not as a stray one


def round_up(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def rows_of(chunks: Array) -> Array:
    """View gathered chunks as one row of bytes each."""
    return chunks.view(np.uint8).reshape(len(chunks), chunks.itemsize)


def chunks_of(rows: Array) -> Array:
    """View rows of bytes as chunks, undoing `rows_of`."""
    return rows.view(CHUNK[rows.shape[1] * rows.itemsize])[:, 0]


def check_alignment(
    addresses: Array, size: int, threads: Array, geometry: Geometry, what: str
) -> None:
    low_bits = addresses & (size - 1)
    if some(low_bits):
        row = first(low_bits)
        raise KernelFault(
            f"misaligned {what}: address {int(addresses[row]):#x} is no multiple of {size}, "
            f"in {geometry.describe(threads[row])}"
        )


class GlobalAccess:
    """A checked access to global memory, which can now be read or written."""

    def __init__(self, memory: GlobalMemory, addresses: Array, low: int, high: int, size: int):
        interface = {"data": (low, False), "shape": (high - low,), "typestr": "|u1", "version": 3}
        self.memory = memory
        self.chunks = np.asarray(SimpleNamespace(__array_interface__=interface)).view(CHUNK[size])
        self.index = (addresses - low) >> (size.bit_length() - 1)

    def read(self) -> Array:
        return rows_of(self.chunks[self.index])

    def write(self, rows: Array) -> None:
        self.memory.version += 1
        self.chunks[self.index] = chunks_of(rows)


class GlobalMemory:
    """The allocations that a launch may access, and the bounds checks on them.

    `version` changes with every write, so that a spin loop that can never end is detected. `races`
    turns on race detection, within a block and between blocks.
    """

    def __init__(self, pointers: Sequence[Pointer], checked: bool, races: bool = False) -> None:
        self.pointers = list(pointers)
        self.checked = checked
        self.inter_block_races = InterBlockRaces() if races else None
        self.version = 0

    def holder(self, address: int) -> Pointer | None:
        """Return the widest allocation that contains `address`, if any."""
        holders = [pointer for pointer in self.pointers if pointer.low <= address < pointer.high]
        return max(holders, key=lambda p: (p.writable, p.high - p.low), default=None)

    def window(
        self,
        access: str,
        addresses: Array,
        size: int,
        origin: Pointer | None,
        threads: Array,
        geometry: Geometry,
    ) -> GlobalAccess:
        """Check a "load", "store" or "atomic" at int64 addresses that derive from `origin`."""
        check_alignment(addresses, size, threads, geometry, f"global {access}")
        low, high = int(addresses.min()), int(addresses.max()) + size
        allowed = [origin] if origin and origin.address and self.checked else self.pointers
        usable = [pointer for pointer in allowed if pointer.writable or access == "load"]
        if not any(pointer.low <= low and high <= pointer.high for pointer in usable):
            outside = ~_inside(addresses, size, usable)
            if not self.checked:
                mappable = (addresses >= MAPPABLE.start) & (addresses < MAPPABLE.stop)
                outside &= ~mappable | _inside(addresses, size, allowed)
            if some(outside):
                row = first(outside)
                raise _refusal(access, int(addresses[row]), size, allowed, threads[row], geometry)
        return GlobalAccess(self, addresses, low, high, size)


def _inside(addresses: Array, size: int, pointers: list[Pointer]) -> Array:
    inside = np.zeros(len(addresses), bool)
    for pointer in pointers:
        inside |= (addresses >= pointer.low) & (addresses <= pointer.high - size)
    return inside


def _refusal(
    access: str, address: int, size: int, pointers: list[Pointer], lane: int, geometry: Geometry
) -> KernelFault:
    if not pointers or (len(pointers) > 1 and 0 <= address < NEAR_NULL):
        return KernelFault(
            f"{access} out of bounds: address {address % (1 << 64):#x} is in no argument, "
            f"in {geometry.describe(lane)}"
        )
    nearest = min(pointers, key=lambda p: max(p.low - address, address + size - p.high))
    if nearest.low <= address <= nearest.high - size:
        return KernelFault(
            f"{access} to read-only memory: `{nearest.name}`, in {geometry.describe(lane)}"
        )
    item = nearest.itemsize
    extent = valid_offsets(nearest.address, nearest.low, nearest.high, item)
    offset = (address - nearest.address) // item
    if offset in extent:  # a vector access that starts inside and ends outside
        offset = extent.stop
    return out_of_bounds(access, nearest.name, offset, extent, geometry.program_id(lane), None)


class PrivateMemory:
    """Local memory: `size` bytes for each thread, undefined at first."""

    def __init__(self, geometry: Geometry, size: int) -> None:
        self.geometry = geometry
        self.size = size
        self.stride = round_up(size, max(CHUNK))
        self.data = np.zeros(geometry.size * self.stride, np.uint8)
        self.undefined = np.full(geometry.size * self.stride, 0xFF, np.uint8)

    def _index(self, addresses: Array, size: int, threads: Array) -> Array:
        check_alignment(addresses, size, threads, self.geometry, "local access")
        outside = (addresses < 0) | (addresses > self.size - size)
        if some(outside):
            row = first(outside)
            raise KernelFault(
                f"local access out of bounds: byte {addresses[row]} of {self.size}, "
                f"in {self.geometry.describe(threads[row])}"
            )
        index: Array = (threads * self.stride + addresses) // size
        return index

    def load(self, addresses: Array, size: int, threads: Array) -> tuple[Array, Array | None]:
        index = self._index(addresses, size, threads)
        undefined = rows_of(self.undefined.view(CHUNK[size])[index])
        return rows_of(self.data.view(CHUNK[size])[index]), undefined if some(undefined) else None

    def store(self, addresses: Array, rows: Array, undefined: Array | None, threads: Array) -> None:
        size = rows.shape[1]
        index = self._index(addresses, size, threads)
        self.data.view(CHUNK[size])[index] = chunks_of(rows)
        self.undefined.reshape(-1, size)[index] = 0 if undefined is None else undefined

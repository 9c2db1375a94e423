"""From a launch's arguments to the array of pointers that a GPU driver reads its parameters by."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence

from blockdsl.backends.base import Argument, Buffer
from blockdsl.ir import dtypes, numerics
from blockdsl.ir.dtypes import DType

OPAQUE_BYTES = 128  # the size and alignment of a tensor map
_SLOT_BYTES = 8
_FLOAT_CODES = {dtypes.fp32: "f4x", dtypes.fp64: "d"}


class Parameters(threading.local):
    """The memory for one kernel's parameters. Each thread sees a copy of its own.

    A value takes a slot of 8 bytes. The driver reads as many bytes as the kernel declares, and
    every target is little-endian, so an integer of any width is written as 64 bits.
    """

    def __init__(self, types: Sequence[DType]) -> None:
        codes = [_FLOAT_CODES.get(t, "q" if t.is_int_signed() else "Q") for t in types]
        self._types = types
        self._values = struct.Struct("<" + "".join(codes))
        self._narrow = [i for i, t in enumerate(types) if t.is_floating() and t not in _FLOAT_CODES]
        self._reserve(0)

    def _reserve(self, opaque: int) -> None:
        """Lay out `opaque` tensor maps, then the values; the driver takes the values first."""
        self._opaque_bytes = opaque * OPAQUE_BYTES
        size = self._opaque_bytes + self._values.size
        self._memory = ctypes.create_string_buffer(size + OPAQUE_BYTES)
        skip = -ctypes.addressof(self._memory) % OPAQUE_BYTES
        self._bytes = memoryview(self._memory).cast("B")[skip : skip + size]
        first = ctypes.addressof(self._memory) + skip
        middle = first + self._opaque_bytes
        places = [*range(middle, first + size, _SLOT_BYTES), *range(first, middle, OPAQUE_BYTES)]
        self._pointers = (ctypes.c_void_p * len(places))(*places)

    def pack(self, args: Sequence[Argument]) -> bytes:
        values = [arg.address if isinstance(arg, Buffer) else arg for arg in args]
        for index in self._narrow:
            values[index] = numerics.bits_of(values[index], self._types[index])
        try:
            return self._values.pack(*values)
        except OverflowError:  # `struct` refuses to round a large float to infinity
            pairs = zip(values, self._types)
            return self._values.pack(
                *(numerics.fit(v, t) if t is dtypes.fp32 else v for v, t in pairs)
            )

    def place(self, values: bytes, opaque: bytes) -> int:
        """Return the `void **` of packed values and tensor maps. It lasts until the next call."""
        if len(opaque) != self._opaque_bytes:
            self._reserve(len(opaque) // OPAQUE_BYTES)
        self._bytes[:] = opaque + values
        return ctypes.addressof(self._pointers)

"""`device_print` on the CPU: the kernel leaves the values in scratch memory, and calls Python."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from blockdsl.backends.print_lines import print_line
from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import Print
from blockdsl.ir.shapes import Shape


class PrintSite(NamedTuple):
    style: Print
    shape: Shape
    values: tuple[tuple[int, DType], ...]  # each one's offset in scratch memory, and its dtype


def printer(sites: Sequence[PrintSite]) -> Callable[[bytes], None]:
    """Return the function that the pool calls for a print. An exception in it ends the launch."""

    def write(words: bytes) -> None:
        site, scratch, *program = struct.unpack("5Q", words)
        style, shape, values = sites[site]
        lines = []
        for number, index in enumerate(np.ndindex(shape)):
            elements = []
            for offset, dtype in values:
                address = scratch + offset + number * dtype.itemsize
                elements.append((ctypes.string_at(address, dtype.itemsize), dtype))
            lines.append(print_line(style, program, index, elements))
        sys.stdout.write("".join(lines))

    return write

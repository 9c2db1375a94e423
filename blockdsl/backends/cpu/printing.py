"""PRINT: the kernel leaves the values in scratch memory, and calls back into Python."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blockdsl.backends.print_lines import print_line
from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import Print
from blockdsl.ir.shapes import Shape

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int32] * 3)


class PrintSite(NamedTuple):
    style: Print
    shape: Shape
    values: tuple[tuple[int, DType], ...]  # each one's offset in scratch memory, and its dtype


def printer(sites: Sequence[PrintSite]) -> Any:
    """The C function for `abi.Descriptor.PRINT`."""

    def write(site: int, scratch: int, *program: int) -> None:
        style, shape, values = sites[site]
        lines = []
        for number, index in enumerate(np.ndindex(shape)):
            elements = [
                (
                    ctypes.string_at(scratch + offset + number * dtype.itemsize, dtype.itemsize),
                    dtype,
                )
                for offset, dtype in values
            ]
            lines.append(print_line(style, program, index, elements))
        sys.stdout.write("".join(lines))

    return _CALLBACK(write)

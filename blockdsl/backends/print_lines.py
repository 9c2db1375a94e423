"""The text that a PRINT gives, for the back ends that format it in Python."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from blockdsl.ir.dtypes import DType
from blockdsl.ir.numerics import storage, to_scalar
from blockdsl.ir.ops import Print


def print_line(
    style: Print,
    program: Iterable[int],
    index: Sequence[int],
    values: Iterable[tuple[bytes, DType]],
) -> str:
    """Return the line for one element of each operand, given as its bytes in memory."""
    words = [f"pid ({', '.join(map(str, program))})"]
    words += [f"idx ({', '.join(map(str, index))})"] if len(index) else []
    words += [style.prefix] if style.prefix else []
    for data, dtype in values:
        if style.hex or dtype.is_ptr():
            words.append(f"0x{data[::-1].hex()}")
        else:
            number = to_scalar(np.frombuffer(data, storage(dtype)).reshape(()), dtype)
            words.append(f"{number:f}" if dtype.is_floating() else f"{number:d}")
    return " ".join(words) + "\n"

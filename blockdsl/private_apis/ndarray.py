"""Where NumPy's C structures hold an array's fields. Positions count 8-byte words.

NumPy's ABI fixes these within a major version, and its C macros read them in the same way.
"""

from __future__ import annotations

import enum

import numpy as np

_HEAD = object.__basicsize__ // 8
_IS_VERSION_1 = np.__version__.startswith("1.")

OWNS_DATA, WRITEABLE = 0x4, 0x400  # NPY_ARRAY_OWNDATA and NPY_ARRAY_WRITEABLE
# The position and the bits of the element size in a PyArray_Descr.
ITEMSIZE, ITEMSIZE_BITS = (_HEAD + 2, 32) if _IS_VERSION_1 else (_HEAD + 3, 64)


class Field(enum.IntEnum):
    """The members of PyArrayObject_fields. RANK and FLAGS have 32 bits."""

    DATA = _HEAD
    RANK = _HEAD + 1
    SHAPE = _HEAD + 2
    STRIDES = _HEAD + 3
    BASE = _HEAD + 4
    DTYPE = _HEAD + 5
    FLAGS = _HEAD + 6

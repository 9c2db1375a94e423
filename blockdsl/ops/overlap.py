"""Checks that writing to `out` overwrites no input that has yet to be read."""

from __future__ import annotations

import types
from typing import NamedTuple

import numpy as np

from blockdsl.ops.arrays import Array, Sizes, address_of, dtype_of, is_tensor
from blockdsl.ops.plans import Operand, Steps
from blockdsl.runtime.buffers import byte_bounds


class _Footprint(NamedTuple):
    """An array's layout in memory. Strides and bounds are in bytes, relative to its address."""

    shape: Sizes
    strides: Sizes
    itemsize: int
    low: int
    high: int

    @classmethod
    def of(cls, x: Operand) -> _Footprint:
        size = dtype_of(x).itemsize
        strides = tuple(stride * size if n > 1 else 0 for n, stride in zip(x.shape, x.strides))
        return cls(x.shape, strides, size, *byte_bounds(0, x.shape, strides, size))

    def at(self, address: int) -> Array:
        """Return a NumPy array of this layout at `address`, which may be a GPU's. Never read it."""
        interface = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.itemsize}"}
        described = types.SimpleNamespace(
            __array_interface__={"data": (address, True), **interface}
        )
        return np.asarray(described)


def check_output(out: Operand, whole: dict[str, Operand], in_place: dict[str, Operand]) -> Steps:
    """Yield a step that checks that `out` overlaps no input.

    As an exception, it may have exactly the same elements as one of `in_place`.
    """
    mine = _Footprint.of(out)
    if 0 not in out.shape and any(n > 1 and not step for n, step in zip(out.shape, out.strides)):
        raise ValueError("`out` is a broadcast view, so its elements overlap each other")
    inputs = [(name, x, _Footprint.of(x)) for name, x in (whole | in_place).items()]

    def check_addresses() -> None:
        array = out.kernel_argument
        if not is_tensor(array) and not getattr(array.flags, "writeable", True):
            raise ValueError("`out` is read-only")
        here = address_of(array)
        for name, x, theirs in inputs:
            there = address_of(x.kernel_argument)
            near = there + theirs.low < here + mine.high and here + mine.low < there + theirs.high
            if not near or (name in in_place and (there, theirs) == (here, mine)):
                continue
            if np.shares_memory(mine.at(here), theirs.at(there)):
                raise ValueError(
                    f"`out` overlaps `{name}`, which would be overwritten before it is read"
                )

    yield check_addresses

"""The register file of a batch: values, which of their bits are undefined, and pointer origins.

A value is an unsigned (or bool) array that is never changed in place, so registers can share one.
Its undefined bits are an array of the same type, or None when there are none. A pointer's origin is
the argument that it derives from, against which its accesses are checked.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.arguments import Pointer
from blockdsl.sim.lanes import Array, Geometry, Lanes, first, some

# The origin of an address that came from several pointers, or from one in an unusual way.
MIXED = Pointer(0, 0, 0)


@cache
def all_bits(dtype: np.dtype[Any]) -> Array:
    return ~np.zeros(1, dtype)


@cache
def no_bits(dtype: np.dtype[Any]) -> Array:
    return np.zeros(1, dtype)


def undefined_if_any(masks: Iterable[Array | None], dtype: np.dtype[Any]) -> Array | None:
    """Return a result's undefined bits: all of them, wherever any bit of an operand is."""
    lanes = None
    for mask in masks:
        if mask is not None:
            lanes = mask != 0 if lanes is None else lanes | (mask != 0)
    return None if lanes is None else np.where(lanes, all_bits(dtype), no_bits(dtype))


@dataclass
class RegisterPlan:
    """The registers that a decoder has allocated, by slot, with their initial values."""

    values: list[Array] = field(default_factory=list)
    undefined: list[Array | None] = field(default_factory=list)
    # Slots that are dead whenever a thread returns to the scheduler. A write to one need not
    # preserve the values of the threads that wait elsewhere.
    transient: set[int] = field(default_factory=set)

    def add(self, dtype: np.dtype[Any], constant: int | None = None) -> int:
        known = constant is not None
        self.values.append(np.array([constant], dtype) if known else all_bits(dtype))
        self.undefined.append(None if known else all_bits(dtype))
        return len(self.values) - 1


class Registers:
    def __init__(self, plan: RegisterPlan, geometry: Geometry) -> None:
        self.geometry = geometry
        self.transient = plan.transient
        self.values = plan.values.copy()
        self.undefined = plan.undefined.copy()
        self.origins: dict[int, Pointer] = {}

    def write(self, slot: int, value: Array, undefined: Array | None, lanes: Lanes) -> None:
        """Set a register in `lanes`. `value` covers the whole batch."""
        if not lanes.alone and slot not in self.transient:
            value = np.where(lanes.mask, value, self.values[slot])
            before = self.undefined[slot]
            if before is not None or undefined is not None:
                none = no_bits(value.dtype)
                undefined = np.where(
                    lanes.mask,
                    none if undefined is None else undefined,
                    none if before is None else before,
                )
        self.values[slot] = value
        self.undefined[slot] = undefined if undefined is None or some(undefined) else None

    def set_origin(self, slot: int, origin: Pointer | None, lanes: Lanes) -> None:
        """Record which argument, if any, a register will point into. Call it before `write`."""
        if not lanes.alone and slot not in self.transient and self.origins.get(slot) is not origin:
            before = self.undefined[slot]
            if before is None or some(~lanes.mask & (before == 0)):
                origin = MIXED
        if origin is None:
            self.origins.pop(slot, None)
        else:
            self.origins[slot] = origin

    def defined(self, slot: int, lanes: Lanes, use: str) -> Array:
        """Return a register's value, and fault if `use` would see undefined bits in `lanes`."""
        undefined = self.undefined[slot]
        if undefined is not None:
            self.refuse_undefined(lanes.pick(undefined), lanes.index, use)
        return self.values[slot]

    def refuse_undefined(self, undefined: Array | None, threads: Array, use: str) -> None:
        if undefined is not None and some(undefined):
            raise KernelFault(
                f"{use} is undefined, in {self.geometry.describe(threads[first(undefined)])}",
                "It depends on a register or on memory that nothing has written.",
            )

    def read_columns(self, slots: Sequence[int]) -> tuple[Array, Array | None]:
        """Return registers of one width as columns, a row for each lane, with undefined bits."""
        shape, dtype = (self.geometry.size, len(slots)), self.values[slots[0]].dtype
        values, undefined = np.empty(shape, dtype), None
        for column, slot in enumerate(slots):
            values[:, column] = self.values[slot]
            if (mask := self.undefined[slot]) is not None:
                undefined = np.zeros(shape, dtype) if undefined is None else undefined
                undefined[:, column] = mask
        return values, undefined

    def write_columns(
        self, slots: Sequence[int], values: Array, undefined: Array | None, lanes: Lanes
    ) -> None:
        """Write columns to registers, undoing `read_columns`."""
        for column, (slot, value) in enumerate(zip(slots, values.T.copy())):
            mask = None if undefined is None else undefined[:, column].copy()
            self.write(slot, value, mask, lanes)

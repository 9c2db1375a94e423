"""The interpreter's pointers, and its checked accesses to the arguments' own memory.

A pointer is an address with the position of the argument that it came from, so each lane is checked
against the right allocation however the pointer was made. One made from an integer has the position
-1, and is not checked.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from blockdsl.backends.base import Argument, Buffer
from blockdsl.errors import out_of_bounds, valid_offsets
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.numerics import Array, evaluate, storage
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp

_POINTER = np.dtype([("address", np.int64), ("position", np.int64)])
_UPDATES = {"add": Op.ADD, "max": Op.MAX, "min": Op.MIN, "and": Op.AND, "or": Op.OR, "xor": Op.XOR}


def pointers_to(addresses: ArrayLike, position: ArrayLike = -1) -> Array:
    pointers = np.empty(np.shape(addresses), _POINTER)
    pointers["address"], pointers["position"] = addresses, position
    return pointers


def element_size(access: UOp) -> int:
    return pointee(access.operand("pointer").dtype).itemsize


class Memory:
    """Gives access to the arguments' memory, with bounds checks.

    Each method takes an access's node and its active lanes, as flat arrays.
    """

    def __init__(self, params: Sequence[UOp], args: Sequence[Argument]) -> None:
        self.params, self.args = params, args
        self.program_id = (0, 0, 0)  # of the program that is running
        # The last limits are those of position -1: all of memory.
        limits = [(a.low, a.high) if isinstance(a, Buffer) else (0, 0) for a in args]
        self.low, self.high = np.array([*limits, (-(2**63), 2**63 - 1)], np.int64).T

    def addresses(self, node: UOp, pointers: Array) -> Array:
        """Return the int64 addresses of `pointers`, or raise if one is out of bounds."""
        size = element_size(node)
        addresses, positions = pointers["address"], pointers["position"]
        stray = (addresses < self.low[positions]) | (addresses > self.high[positions] - size)
        if stray.any():
            lane = stray.argmax()
            position = int(positions[lane])
            buffer, name = self.args[position], self.params[position].arg.name
            assert isinstance(buffer, Buffer)
            extent = valid_offsets(buffer.address, buffer.low, buffer.high, size)
            offset = (int(addresses[lane]) - buffer.address) // size
            access = node.op.name.lower()
            raise out_of_bounds(access, name, offset, extent, self.program_id, node.loc)
        return addresses

    def describe(self, node: UOp, pointer: Array) -> str:
        """Say where one lane points, in the user's terms."""
        address, position = int(pointer["address"]), int(pointer["position"])
        if position < 0:
            return f"address {address:#x}"
        buffer = self.args[position]
        assert isinstance(buffer, Buffer)
        offset = (address - buffer.address) // element_size(node)
        return f"offset {offset} of `{self.params[position].arg.name}`"

    def _window(self, node: UOp, pointers: Array) -> tuple[Array, Array]:
        """Return an array with an element at each byte in reach, and each lane's index in it."""
        dtype, addresses = pointee(node.operand("pointer").dtype), self.addresses(node, pointers)
        first = int(addresses.min())
        count = int(addresses.max()) - first + 1
        raw = (ctypes.c_char * (count + dtype.itemsize - 1)).from_address(first)
        element = storage(dtypes.u8 if dtype is dtypes.u1 else dtype)
        return np.ndarray((count,), element, raw, strides=(1,)), addresses - first  # type: ignore[arg-type]

    def load(self, node: UOp, pointers: Array) -> Array:
        window, lanes = self._window(node, pointers)
        holds_pointers = pointee(node.operand("pointer").dtype).is_ptr()
        return pointers_to(window[lanes]) if holds_pointers else window[lanes]

    def store(self, node: UOp, pointers: Array, values: Array) -> None:
        window, lanes = self._window(node, pointers)
        window[lanes] = values["address"] if node.operand("value").dtype.is_ptr() else values

    def atomic(self, node: UOp, pointers: Array, *operands: Array) -> Array:
        """Apply an atomic in rounds. Each round takes the first waiting lane of every address."""
        window, lanes = self._window(node, pointers)
        old, order = np.empty_like(operands[0]), np.argsort(lanes, kind="stable")
        _, starts, counts = np.unique(lanes[order], return_index=True, return_counts=True)
        for turn in range(counts.max()):
            starts, counts = starts[counts > turn], counts[counts > turn]
            now = order[starts + turn]
            old[now] = window[lanes[now]]
            if node.arg.kind != "load":
                window[lanes[now]] = _updated(node, old[now], *(x[now] for x in operands))
        return old


def _updated(node: UOp, old: Array, value: Array, compared: Array | None = None) -> Array:
    if node.arg.kind in _UPDATES:
        return evaluate(_UPDATES[node.arg.kind], node.dtype, node.dtype, [old, value], None)
    return np.where(old == compared, value, old) if node.arg.kind == "cas" else value

"""Finding accesses to one address whose order the kernel does not fix.

Programs run one after another here, but may run in any order or at once elsewhere. A program's run
is cut into *segments* at each releasing atomic. A release leaves, at its address, the set of
segments that the program has finished or has heard of; an acquire picks that set up. An earlier
access is ordered before the present one only if its segment is in the program's set.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blockdsl.backends.base import Buffer, Grid
from blockdsl.backends.interpreter.memory import Memory
from blockdsl.errors import KernelFault
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, UOp
from blockdsl.passes.address import written_params

_PAGE = 1024  # cells: the record is sparse, since an argument may be gigabytes long

# A cell has the latest event of each kind, and before it the latest of an earlier program.
_STORE, _LOAD, _UPDATE, _PEEK = 0, 2, 4, 6
_CONFLICTS = {
    _STORE: [_STORE, _LOAD, _LOAD + 1, _UPDATE, _UPDATE + 1, _PEEK, _PEEK + 1],
    _LOAD: [_STORE, _UPDATE, _UPDATE + 1],
    _UPDATE: [_STORE, _LOAD, _LOAD + 1],
    _PEEK: [_STORE],
}


class _Event(NamedTuple):
    node: UOp
    program_id: Grid
    segment: int


def _kind(node: UOp) -> int:
    if node.op is Op.ATOMIC:
        return _PEEK if node.arg.kind == "load" else _UPDATE
    return _STORE if node.op is Op.STORE else _PEEK if node.arg.volatile else _LOAD


def _bits(values: Array) -> Array:
    numbers = values["address"] if values.dtype.names else values
    return np.ascontiguousarray(numbers).view(f"u{numbers.itemsize}")


class Races:
    def __init__(self, program: Program, memory: Memory) -> None:
        self.memory = memory
        accesses = [node for node in all_effects(program.body) if node.op in Group.MEMORY]
        self.cell_bytes = min((pointee(x.src[0].dtype).itemsize for x in accesses), default=1)
        written = {program.params[position].arg.overlap for position in written_params(program)}
        self.watched = np.array([*(p.arg.overlap in written for p in program.params), True])
        self.pages: dict[int, Array] = {}
        self.events: list[_Event] = []  # a cell holds an event's position plus 1
        self.released: dict[int, int] = {}  # by address; a set of segments is an int's bits
        self.segment = self.heard = self.first_event = 0

    def start_program(self, program_id: Grid) -> None:
        self.segment, self.heard, self.first_event = self.segment + 1, 0, len(self.events) + 1

    def access(self, node: UOp, pointers: Array, values: Array) -> None:
        """Check and record the live lanes of an access that is about to happen."""
        addresses, kind = self.memory.addresses(node, pointers), _kind(node)
        if not self.watched[pointers["position"]].any():
            return
        matters = np.ones(len(pointers), bool)
        if kind == _STORE:
            self._check_lanes(node, pointers, _bits(values))
            # Whatever the order, a store of what is there already changes nothing.
            matters = _bits(self.memory.load(node, pointers)) != _bits(values)
        shared = node.op is Op.ATOMIC and node.arg.scope != "cta"
        ordering = node.arg.ordering if shared else "relaxed"
        if ordering in ("acquire", "acq_rel") or (node.op is Op.LOAD and kind == _PEEK):
            news = {self.released.get(address, 0) for address in addresses.tolist()}
            self.heard = functools.reduce(operator.or_, news, self.heard)
        self.events.append(_Event(node, self.memory.program_id, self.segment))
        for page, cells, lanes in self._cells(node, addresses):
            self._check_order(
                node, page[cells][:, _CONFLICTS[kind]] * matters[lanes, None], pointers[lanes]
            )
            latest = page[cells, kind]
            page[cells, kind + 1] = np.where(
                latest < self.first_event, latest, page[cells, kind + 1]
            )
            page[cells, kind] = len(self.events)
        if ordering in ("release", "acq_rel"):
            self._release(addresses)

    def _release(self, addresses: Array) -> None:
        self.heard |= 1 << self.segment
        self.segment += 1
        joined: dict[int, int] = {}  # most lanes share one old set, so they share the new one
        for address in addresses.tolist():
            old = self.released.get(address, 0)
            if old not in joined:
                joined[old] = old | self.heard
            self.released[address] = joined[old]

    def _cells(self, node: UOp, addresses: Array) -> Iterator[tuple[Array, Array, Array]]:
        """For each page in reach: the page, its cells that are accessed, and the lane of each."""
        width = pointee(node.src[0].dtype).itemsize // self.cell_bytes
        cells = (addresses[:, None] // self.cell_bytes + np.arange(width)).ravel()
        order = np.argsort(cells, kind="stable")
        numbers, starts = np.unique(cells[order] // _PAGE, return_index=True)
        for number, part in zip(numbers.tolist(), np.split(order, starts[1:])):
            if number not in self.pages:
                self.pages[number] = np.zeros((_PAGE, 8), np.int32)
            yield self.pages[number], cells[part] % _PAGE, part // width

    def _check_order(self, node: UOp, earlier: Array, pointers: Array) -> None:
        for number in np.unique(earlier[(earlier > 0) & (earlier < self.first_event)]).tolist():
            other = self.events[number - 1]
            if not self.heard >> other.segment & 1:
                place = self._place(node, pointers[(earlier == number).any(1)][0])
                quoted = other.node.loc.quote() if other.node.loc else []
                raise KernelFault(
                    f"race on {place}: this {node.op.name.lower()} in program "
                    f"{self.memory.program_id} is not ordered with the "
                    f"{other.node.op.name.lower()} in program {other.program_id} "
                    f"at {other.node.loc}",
                    "\n".join(line[2:] for line in quoted)
                    + "\nPrograms run in any order. Give each its own elements, or use atomics.",
                    node.loc,
                )

    def _check_lanes(self, node: UOp, pointers: Array, bits: Array) -> None:
        order = np.argsort(pointers["address"], kind="stable")
        clash = (np.diff(pointers["address"][order]) == 0) & (np.diff(bits[order]) != 0)
        if clash.any():
            place = self._place(node, pointers[order[clash.argmax()]])
            raise KernelFault(
                f"race on {place}: two lanes of program {self.memory.program_id} store "
                "different values to the same address",
                "Either may win. Mask all but one, reduce first, or use an atomic.",
                node.loc,
            )

    def _place(self, node: UOp, pointer: Array) -> str:
        address, position = int(pointer["address"]), int(pointer["position"])
        buffer = self.memory.args[position]
        if position < 0 or not isinstance(buffer, Buffer):
            return f"address {address:#x}"
        offset = (address - buffer.address) // pointee(node.src[0].dtype).itemsize
        return f"offset {offset} of `{self.memory.params[position].arg.name}`"

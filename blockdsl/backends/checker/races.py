"""Races between programs: accesses to one address whose order the kernel does not fix.

Programs run one at a time here, but may run in any order or at once elsewhere. A program's run is
cut into *segments* at each releasing atomic. A release leaves, at its address, the set of segments
that the program has finished or has heard of; an acquire picks that set up. An earlier access is
ordered before the present one only if its segment is in the program's set.

    program 0   store x        in segment 1
                release flag   leaves {1} at the flag
    program 1   load x         a race: it has heard of nothing
                acquire flag   hears of {1}
                load x         ordered
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blockdsl.backends.base import Grid
from blockdsl.backends.interpreter.memory import Memory, element_size
from blockdsl.errors import KernelFault
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, UOp

_PAGE = 1024  # cells: the record is sparse, since an argument may be gigabytes long
# For each kind of access, a cell has its latest event, and the latest by another program than that.
_LATEST, _RIVAL = 0, 1


class _Kind(enum.IntEnum):
    STORE = 0
    LOAD = 1
    UPDATE = 2  # an atomic that writes
    PEEK = 3  # an atomic or volatile load


def _both(*kinds: _Kind) -> list[tuple[int, int]]:
    return [(kind, which) for kind in kinds for which in (_LATEST, _RIVAL)]


# A reader need know only of the latest store: one that is not ordered with it has the same value.
_CONFLICTS: dict[_Kind, list[tuple[int, int]]] = {
    _Kind.STORE: _both(*_Kind),
    _Kind.LOAD: [(_Kind.STORE, _LATEST), *_both(_Kind.UPDATE)],
    _Kind.UPDATE: _both(_Kind.STORE, _Kind.LOAD),
    _Kind.PEEK: [(_Kind.STORE, _LATEST)],
}


class _Event(NamedTuple):
    node: UOp
    program_id: Grid
    segment: int


@dataclass
class _Progress:
    """Of a program that has started. It goes by the number of its first segment."""

    number: int
    segment: int
    heard: int = 0  # a set of segments is the bits of an int


def _kind(node: UOp) -> _Kind:
    if node.op is Op.ATOMIC:
        return _Kind.PEEK if node.arg.kind == "load" else _Kind.UPDATE
    if node.op is Op.STORE:
        return _Kind.STORE
    return _Kind.PEEK if node.arg.volatile else _Kind.LOAD


def _ordering(node: UOp) -> str:
    """As other programs see it. Kernels spin on a volatile load where they mean an acquire."""
    if node.op is Op.ATOMIC:
        return "relaxed" if node.arg.scope == "cta" else node.arg.ordering
    return "acquire" if _kind(node) is _Kind.PEEK else "relaxed"


class Races:
    """Memory is recorded in cells as wide as the kernel's narrowest access."""

    def __init__(self, program: Program, memory: Memory) -> None:
        self.memory = memory
        accesses = [node for node in all_effects(program.body) if node.op in Group.MEMORY]
        self.cell_bytes = min(map(element_size, accesses), default=1)
        self.pages: dict[int, Array] = {}  # of events' numbers, by cell, kind, and latest or rival
        self.events: list[_Event] = []  # numbered from 1, so that 0 is none
        self.owners = np.zeros(1, np.int32)  # by an event's number, its program's; and spare room
        self.released: dict[int, int] = {}  # by address, the segments that were left there
        self.running: dict[Grid, _Progress] = {}
        self._segments = itertools.count(1)

    def start_program(self, program_id: Grid) -> None:
        segment = next(self._segments)
        self.running[program_id] = _Progress(segment, segment)

    def end_program(self, program_id: Grid) -> None:
        del self.running[program_id]

    def access(self, node: UOp, pointers: Array, matters: Array) -> None:
        """Record an access that is about to happen, and check those of its lanes that matter."""
        addresses, kind, ordering = pointers["address"], _kind(node), _ordering(node)
        own = self.running[self.memory.program_id]
        event = self._add_event(node, own)
        rows, columns = np.transpose(_CONFLICTS[kind])
        for page, cells, lanes in self._cells(node, addresses):
            earlier = page[cells[:, None], rows, columns]
            self._check_order(node, earlier * matters[lanes, None], pointers[lanes], own)
            rivals = cells[self.owners[page[cells, kind, _LATEST]] != own.number]
            page[rivals, kind, _RIVAL] = page[rivals, kind, _LATEST]
            page[cells, kind, _LATEST] = event
        # An acquire orders what follows it, and not its own access: that might have come first.
        if ordering in ("acquire", "acq_rel"):
            for news in {self.released.get(address, 0) for address in addresses.tolist()}:
                own.heard |= news
        if ordering in ("release", "acq_rel"):
            self._release(addresses, own)

    def _add_event(self, node: UOp, own: _Progress) -> int:
        self.events.append(_Event(node, self.memory.program_id, own.segment))
        number = len(self.events)
        if number == len(self.owners):
            self.owners = np.pad(self.owners, (0, number))
        self.owners[number] = own.number
        return number

    def _release(self, addresses: Array, own: _Progress) -> None:
        own.heard |= 1 << own.segment
        own.segment = next(self._segments)
        joined: dict[int, int] = {}  # most lanes share one old set, so they share the new one
        for address in addresses.tolist():
            old = self.released.get(address, 0)
            if old not in joined:
                joined[old] = old | own.heard
            self.released[address] = joined[old]

    def _cells(self, node: UOp, addresses: Array) -> Iterator[tuple[Array, Array, Array]]:
        """For each page in reach: the page, its cells that are accessed, and the lane of each."""
        width = element_size(node) // self.cell_bytes
        cells = (addresses[:, None] // self.cell_bytes + np.arange(width)).ravel()
        order = np.argsort(cells, kind="stable")
        numbers, starts = np.unique(cells[order] // _PAGE, return_index=True)
        for number, part in zip(numbers.tolist(), np.split(order, starts[1:])):
            if number not in self.pages:
                self.pages[number] = np.zeros((_PAGE, len(_Kind), 2), np.int32)
            yield self.pages[number], cells[part] % _PAGE, part // width

    def _check_order(self, node: UOp, earlier: Array, pointers: Array, own: _Progress) -> None:
        """`earlier` has a row for each of `pointers`: the events that conflict with it."""
        foreign = earlier[(earlier > 0) & (self.owners[earlier] != own.number)]
        for number in np.unique(foreign).tolist():
            other = self.events[number - 1]
            if not own.heard >> other.segment & 1:
                raise self._race(node, pointers[(earlier == number).any(1)][0], other)

    def _race(self, node: UOp, pointer: Array, other: _Event) -> KernelFault:
        quoted = other.node.loc.quote() if other.node.loc else []
        advice = [line.removeprefix("  ") for line in quoted]  # advice is indented by as much
        advice.append("Programs run in any order. Give each its own elements, or use atomics.")
        return KernelFault(
            f"race on {self.memory.describe(node, pointer)}: this {node.op.name.lower()} in "
            f"program {self.memory.program_id} is not ordered with the "
            f"{other.node.op.name.lower()} in program {other.program_id} at {other.node.loc}",
            "\n".join(advice),
            node.loc,
        )

"""Finds data races between programs: accesses to one address with no happens-before order.

Programs run one at a time here, but may run in any order or at once elsewhere. A program's run is
cut into *epochs* at each releasing atomic. A release publishes, at its address, the set of epochs
that the program has finished or has acquired, and an acquire adds that set to the program's own. An
earlier access happens before the present one only if its epoch is in the program's set.

    program 0   store x        in epoch 1
                release flag   publishes {1} at the flag
    program 1   load x         a race: its set is empty
                acquire flag   its set is {1}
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
_LATEST, _OTHER_PROGRAM = 0, 1


class _Kind(enum.IntEnum):
    STORE = 0
    LOAD = 1
    ATOMIC_WRITE = 2
    ATOMIC_LOAD = 3  # or a volatile one


def _both(*kinds: _Kind) -> list[tuple[int, int]]:
    return [(kind, which) for kind in kinds for which in (_LATEST, _OTHER_PROGRAM)]


# A reader need know only of the latest store: one that is not ordered with it has the same value.
_CONFLICTS: dict[_Kind, list[tuple[int, int]]] = {
    _Kind.STORE: _both(*_Kind),
    _Kind.LOAD: [(_Kind.STORE, _LATEST), *_both(_Kind.ATOMIC_WRITE)],
    _Kind.ATOMIC_WRITE: _both(_Kind.STORE, _Kind.LOAD),
    _Kind.ATOMIC_LOAD: [(_Kind.STORE, _LATEST)],
}


class _Event(NamedTuple):
    node: UOp
    program_id: Grid
    epoch: int


@dataclass
class _Clock:
    """The state of a program that has started. Its `number` is that of its first epoch."""

    number: int
    epoch: int
    ordered_after: int = 0  # the epochs that happen before this one, as the bits of an int


def _kind(node: UOp) -> _Kind:
    if node.op is Op.ATOMIC:
        return _Kind.ATOMIC_LOAD if node.arg.kind == "load" else _Kind.ATOMIC_WRITE
    if node.op is Op.STORE:
        return _Kind.STORE
    return _Kind.ATOMIC_LOAD if node.arg.volatile else _Kind.LOAD


def _ordering(node: UOp) -> str:
    """Return an access's memory ordering, as other programs see it.

    A volatile load counts as an acquire, since kernels spin on one where they mean that.
    """
    if node.op is Op.ATOMIC:
        return "relaxed" if node.arg.scope == "cta" else node.arg.ordering
    return "acquire" if _kind(node) is _Kind.ATOMIC_LOAD else "relaxed"


class Races:
    """Keeps shadow memory, in cells as wide as the kernel's narrowest access."""

    def __init__(self, program: Program, memory: Memory) -> None:
        self.memory = memory
        accesses = [node for node in all_effects(program.body) if node.op in Group.MEMORY]
        self.cell_bytes = min(map(element_size, accesses), default=1)
        # Each page has events' numbers, by cell, by kind, and by _LATEST or _OTHER_PROGRAM.
        self.pages: dict[int, Array] = {}
        self.events: list[_Event] = []  # numbered from 1, so that 0 is none
        self.owners = np.zeros(1, np.int32)  # each event's program, and spare room
        self.released: dict[int, int] = {}  # by address, the epochs that were released there
        self.running: dict[Grid, _Clock] = {}
        self._epochs = itertools.count(1)

    def start_program(self, program_id: Grid) -> None:
        epoch = next(self._epochs)
        self.running[program_id] = _Clock(epoch, epoch)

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
            displaced = cells[self.owners[page[cells, kind, _LATEST]] != own.number]
            page[displaced, kind, _OTHER_PROGRAM] = page[displaced, kind, _LATEST]
            page[cells, kind, _LATEST] = event
        # An acquire orders what follows it, and not its own access: that might have come first.
        if ordering in ("acquire", "acq_rel"):
            for released in {self.released.get(address, 0) for address in addresses.tolist()}:
                own.ordered_after |= released
        if ordering in ("release", "acq_rel"):
            self._release(addresses, own)

    def _add_event(self, node: UOp, own: _Clock) -> int:
        self.events.append(_Event(node, self.memory.program_id, own.epoch))
        number = len(self.events)
        if number == len(self.owners):
            self.owners = np.pad(self.owners, (0, number))
        self.owners[number] = own.number
        return number

    def _release(self, addresses: Array, own: _Clock) -> None:
        own.ordered_after |= 1 << own.epoch
        own.epoch = next(self._epochs)
        joined: dict[int, int] = {}  # most lanes share one old set, so they share the new one
        for address in addresses.tolist():
            old = self.released.get(address, 0)
            if old not in joined:
                joined[old] = old | own.ordered_after
            self.released[address] = joined[old]

    def _cells(self, node: UOp, addresses: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Yield each page in reach, with the cells that are accessed and the lane of each."""
        width = element_size(node) // self.cell_bytes
        cells = (addresses[:, None] // self.cell_bytes + np.arange(width)).ravel()
        order = np.argsort(cells, kind="stable")
        numbers, starts = np.unique(cells[order] // _PAGE, return_index=True)
        for number, part in zip(numbers.tolist(), np.split(order, starts[1:])):
            if number not in self.pages:
                self.pages[number] = np.zeros((_PAGE, len(_Kind), 2), np.int32)
            yield self.pages[number], cells[part] % _PAGE, part // width

    def _check_order(self, node: UOp, earlier: Array, pointers: Array, own: _Clock) -> None:
        """Raise if a conflicting event is unordered. `earlier` has a row for each pointer."""
        foreign = earlier[(earlier > 0) & (self.owners[earlier] != own.number)]
        for number in np.unique(foreign).tolist():
            other = self.events[number - 1]
            if not own.ordered_after >> other.epoch & 1:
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

"""Finds data races among the lanes of one program, which a GPU spreads over independent warps.

Lanes that store to one address must agree on the value. Even then they may lose an update:

    bl.store(bins + index, bl.load(bins + index) + 1)

Two lanes with one index both store 1 if they load together, and one stores 2 if it is late.
"""

from __future__ import annotations

import functools

import numpy as np

from blockdsl.backends.interpreter.memory import Memory
from blockdsl.errors import KernelFault
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import UOp

# Applied twice, these give another result than once. A maximum or an OR does not.
_ACCUMULATING = Group.LOOP | {Op.ADD, Op.SUB, Op.MUL, Op.FDIV, Op.MULACC, Op.XOR}


class LaneRaces:
    """Each method takes an access's node and its active lanes, before the access happens."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.repeated: dict[UOp, Array] = {}  # for a load, the addresses that several lanes read
        self._updated_loads = functools.cache(_updated_loads)

    def forget_loads(self) -> None:
        """Start afresh at a barrier or a program's start: no earlier load can see a later store."""
        self.repeated.clear()

    def load(self, node: UOp, pointers: Array) -> None:
        addresses = np.sort(pointers["address"])
        self.repeated[node] = addresses[1:][addresses[1:] == addresses[:-1]]

    def store(self, node: UOp, pointers: Array, bits: Array, changes: Array) -> None:
        """Check a store. `changes` says which lanes store something other than memory holds."""
        addresses = pointers["address"]
        order = np.argsort(addresses, kind="stable")
        repeats = addresses[order[1:]] == addresses[order[:-1]]
        lanes, twins = order[1:][repeats], order[:-1][repeats]
        if len(differing := lanes[bits[lanes] != bits[twins]]):
            raise KernelFault(
                f"race on {self.memory.describe(node, pointers[differing[0]])}: two lanes of "
                f"program {self.memory.program_id} store different values to the same address",
                "Either may win. Mask all but one, reduce first, or use an atomic.",
                node.loc,
            )
        if len(lanes := lanes[changes[lanes]]):
            self._check_update(node, pointers[lanes])

    def _check_update(self, store: UOp, pointers: Array) -> None:
        for load in self._updated_loads(store):
            lost = pointers[np.isin(pointers["address"], self.repeated.get(load, ()))]
            if len(lost):
                raise KernelFault(
                    f"race on {self.memory.describe(store, lost[0])}: two lanes of program "
                    f"{self.memory.program_id} update it from the load at {load.loc}, "
                    "so an update is lost",
                    "Use an atomic, or mask all but one. If one update is meant, put "
                    "`bl.debug_barrier()` after the load.",
                    store.loc,
                )


def _updated_loads(store: UOp) -> list[UOp]:
    """Return the loads whose values a store accumulates on, lane by lane.

    There are none if the lanes first combine their values, which is how correct code merges
    updates.
    """

    def inputs(node: UOp) -> tuple[UOp, ...]:
        return () if node.op in Group.MEMORY else node.src

    behind = toposort([store.operand("value")], inputs)
    if any(node.op in Group.REDUCE_SCAN or node.op in Group.DOT for node in behind):
        return []
    updates = [node for node in behind if node.op in _ACCUMULATING]
    return [node for node in toposort(updates, inputs) if node.op is Op.LOAD]

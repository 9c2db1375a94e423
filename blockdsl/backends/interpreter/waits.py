"""Detects spin-waits: tells a `while` loop that waits for another program from one that works.

    while atomic_add(flag, 0) == 0:     # the atomic's result is a control input of the loop
        spins += 1                      # this is not

A *control input* is a value that the loop carries or reads from memory, and that may change its
condition, an assertion, or memory that some loop's condition depends on. An iteration *repeats* if
all its control inputs are the same as in an earlier one.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from blockdsl.analysis.aliasing import (
    Allocations,
    allocations,
    may_overlap,
    params_behind,
    written_through,
)
from blockdsl.ir.declaration import GLOBAL
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import all_effects, incoming_values, toposort
from blockdsl.ir.uop import Region, UOp
from blockdsl.passes.dce import dependences

TIME_SLICE = 32  # iterations: a loop that polls yields this often, even if none repeats
LONGEST_PERIOD = 4096  # the iterations that a loop remembers


class ControlInputs(NamedTuple):
    """Lists the control inputs of one loop."""

    carried: list[int]  # positions among its arguments
    reads: frozenset[UOp]
    polls: bool  # whether another program may write what it reads


def find_control_inputs(body: Region) -> dict[UOp, ControlInputs]:
    """Return the `ControlInputs` of each WHILE. The graph must be active."""
    effects = list(all_effects(body))
    loops = [effect for effect in effects if effect.op is Op.WHILE]
    if not loops:
        return {}
    needs, incoming = dependences(body), incoming_values(body)

    def touched(access: UOp) -> Allocations:
        return allocations(params_behind(access.operands("pointer"), incoming))

    writes = {effect: touched(effect) for effect in effects if written_through(effect)}

    def writers(reads: Iterable[UOp]) -> set[UOp]:
        read = set(map(touched, reads))
        return {x for x, written in writes.items() for each in read if may_overlap(written, each)}

    deciding = {effect for effect in effects if effect.op in (Op.WHILE, Op.ASSERT)}
    while True:
        roots = [source for effect in deciding for source in needs.get(effect, effect.src)]
        behind = toposort(roots, lambda node: needs.get(node, node.src))
        if (found := writers(node for node in behind if GLOBAL in node.op.reads)) <= deciding:
            break
        deciding |= found
    control_inputs = {}
    for loop in loops:
        nodes = _slice(loop, deciding, needs)
        reads = frozenset(node for node in nodes if GLOBAL in node.op.reads)
        carried = [position for position, arg in enumerate(loop.body.args) if arg in nodes]
        control_inputs[loop] = ControlInputs(carried, reads, bool(writers(reads)))
    return control_inputs


def _slice(loop: UOp, deciding: set[UOp], needs: Mapping[UOp, Sequence[UOp]]) -> set[UOp]:
    """Return the values inside `loop` that its condition and its `deciding` effects depend on."""
    body, effects = loop.body, list(all_effects(loop.body))
    following = dict(zip(body.args, body.results))
    inside = {*effects, *body.args, *(x for e in effects for each in e.regions for x in each.args)}

    def follow(node: UOp) -> Sequence[UOp]:
        sources = [following[node]] if node in following else needs.get(node, node.src)
        return [x for x in sources if x in inside or not (x.is_effect or x.op is Op.ARG)]

    roots = [x for effect in effects if effect in deciding for x in follow(effect)]
    return inside.intersection(toposort([body.results[-1], *roots], follow))


class Wait:
    """Tracks one program's run of one WHILE."""

    def __init__(self, loop: UOp, control_inputs: ControlInputs) -> None:
        self.loop, self.control_inputs = loop, control_inputs
        self.period = 0  # how many iterations ago the latest state was last seen; 0 if never
        self.repeats = 0  # since anything in the launch last made progress
        self._iterations = self._seen = 0
        self._history: dict[int, int] = {}

    @property
    def is_stuck(self) -> bool:
        return 0 < self.period < self.repeats

    def observe(self, read: UOp, value: Array) -> None:
        if read in self.control_inputs.reads:
            self._seen = hash((self._seen, value.tobytes()))

    def end_iteration(self, carried: Sequence[Array]) -> bool:
        """Record what the next iteration starts from, and return whether to yield before it."""
        state = hash((self._seen, *(carried[at].tobytes() for at in self.control_inputs.carried)))
        self._seen, self._iterations = 0, self._iterations + 1
        self.period = self._iterations - self._history.get(state, self._iterations)
        self.repeats = self.repeats + 1 if self.period else 0
        if len(self._history) > LONGEST_PERIOD:
            self._history.clear()
        self._history[state] = self._iterations
        return self.period > 0 or (self.control_inputs.polls and self._iterations % TIME_SLICE == 0)

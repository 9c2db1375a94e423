"""Runs a kernel's regions and effects, for each program of a grid in turn.

A program runs to its end, unless it yields in a `while` loop that may wait for another program
(waits.py). The later programs then start, and those that wait are resumed round-robin. That is why
regions run as generators. If all of them only wait, the launch fails with a deadlock.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from blockdsl.backends.base import Argument, Buffer, Grid
from blockdsl.backends.interpreter.memory import Memory, pointers_to
from blockdsl.backends.interpreter.plan import ExecutionPlan
from blockdsl.backends.interpreter.values import Values, pure_values
from blockdsl.backends.interpreter.waits import Wait
from blockdsl.backends.print_lines import print_line
from blockdsl.errors import KernelFault, failed_assertion
from blockdsl.ir import numerics
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import Program, Region, UOp

Environment = dict[UOp, Any]  # one program's values
Running = Generator[None, None, Values]  # yields to let other programs run, and returns its results

# A rule is called with the machine and the values of the node's sources.
_launch_rules = Rules[Any]()


class _Started(NamedTuple):
    program_id: Grid
    coroutine: Iterator[None]
    waits: list[Wait]  # the `while` loops that it is in, outermost first


class Machine:
    """Runs one launch. The checker overrides `run_program`, `step` and `decide`."""

    def __init__(
        self, program: Program, plan: ExecutionPlan, grid: Grid, args: Sequence[Argument]
    ) -> None:
        self.program, self.plan, self.grid = program, plan, grid
        self.memory = Memory(program.params, args)
        self._waits: list[Wait] = []  # of the program that is running
        self._has_progressed = False  # in this round of the scheduler
        self._given: Environment = dict(plan.constants)
        for position, (param, arg) in enumerate(zip(program.params, args, strict=True)):
            if isinstance(arg, Buffer):
                self._given[param] = pointers_to(arg.address, position)
            else:
                self._given[param] = numerics.from_scalar(arg, param.dtype)

    def run(self) -> None:
        width, height, depth = self.grid
        ids = ((x, y, z) for z in range(depth) for y in range(height) for x in range(width))
        with np.errstate(all="ignore"):
            waiting = self._run_round(_Started(each, self.run_program(each), []) for each in ids)
            while waiting:
                if self._has_progressed:
                    for wait in (wait for started in waiting for wait in started.waits):
                        wait.repeats = 0
                elif all(any(wait.is_stuck for wait in started.waits) for started in waiting):
                    raise KernelFault(
                        f"deadlock: program {waiting[0].program_id} waits for ever",
                        "This loop only repeats, and every other program waits or has ended.",
                        next(wait.loop.loc for wait in waiting[0].waits if wait.is_stuck),
                    )
                self._has_progressed = False
                waiting = self._run_round(waiting)

    def _run_round(self, programs: Iterable[_Started]) -> list[_Started]:
        """Run each program until it ends or yields, and return those that have not ended."""
        waiting = []
        for started in programs:
            self.memory.program_id, self._waits = started.program_id, started.waits
            for _ in started.coroutine:
                waiting.append(started)
                break
        return waiting

    def run_program(self, program_id: Grid) -> Iterator[None]:
        yield from self._run_region(self.program.body, (), dict(self._given))

    def step(self, node: UOp, operands: Values) -> Any:
        """Return the value of any node but a loop or a branch."""
        value = None if node.is_effect else pure_values.apply(node, operands)
        return _launch_rules.apply(node, self, operands) if value is None else value

    def decide(self, scalar: Array) -> int:
        """Return the value of a condition or a trip count, which control flow is about to use."""
        return int(scalar)

    def _run_region(self, region: Region, args: Values, env: Environment) -> Running:
        env.update(zip(region.args, args))
        for node, sources, last_uses in self.plan.instructions[region]:
            operands = [env[source] for source in sources]
            if node.op is Op.IF:
                taken = node.regions[0 if self.decide(operands[0]) else 1]
                env[node] = yield from self._run_region(taken, (), env)
            elif node.op is Op.FOR:
                env[node] = yield from self._run_for(node, operands, env)
            elif node.op is Op.WHILE:
                env[node] = yield from self._run_while(node, operands, env)
            else:
                env[node] = self.step(node, operands)
                for wait in self._waits:
                    wait.observe(node, env[node])
            for dead in last_uses:
                del env[dead]
        return [env[result] for result in region.results]

    def _run_for(self, loop: UOp, operands: Values, env: Environment) -> Running:
        trip_count, carried = operands[0], operands[1:]
        for counter in range(
            self.decide(trip_count) % (1 << loop.operand("trip_count").dtype.bits)
        ):
            args = [np.asarray(counter).astype(trip_count.dtype), *carried]
            carried = yield from self._run_region(loop.body, args, env)
        return carried

    def _run_while(self, loop: UOp, carried: Values, env: Environment) -> Running:
        """Run a WHILE. An iteration is progress unless it, or one around it, repeats."""
        waits, wait = self._waits, Wait(loop, self.plan.control_inputs[loop])
        waits.append(wait)
        while True:
            *carried, again = yield from self._run_region(loop.body, carried, env)
            if not self.decide(again):
                waits.pop()
                self._has_progressed |= not any(outer.period for outer in waits)
                return carried
            yields = wait.end_iteration(carried)
            self._has_progressed |= not any(each.period for each in waits)
            if yields:
                yield


@_launch_rules.rule(Pat((Op.PROGRAM_ID, Op.NUM_PROGRAMS)))
def _grid(machine: Machine, values: Values, node: UOp) -> Array:
    sizes = machine.memory.program_id if node.op is Op.PROGRAM_ID else machine.grid
    return np.asarray(sizes[node.arg], np.int32)


@_launch_rules.rule(Pat(Group.MEMORY))
def _access(machine: Machine, values: Values, node: UOp) -> Array:
    pointers, mask, *data = values
    result = np.array(data[0]) if node.op is Op.LOAD else np.zeros_like(data[0])
    if mask.any():
        memory, live = machine.memory, pointers[mask]
        if node.op is Op.LOAD:
            result[mask] = memory.load(node, live)
        elif node.op is Op.STORE:
            memory.store(node, live, data[0][mask])
        else:
            result[mask] = memory.atomic(node, live, *(x[mask] for x in data))
    return result


@_launch_rules.rule(Pat(Op.ASSERT))
def _assert(machine: Machine, values: Values, node: UOp) -> None:
    if not values[0].all():
        raise failed_assertion(node.arg, machine.memory.program_id, node.loc)


@_launch_rules.rule(Pat(Op.PRINT))
def _print(machine: Machine, values: Values, node: UOp) -> None:
    for index in np.ndindex(node.src[0].shape if node.src else ()):
        cells = [
            (np.asarray(block[index]).tobytes(), x.dtype) for block, x in zip(values, node.src)
        ]
        print(print_line(node.arg, machine.memory.program_id, index, cells), end="")

"""Runs a program's regions and effects, for each program of a grid in turn."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from blockdsl.backends.base import Argument, Buffer, Grid
from blockdsl.backends.interpreter.memory import Memory, pointers_to
from blockdsl.backends.interpreter.values import Values, pure_values
from blockdsl.backends.print_lines import print_line
from blockdsl.errors import failed_assertion
from blockdsl.ir import numerics
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.traverse import Schedule
from blockdsl.ir.uop import Program, Region, UOp

# A rule is called with the machine and the values of the node's sources, less its regions.
steps = Rules[Any]()


class Machine:
    """One launch."""

    def __init__(
        self, program: Program, schedule: Schedule, grid: Grid, args: Sequence[Argument]
    ) -> None:
        self.program, self.schedule, self.grid = program, schedule, grid
        self.memory = Memory(program.params, args)
        self.values: dict[UOp, Any] = {
            param: pointers_to(arg.address, position)
            if isinstance(arg, Buffer)
            else numerics.from_scalar(arg, param.dtype)
            for position, (param, arg) in enumerate(zip(program.params, args, strict=True))
        }

    def run(self) -> None:
        with np.errstate(all="ignore"):
            for z, y in itertools.product(range(self.grid[2]), range(self.grid[1])):
                for x in range(self.grid[0]):
                    self.run_program((x, y, z))

    def run_program(self, program_id: Grid) -> None:
        self.memory.program_id = program_id
        self.run_region(self.program.body, ())

    def run_region(self, region: Region, args: Values) -> list[Array]:
        values = self.values
        values.update(zip(region.args, args))
        for node in self.schedule[region]:
            if not (node.op in (Op.PARAM, Op.CONST) and node in values):
                operands = [values[x] for x in node.src if x.op is not Op.REGION]
                values[node] = self.step(node, operands)
        return [values[result] for result in region.results]

    def step(self, node: UOp, operands: Values) -> Any:
        value = None if node.is_effect else pure_values.apply(node, operands)
        return steps.apply(node, self, operands) if value is None else value

    def is_true(self, condition: Array) -> bool:
        return bool(condition)


@steps.rule(Pat((Op.PROGRAM_ID, Op.NUM_PROGRAMS)))
def _grid(machine: Machine, values: Values, node: UOp) -> Array:
    sizes = machine.memory.program_id if node.op is Op.PROGRAM_ID else machine.grid
    return np.asarray(sizes[node.arg], np.int32)


@steps.rule(Pat(Group.MEMORY))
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


@steps.rule(Pat(Op.FOR))
def _for(machine: Machine, values: Values, node: UOp) -> Values:
    trips, *carried = values
    for counter in range(int(trips) % (1 << node.src[0].dtype.bits)):
        carried = machine.run_region(node.body, [np.asarray(counter).astype(trips.dtype), *carried])
    return carried


@steps.rule(Pat(Op.WHILE))
def _while(machine: Machine, values: Values, node: UOp) -> Values:
    while True:
        *values, again = machine.run_region(node.body, values)
        if not machine.is_true(again):
            return values


@steps.rule(Pat(Op.IF))
def _if(machine: Machine, values: Values, node: UOp) -> Values:
    return machine.run_region(node.regions[0 if machine.is_true(values[0]) else 1], ())


@steps.rule(Pat(Op.ASSERT))
def _assert(machine: Machine, values: Values, node: UOp) -> None:
    if not values[0].all():
        raise failed_assertion(node.arg, machine.memory.program_id, node.loc)


@steps.rule(Pat(Op.PRINT))
def _print(machine: Machine, values: Values, node: UOp) -> None:
    for index in np.ndindex(node.src[0].shape if node.src else ()):
        cells = [
            (np.asarray(block[index]).tobytes(), x.dtype) for block, x in zip(values, node.src)
        ]
        print(print_line(node.arg, machine.memory.program_id, index, cells), end="")

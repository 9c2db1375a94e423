"""The checker: the interpreter, with tests for bugs that may leave a kernel's result right.

races.py finds data races between programs, and lanes.py those within one. poison.py finds
overflowing offsets, division by zero and false hints.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from blockdsl.analysis.aliasing import written_params
from blockdsl.backends import interpreter
from blockdsl.backends.base import HOST, Argument, Device, Grid
from blockdsl.backends.checker.lanes import LaneRaces
from blockdsl.backends.checker.poison import PoisonTracker
from blockdsl.backends.checker.races import Races
from blockdsl.backends.device.binary import GpuBinary
from blockdsl.backends.device.driver import Driver
from blockdsl.backends.device.host_copies import HostCopies, can_run_on_copies
from blockdsl.backends.interpreter.machine import Machine
from blockdsl.backends.interpreter.plan import ExecutionPlan
from blockdsl.backends.interpreter.values import Values
from blockdsl.backends.options import Options
from blockdsl.errors import CompilationError, KernelFault
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.uop import Program, UOp
from blockdsl.passes.driver import Trace


class CheckingMachine(Machine):
    def __init__(
        self, program: Program, plan: ExecutionPlan, grid: Grid, args: Sequence[Argument]
    ) -> None:
        super().__init__(program, plan, grid, args)
        self.poison = PoisonTracker(self.memory)
        self.races = Races(program, self.memory)
        self.lane_races = LaneRaces(self.memory)
        # Only memory that may be written can have a race. The last entry is for position -1.
        written = {program.params[position].arg.overlap for position in written_params(program)}
        self.watched = np.array([*(param.arg.overlap in written for param in program.params), True])

    def run_program(self, program_id: Grid) -> Iterator[None]:
        self.races.start_program(program_id)
        self.lane_races.forget_loads()
        yield from super().run_program(program_id)
        self.races.end_program(program_id)

    def step(self, node: UOp, operands: Values) -> Any:
        if node.op is Op.RESULT:  # A tuple's member has its poison already.
            return super().step(node, operands)
        self.poison.use(node, operands)
        plain = [np.asarray(operand) for operand in operands]
        if node.op is Op.ASSUME and not plain[0].all():
            cause = f"the condition of `assume` is false in program {self.memory.program_id}"
            raise KernelFault(cause, "Mend it or remove it.", node.loc)
        if node.op is Op.BARRIER:
            self.lane_races.forget_loads()
        elif node.op in Group.MEMORY:
            pointers, mask, values = plain[:3]
            self._look_for_races(node, pointers[mask], values[mask])
        return self.poison.attach(node, operands, super().step(node, plain))

    def decide(self, scalar: Array) -> int:
        self.poison.decide(scalar)
        return super().decide(scalar)

    def _look_for_races(self, access: UOp, pointers: Array, values: Array) -> None:
        if not self.watched[pointers["position"]].any():
            return
        self.memory.addresses(access, pointers)  # An access out of bounds is reported first.
        matters = np.ones(len(pointers), bool)
        if access.op is Op.LOAD:
            self.lane_races.load(access, pointers)
        elif access.op is Op.STORE:
            # Whatever the order, a store of what is there already changes nothing.
            matters = _bits(self.memory.load(access, pointers)) != _bits(values)
            self.lane_races.store(access, pointers, _bits(values), matters)
        self.races.access(access, pointers, matters)


def _bits(values: Array) -> Array:
    """Return flat values of any type, pointers too, as unsigned integers."""
    numbers = values["address"] if values.dtype.names else values
    return np.ascontiguousarray(numbers).view(f"u{numbers.itemsize}")


class Checked(interpreter.Interpreted):
    def launch(self, grid: Grid, args: Sequence[Argument], device: Device) -> None:
        CheckingMachine(self.program, self.plan, grid, args).run()


def compile_program(program: Program, target: str, options: Options, trace: Trace) -> Checked:
    return Checked(interpreter.compile_program(program, target, options, trace).program)


def run_beside_simulator(
    binary: Checked, on_chip: GpuBinary, grid: Grid, args: Sequence[Argument]
) -> None:
    """Check a launch, and then simulate it on copies of its arrays.

    Only a chip's code says which thread holds which element, so races between threads show only
    there.
    """
    copies = HostCopies(args, HOST, None) if can_run_on_copies(binary.program, args) else None
    binary.launch(grid, args, HOST)
    if copies is not None:
        with contextlib.redirect_stdout(io.StringIO()):  # it has printed once already
            on_chip.simulate(grid, copies.args, races=True)


def run_on_device_arrays(
    binary: Checked, grid: Grid, args: Sequence[Argument], device: Device, driver: Driver
) -> None:
    """Copy the arrays to the host, check the launch there, and copy them back."""
    if not can_run_on_copies(binary.program, args):
        raise CompilationError(
            "the checker runs on the host, so it cannot follow a bare address into GPU memory",
            "Check this kernel on host arrays.",
            binary.program.location,
        )
    copies = HostCopies(args, device, driver)
    binary.launch(grid, copies.args, HOST)
    copies.upload()

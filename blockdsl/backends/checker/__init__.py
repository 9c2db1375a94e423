"""The interpreter, watching for what is wrong in a kernel even when its result looks right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockdsl.backends import interpreter
from blockdsl.backends.base import HOST, Argument, Device, Grid, Options
from blockdsl.backends.checker.doubts import Doubts
from blockdsl.backends.checker.races import Races
from blockdsl.backends.gpu_driver import Driver
from blockdsl.backends.host_copies import HostCopies, can_run_on_copies
from blockdsl.backends.interpreter.machine import Machine
from blockdsl.backends.interpreter.values import Values
from blockdsl.errors import CompilationError, KernelFault
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import Schedule
from blockdsl.ir.uop import Program, UOp
from blockdsl.passes.driver import Trace


class CheckingMachine(Machine):
    def __init__(
        self, program: Program, schedule: Schedule, grid: Grid, args: Sequence[Argument]
    ) -> None:
        super().__init__(program, schedule, grid, args)
        self.doubts, self.races = Doubts(), Races(program, self.memory)

    def run_program(self, program_id: Grid) -> None:
        self.doubts.program_id = program_id
        self.races.start_program(program_id)
        super().run_program(program_id)

    def step(self, node: UOp, operands: Values) -> Any:
        if node.is_effect:
            self.doubts.use(node, operands)
        if node.op in Group.CONTROL or node.op is Op.RESULT:
            return super().step(node, operands)  # values pass through with their doubts
        plain = [np.asarray(operand) for operand in operands]
        if node.op is Op.ASSUME and not plain[0].all():
            cause = f"the condition of `assume` is false in program {self.memory.program_id}"
            raise KernelFault(cause, "The compiler may rely on it: mend it or remove it.", node.loc)
        if node.op in Group.MEMORY and plain[1].any():
            self.races.access(node, plain[0][plain[1]], plain[2][plain[1]])
        return self.doubts.attach(node, operands, super().step(node, plain))

    def is_true(self, condition: Array) -> bool:
        self.doubts.decide(condition)
        return bool(condition)


class Checked(interpreter.Interpreted):
    def launch(self, grid: Grid, args: Sequence[Argument], device: Device) -> None:
        CheckingMachine(self.program, self.schedule, grid, args).run()


def compile_program(program: Program, target: str, options: Options, trace: Trace) -> Checked:
    return Checked(interpreter.compile_program(program, target, options, trace).program)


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

"""The interpreter, watching for what is wrong in a kernel even when its result looks right."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from blockdsl.backends import interpreter, staging
from blockdsl.backends.base import HOST, Argument, Device, Grid, Options
from blockdsl.backends.checker.doubts import Doubts
from blockdsl.backends.checker.races import Races
from blockdsl.backends.interpreter.machine import Machine
from blockdsl.backends.interpreter.values import Values
from blockdsl.errors import CompilationError, KernelFault
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import Schedule
from blockdsl.ir.uop import Program, UOp
from blockdsl.passes.driver import Trace
from blockdsl.passes.raw_pointers import makes_raw_pointers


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
    binary: Checked, grid: Grid, args: Sequence[Argument], gpu: ModuleType
) -> None:
    """Copy the arrays to the host, check the launch there, and copy them back."""
    buffers = staging.buffers_in(args)
    if makes_raw_pointers(binary.program) or not all(map(staging.has_known_size, buffers)):
        raise CompilationError(
            "the checker runs on the host, so it cannot follow a bare address into GPU memory",
            "Check this kernel on host arrays.",
            binary.program.location,
        )
    device = next(buffer.device for buffer in buffers if buffer.device.kind in ("cuda", "hip"))
    memory: list[Array] = []

    def allocate(size: int) -> int:
        memory.append(np.empty(size, np.uint8))
        return memory[-1].ctypes.data

    copies = staging.Copies(staging.spans(buffers), allocate, HOST)
    gpu.synchronize(device)
    for span, start in copies.places:
        gpu.DRIVER.download(start, span.start, len(span), device)
    binary.launch(grid, list(map(copies.substitute, args)), HOST)
    for span, start in copies.places:
        gpu.DRIVER.upload(span.start, start, len(span), device)

"""Runs a table of passes, and can dump, time and verify each."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from blockdsl.errors import KernelError
from blockdsl.ir.pattern import Rules
from blockdsl.ir.printer import format_program
from blockdsl.ir.uop import Program
from blockdsl.ir.verify import block_types, verify

Context = TypeVar("Context", contravariant=True)


@dataclasses.dataclass(frozen=True)
class Pass(Generic[Context]):
    """A function of a program and the back end's context (its chip, the launch options).

    `types` are the verifier's rules for the level that the pass leaves the program at.
    """

    run: Callable[[Program, Context], Program]
    types: Rules[bool] = block_types

    @property
    def name(self) -> str:
        return self.run.__name__


class Stage(NamedTuple):
    name: str
    seconds: float
    program: Program


@dataclasses.dataclass
class Trace:
    """What to do after each pass, and the record of the passes so far."""

    verify: bool = False
    dump: bool = False
    stages: list[Stage] = dataclasses.field(default_factory=list)
    start: float = dataclasses.field(default_factory=time.perf_counter)

    @classmethod
    def from_environment(cls) -> Trace:
        verify, dump = (os.environ.get(f"BLOCKDSL_{name}") == "1" for name in ("VERIFY", "DUMP"))
        return cls(verify, dump)

    def after(self, name: str) -> Program:
        """Return the program as the last pass of this name left it."""
        return {stage.name: stage.program for stage in self.stages}[name]

    def record(self, stage: Stage, types: Rules[bool] = block_types) -> None:
        self.stages.append(stage)
        if self.verify:
            verify(stage.program, types)
        if self.dump:
            heading = f"# after {stage.name} ({stage.seconds * 1e3:.2f} ms)"
            print(heading, format_program(stage.program), sep="\n", file=sys.stderr)


def run_passes(
    program: Program, passes: Iterable[Pass[Context]], context: Context, trace: Trace
) -> Program:
    """Run `passes` in order. An exception that is not about the user's code names its pass."""
    with program.graph.active():
        for step in passes:
            try:
                start = time.perf_counter()
                program = step.run(program, context)
                trace.record(Stage(step.name, time.perf_counter() - start, program), step.types)
            except KernelError:
                raise
            except Exception as error:
                error.add_note(f"This is a bug in blockdsl: pass {step.name}, on {program.name}.")
                raise
    return program

"""The pass manager: it runs a table of passes, and can dump, time and verify each."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from blockdsl.errors import KernelError
from blockdsl.ir.printer import format_program
from blockdsl.ir.uop import Program
from blockdsl.ir.verify import BLOCK, Level, verify

Context = TypeVar("Context", contravariant=True)


@dataclasses.dataclass(frozen=True)
class Pass(Generic[Context]):
    """A function of a program and the back end's context (its chip, the launch options).

    A pass that takes the program to another level names it. The verifier checks the output of that
    pass, and of those after it, against that level.
    """

    run: Callable[[Program, Context], Program]
    level: Level | None = None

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

    def record(self, stage: Stage, level: Level = BLOCK) -> None:
        self.stages.append(stage)
        if self.verify:
            verify(stage.program, level)
        if self.dump:
            heading = f"# after {stage.name} ({stage.seconds * 1e3:.2f} ms)"
            print(heading, format_program(stage.program), sep="\n", file=sys.stderr)


def run_passes(
    program: Program, passes: Iterable[Pass[Context]], context: Context, trace: Trace
) -> Program:
    """Run `passes` in order. An exception that is not about the user's code names its pass."""
    level = BLOCK
    with program.graph.active():
        for step in passes:
            try:
                start = time.perf_counter()
                program, level = step.run(program, context), step.level or level
                trace.record(Stage(step.name, time.perf_counter() - start, program), level)
            except KernelError:
                raise
            except Exception as error:
                error.add_note(f"This is a bug in blockdsl: pass {step.name}, on {program.name}.")
                raise
    return program

"""One specialisation of a kernel, taken from source to a back end's code."""

from __future__ import annotations

import dataclasses
import time
import types
from collections.abc import Callable
from functools import partial
from typing import Any

from blockdsl.backends.base import Binary, Listings
from blockdsl.backends.options import Options
from blockdsl.backends.target import Target
from blockdsl.errors import CompilationError
from blockdsl.forks import cached_property
from blockdsl.frontend.captures import Captures
from blockdsl.frontend.function import Function, build_program
from blockdsl.ir.printer import format_program, program_digest
from blockdsl.ir.uop import Program
from blockdsl.passes.driver import Stage, Trace
from blockdsl.passes.widening.floats import widen_float_arguments
from blockdsl.runtime import cache
from blockdsl.runtime.signature import Signature


class CompiledKernel:
    """What `kernel.compile` and a launch return.

    `asm` maps "uops" and the target's kinds of code to their text or bytes. `written` holds the
    names of the arguments that the kernel may write.
    """

    binary: Binary
    written_positions: frozenset[int]

    def __init__(
        self, program: Program, signature: Signature, target: Target, options: Options, trace: Trace
    ) -> None:
        """Compile block UOps whose parameters are `signature.params()`. They need no source."""
        self.name, self.target, self.options = program.name, target.name, options
        self.signature, self._target, self.captures = signature, target, Captures()
        recompile = partial(_recompile, program, signature, target, options)
        self.program = program = widen_float_arguments(signature.with_ones(program))
        trace.record(Stage("frontend", time.perf_counter() - trace.start, program))
        try:
            self._build(trace)
        except RecursionError:
            raise CompilationError("branches and loops are nested too deeply here") from None
        self.written = frozenset(signature.names[position] for position in self.written_positions)
        self.launched = False
        if not target.is_gpu and not target.is_interpreted:
            self.binary.recompile = recompile
        self.stages = [(stage.name, stage.seconds) for stage in trace.stages]
        dumps = {name: partial(self._dump, show) for name, show in self.binary.dumps().items()}
        self.asm = Listings(uops=lambda: format_program(program), **dumps, **self.binary.listings())

    def __repr__(self) -> str:
        return f"<kernel {self.name} compiled for {self.target}>"

    @property
    def metadata(self) -> types.SimpleNamespace:
        """The launch options, and on a GPU the `threads` and `shared` bytes of each program."""
        threads, shared = (
            getattr(self.binary, "threads", 1),
            getattr(self.binary, "shared_bytes", 0),
        )
        facts = {"name": self.name, "target": self.target, "threads": threads, "shared": shared}
        return types.SimpleNamespace(**facts, **vars(self.options))

    @cached_property
    def identity(self) -> str:
        """A string that is equal for kernels that have the same code."""
        return repr(
            (program_digest(self.program), self.target, self.options, self._target.toolchain())
        )

    def finish(self) -> None:
        """Do the work that only a launch on a device needs, and save it in the disk cache."""
        if self.binary.finish():
            self._save()

    def _build(self, trace: Trace) -> None:
        self._is_cached = not (self._target.is_interpreted or trace.verify or trace.dump)
        if self._is_cached and (kept := cache.load(self.identity)) is not None:
            self.binary, self.written_positions = kept
            return
        from blockdsl.analysis.aliasing import written_params  # a warm start loads no analysis

        self.binary = self._target.compile(self.program, self.options, trace)
        self.written_positions = written_params(self.program)
        self._save()

    def _dump(self, show: Callable[[Trace], str]) -> str:
        """Compile again to make a dump: neither a binary nor the disk cache keeps any UOps."""
        trace = Trace()
        self._target.compile(self.program, self.options, trace)
        return show(trace)

    def _save(self) -> None:
        if self._is_cached:
            cache.store(self.identity, (self.binary, self.written_positions))


def _recompile(
    program: Program, signature: Signature, target: Target, options: Options, **changes: Any
) -> Binary:
    options = dataclasses.replace(options, **changes)
    return CompiledKernel(program, signature, target, options, Trace.from_environment()).binary


def compile_function(
    function: Function, signature: Signature, target: Target, options: Options, trace: Trace
) -> CompiledKernel:
    """Run the front end on `function`, and compile its output."""
    arguments = signature.kernel_arguments
    program, captures = build_program(function, arguments, target, options.num_warps, options.modes)
    compiled = CompiledKernel(program, signature, target, options, trace)
    compiled.captures = captures
    return compiled

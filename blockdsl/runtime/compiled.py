"""One specialisation of a kernel, taken from source to a back end's code."""

from __future__ import annotations

import functools
import time
import types

from blockdsl.backends.base import Binary, Listings
from blockdsl.backends.options import Options
from blockdsl.errors import CompilationError
from blockdsl.forks import cached_property
from blockdsl.frontend.function import build_program
from blockdsl.ir.printer import format_program, program_digest
from blockdsl.passes.driver import Pass, Stage, Trace, run_passes
from blockdsl.passes.widening.floats import widen_float_arguments
from blockdsl.runtime import cache, targets
from blockdsl.runtime.specialize import Call


def _toolchain(target: str) -> str:
    """What the code depends on besides blockdsl: LLVM's version, and for `cpu` the host."""
    if target.startswith("sm_"):
        return ""
    import llvmlite.binding as llvm

    host = (llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features())
    return repr((llvm.llvm_version_info, host if target == "cpu" else None))


class CompiledKernel:
    """What `kernel.compile` and a launch return.

    `asm` maps "uops" and the target's kinds of code to their text or bytes. `written` holds the
    names of the arguments that the kernel may write.
    """

    binary: Binary
    written_positions: frozenset[int]

    def __init__(self, call: Call, target: str, options: Options, trace: Trace) -> None:
        self.name, self.target, self.options = call.function.__name__, target, options
        start = time.perf_counter()
        arguments = functools.partial(call.kernel_arguments, target)
        program, self.captures = build_program(
            call.function, arguments, target, options.num_warps, options.modes
        )
        self.program = program = widen_float_arguments(call.with_ones(program))
        trace.record(Stage("frontend", time.perf_counter() - start, program))
        try:
            self._build(trace)
        except RecursionError:
            raise CompilationError("branches and loops are nested too deeply here") from None
        self.written = frozenset(call.names[position] for position in self.written_positions)
        self.launched = False
        self.stages = [(stage.name, stage.seconds) for stage in trace.stages]
        self.asm = Listings(uops=lambda: format_program(program), **self.binary.listings())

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
        """Equal for kernels that have the same code."""
        return repr(
            (program_digest(self.program), self.target, self.options, _toolchain(self.target))
        )

    def finish(self) -> None:
        """Before the first launch on a device."""
        if self.binary.finish():
            self._save()

    def _build(self, trace: Trace) -> None:
        self._is_cached = self.target in targets.TARGETS and not (trace.verify or trace.dump)
        if self._is_cached and (kept := cache.load(self.identity)) is not None:
            self.binary, self.written_positions = kept
            return
        from blockdsl.analysis.addresses import written_params  # a warm start loads no analysis
        from blockdsl.passes.widening.offsets import widen_offsets

        program = run_passes(self.program, [Pass(widen_offsets)], None, trace)
        backend = targets.package(self.target)
        self.binary = backend.compile_program(program, self.target, self.options, trace)
        self.written_positions = written_params(self.program)
        self._save()

    def _save(self) -> None:
        if self._is_cached:
            cache.store(self.identity, (self.binary, self.written_positions))

"""Compiles the launches of some workloads with one compiler, and simulates one program of each.

    python -m benchmarks.capture COMPILER TARGET FOLDER [--no-simulate] WORKLOAD...

`python -m benchmarks static` runs this in a process of its own, since a library imports either
Triton or the drop-in. Each workload leaves FOLDER/WORKLOAD.json, with a `Capture` for each kernel.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.report import OURS
from benchmarks.workloads import cases, causes, library_calls
from benchmarks.workloads.hollow import hollow_case, zeros
from blockdsl import compat, sim
from blockdsl.backends.target import target_named
from blockdsl.errors import KernelFault

SETS = {"libraries": library_calls.CALLS, "causes": causes.LAUNCHES, "tuned": cases.GPU}


class Capture(NamedTuple):
    """One kernel's PTX or AMD assembly, or else the `problem` that kept it from compiling."""

    code: str = ""
    threads: int = 0
    shared_bytes: int = 0
    seconds: float = 0  # that it took to generate the code
    conflicts: int | None = None  # the bank conflicts of one program, if it was simulated
    passes: int | None = None  # of the banks, conflicts included
    problem: str = ""


Built = tuple[Capture, Callable[[], sim.Counters]]  # with what simulates one program


def _listing(target: str) -> str:
    return "ptx" if target.startswith("sm_") else "amdgcn"


def _built_by_blockdsl(kernel: Any, args: Any, meta: dict[str, Any], target: str) -> Built:
    def simulate() -> sim.Counters:
        call, _, _ = kernel._bind(args, meta)
        return built.binary.simulate((1, 1, 1), call.values)

    built = kernel.compile(*args, target=target, **meta)
    code = built.asm[_listing(target)]
    return Capture(code, built.binary.threads, built.binary.shared_bytes), simulate


def _built_by_triton(kernel: Any, args: Any, meta: dict[str, Any], target: str) -> Built:
    from benchmarks import triton_build

    built = triton_build.build(kernel, args, meta, target)
    shape = {"grid": 1, "threads": built.threads, "shared_bytes": built.shared_bytes}

    def simulate() -> sim.Counters:
        values = [x if isinstance(x, np.ndarray | int | float) else _array(x) for x in built.args]
        if not target.startswith("sm_"):
            return sim.run_amdgpu(built.asm["llir"], [*values, None, None], target=target, **shape)
        scratch = zeros(built.metadata.global_scratch_size + 1, np.uint8)
        return sim.run_ptx(built.asm["ptx"], [*values, scratch, None], **shape)

    return Capture(built.asm[_listing(target)], built.threads, built.shared_bytes), simulate


def _array(tensor: Any) -> Any:
    from benchmarks.interception import as_array

    return as_array(tensor)


def _with_conflicts(capture: Capture, counters: sim.Counters) -> Capture:
    total = counters.total
    widths = [(size, count) for (kind, size), count in total.widths.items() if "shared" in kind]
    passes = sum(count * max(1, size // 4) for size, count in widths) + total.bank_conflicts
    return capture._replace(conflicts=total.bank_conflicts, passes=passes)


class Capturer:
    """Captures launches for one compiler and target. `found` has those of the current workload."""

    def __init__(self, compiler: str, target: str, simulates: bool) -> None:
        self.is_ours, self.target, self.simulates = compiler == OURS, target, simulates
        self.found: dict[str, Capture] = {}

    def launched(self, kernel: Any, *args: Any, grid: Any = None, **meta: Any) -> None:
        """Capture a kernel's first launch. A compiler's refusal is a result, and is kept too."""
        name = kernel.fn.__name__.strip("_")
        if name in self.found:
            return
        meta.pop("warmup", None)
        build, start = _built_by_blockdsl if self.is_ours else _built_by_triton, time.process_time()
        try:
            capture, simulate = build(kernel, args, meta, self.target)
        except Exception as error:
            self.found[name] = Capture(problem=f"{type(error).__name__}: {error}")
            return
        self.found[name] = capture = capture._replace(seconds=time.process_time() - start)
        chip = target_named(self.target).chip
        if capture.shared_bytes > chip.shared_bytes or capture.threads > chip.max_threads:
            problem = f"it needs {capture.threads} threads and {capture.shared_bytes} shared bytes"
            self.found[name] = Capture(problem=problem)
        elif self.simulates:
            try:
                self.found[name] = _with_conflicts(capture, simulate())
            except KernelFault as fault:
                self.found[name] = capture._replace(problem=f"not simulated: {fault.cause}")

    def module(self, ours: Any) -> Any:
        """Return a module of workloads, or its copy with Triton's kernels."""
        if self.is_ours:
            return ours
        from benchmarks import triton_build

        if ours is cases:
            return triton_build.workloads()
        return triton_build.load_kernels(ours.__file__)

    def run(self, name: str) -> dict[str, Capture]:
        self.found = {}
        if name in library_calls.CALLS:
            library_calls.call(name)
        elif name in causes.LAUNCHES:
            args, meta = causes.LAUNCHES[name]
            self.launched(getattr(self.module(causes), name), *args, **meta)
        else:
            case = hollow_case(self.module(cases), name, self.target)
            self.launched(case.kernel, *case.args, **case.meta)
        return self.found


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("compiler", "target", "folder"):
        parser.add_argument(name)
    parser.add_argument("--no-simulate", action="store_true")
    parser.add_argument("names", nargs="+")
    options = parser.parse_args()
    capturer = Capturer(options.compiler, options.target, not options.no_simulate)
    if not capturer.is_ours:
        from triton.backends.nvidia.compiler import CUDABackend

        CUDABackend.make_cubin = lambda *args: b""  # machine_code.py assembles for both compilers
    if library_calls.CALLS.keys() & set(options.names):
        if capturer.is_ours:
            compat.install()
        from benchmarks import interception

        device = interception.DEVICE_NAMES.get(options.target, options.target)
        interception.pretend_device(target_named(options.target).chip, device)
        interception.intercept(lambda *args, **kwargs: capturer.launched(*args, **kwargs))
    args, meta = causes.LAUNCHES["flat_quotient"]
    # This launch, which no workload has, takes the costs of a process's first compilation.
    capturer.launched(capturer.module(causes).flat_quotient, *args[:-1], 16, **meta)
    for name in options.names:
        Path(options.folder, f"{name}.json").write_text(json.dumps(capturer.run(name)))


if __name__ == "__main__":
    main()

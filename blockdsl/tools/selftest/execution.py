"""Runs one check, in a worker process: on the interpreter, and then again and again on the device.

The interpreter is slow. Where programs are independent it runs only a few, and the device's many
programs get copies of their slabs in turn. One more slab lies past the last program's, and must
come back unchanged.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import blockdsl
from blockdsl.backends.base import HOST, Device
from blockdsl.backends.device.array import DeviceArray
from blockdsl.backends.target import VENDORS, gpu_driver, target_named
from blockdsl.errors import KernelFault
from blockdsl.runtime import routes
from blockdsl.runtime.compiled import CompiledKernel
from blockdsl.tools.demo import best_backend
from blockdsl.tools.isolation import CheckFailed, WorkerSpent, cores
from blockdsl.tools.selftest.checks import DISTINCT_SLABS, Check, Feature
from blockdsl.tools.selftest.features import features

Array = np.ndarray[Any, Any]

PROGRAMS_FOR_EACH_CORE = 4  # so that programs share a multiprocessor, and follow one another on it
REPEATS = 10
QUEUED_LAUNCHES = 3  # on a stream or in a graph


class Machine(NamedTuple):
    """Where the checks run, and at what size."""

    backend: str
    target: str
    name: str
    resident: int  # how many programs can surely run at once
    programs: int
    repeats: int


class Job(NamedTuple):
    feature: str
    check: int
    avoiding: bool = False  # whether to launch with the options that avoid the feature


class Unused(CheckFailed):
    """The kernel does not use the feature that it is there to check."""

    status = "unused"


def find_machine(backend: str | None, quick: bool) -> Machine:
    """Describe `backend`, or the best one present. A simulator always gets the quick size."""
    backend = backend or best_backend()[0]
    with blockdsl.use_backend(backend):
        target = routes.route_for(HOST).target.name
    name, units = "this processor" if backend == "cpu" else "simulated", max(cores(), 16)
    if backend in VENDORS:
        properties = gpu_driver(Device(backend)).properties(Device(backend))
        name, units = f"{properties['name']}, {target}", properties["multiprocessor_count"]
    if quick or backend.startswith("sim:"):
        return Machine(backend, target, name, min(units, DISTINCT_SLABS), DISTINCT_SLABS, 1)
    return Machine(backend, target, name, units, PROGRAMS_FOR_EACH_CORE * units, REPEATS)


@contextlib.contextmanager
def _printed(descriptor: int = 1) -> Iterator[list[str]]:
    """Collect the sorted lines that Python prints, or a driver's C code writes to `descriptor`."""
    lines: list[str] = []
    c_library = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
    with tempfile.TemporaryFile("a+") as file, contextlib.redirect_stdout(file):
        original = os.dup(descriptor)
        os.dup2(file.fileno(), descriptor)
        try:
            yield lines
        finally:
            c_library.fflush(None)
            os.dup2(original, descriptor)
            os.close(original)
        file.seek(0)
        lines += sorted(file.read().splitlines())


def _code(compiled: CompiledKernel) -> str:
    return str(compiled.asm["ptx" if "ptx" in compiled.asm else "llir"])


def confirm_use(feature: Feature, check: Check, args: Sequence[Any]) -> None:
    """Raise `Unused` unless the code for `args` has the feature's instructions."""
    code = _code(check.kernel.prepare(*args, **check.keywords))
    for wanted in (*feature.uses, *check.uses):
        if not re.search(wanted, code):
            raise Unused(f"nothing in its code matches `{wanted}`")
    if feature.avoided_by and not feature.uses:
        without = check.kernel.prepare(*args, **{**check.keywords, **feature.avoided_by})
        if _code(without) == code:
            raise Unused(f"{feature.option} leaves its code as it is")


def _compare(name: str, got: Array, expected: Array, tolerance: float) -> None:
    bits = f"u{got.itemsize}"  # NumPy is slow to compare narrow floats
    wrong = got.view(bits) != expected.view(bits)
    if not wrong.any():
        return
    ours, theirs = got[wrong], expected[wrong]  # 0 and -0 are both right
    wrong[wrong] = ~np.isclose(ours, theirs, tolerance, tolerance) if tolerance else ours != theirs
    if wrong.any():
        first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        raise CheckFailed(
            f"{wrong.sum()} of {wrong.size} values of `{name}` are wrong; the first, at "
            f"{list(first)}, is {got[first]} and not {expected[first]}"
        )


class _Run:
    """A check's inputs, and what the interpreter makes of them."""

    def __init__(self, machine: Machine, feature: Feature, check: Check) -> None:
        self.feature, self.check = feature, check
        self.programs = machine.resident if feature.submit == "cooperatively" else machine.programs
        self.device = Device(machine.backend) if machine.backend in VENDORS else None
        self.launches = QUEUED_LAUNCHES if feature.submit in ("on a stream", "in a graph") else 1
        interact = feature.prints or any(data.shared for data in check.arrays)
        distinct = self.programs if interact else DISTINCT_SLABS
        rng = np.random.default_rng(0)
        before = [data.draw(rng, distinct + 1) for data in check.arrays]
        after = [array.copy() for array in before]
        with blockdsl.use_backend("interpreter"), _printed() as self.lines:
            for _ in range(self.launches):
                check.kernel[distinct](*after, **check.keywords)
        if not self.lines and all(map(np.array_equal, before, after)):
            raise CheckFailed("the kernel does nothing on the interpreter")
        slabs = [*(program % distinct for program in range(self.programs)), distinct]
        self.inputs, self.expected = (
            [x if data.shared else x[slabs] for data, x in zip(check.arrays, arrays)]
            for arrays in (before, after)
        )

    def place(self, array: Array) -> Any:
        if self.device is None:
            return array.copy()
        return DeviceArray.from_host(gpu_driver(self.device), array, self.device)

    def fetch(self, array: Any) -> Array:
        return np.asarray(array if self.device is None else array.to_host())

    def submit(self, launch: Callable[[], object], args: Sequence[Any]) -> None:
        """Make the launches in the feature's way, and wait for them."""
        if self.device is None:
            launch()
            return
        device, driver = self.device, gpu_driver(self.device)
        if self.launches == 1:
            launch()
            driver.synchronize(device)
            return
        with driver.stream(device) as stream:
            if self.feature.submit == "on a stream":
                for _ in range(self.launches):
                    launch()
                if driver.last_launch[1] != stream:
                    raise CheckFailed("the launch went to another stream than the current one")
            else:
                gc.collect()  # freeing an array during a capture would spoil it
                with driver.capture(stream, device) as graph:
                    launch()
                driver.synchronize(device)
                if not all(map(np.array_equal, map(self.fetch, args), self.inputs)):
                    raise CheckFailed("the launch ran, and was not captured")
                for _ in range(self.launches):
                    graph.replay()
            driver.wait_for(stream, device)

    def repeat(self, repeats: int, options: dict[str, Any]) -> None:
        kernel, keywords = self.check.kernel, {**self.check.keywords, **options}
        args = [self.place(array) for array in self.inputs]
        compiled = kernel.prepare(*args, **keywords)
        if not options:
            confirm_use(self.feature, self.check, args)
        names = kernel.arg_names[: len(args)]
        written = [at for at, name in enumerate(names) if name in compiled.written]

        def launch() -> None:
            kernel[self.programs](*args, **keywords)

        if self.feature.submit == "in a graph":
            launch()  # HIP cannot load code during a capture
        fallbacks = getattr(compiled.binary, "fallback_launches", 0)
        for repeat in range(repeats):
            for at in written:
                args[at] = self.place(self.inputs[at])
            with _printed() as lines:
                self.submit(launch, args)
            if getattr(compiled.binary, "fallback_launches", 0) > fallbacks:
                raise Unused("no tensor map could be made, so the launch ran without TMA")
            try:
                for at in range(len(args)) if repeat == repeats - 1 else written:
                    got = self.fetch(args[at])
                    _compare(names[at], got, self.expected[at], self.check.tolerance)
                if lines != self.lines:
                    odd = min(set(lines) ^ set(self.lines), default="a repeated line")
                    raise CheckFailed(f"{len(lines)} lines for {len(self.lines)} differ in {odd!r}")
            except CheckFailed as failure:
                raise CheckFailed(f"launch {repeat + 1} of {repeats}: {failure}") from None

    def provoke(self, changes: Mapping[str, Any]) -> None:
        """Make a launch that must fault. A GPU's context does not survive it."""
        args = [self.place(array) for array in self.inputs]
        launch = self.check.kernel[1]
        try:
            with _printed(2):
                self.submit(lambda: launch(*args, **{**self.check.keywords, **changes}), args)
        except KernelFault:
            raise WorkerSpent from None
        raise CheckFailed("a launch that should have faulted did not")


def run_check(machine: Machine, job: Job) -> None:
    feature = features(machine.backend, target_named(machine.target))[job.feature]
    run = _Run(machine, feature, feature.checks[job.check])
    with blockdsl.use_backend(machine.backend):
        run.repeat(machine.repeats, dict(feature.avoided_by) if job.avoiding else {})
        if feature.faults_with:
            run.provoke(feature.faults_with)

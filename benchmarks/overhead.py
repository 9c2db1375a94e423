"""`python -m benchmarks overhead`: threads, launches, compile time, start-up and scaling.

Each figure is a ratio of two shortest times from this run. Whatever depends on a process's
environment or history is measured in a new process.
"""

import dataclasses
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import blockdsl
from benchmarks import timing
from benchmarks.report import choose, print_table
from benchmarks.workloads import cases, kernels
from benchmarks.workloads.hollow import hollow_case

ROOT = Path(__file__).parents[1]
GPU_TARGETS = ("sm_80", "sm_90a")
FIRST_RESULT = """
import blockdsl, numpy
from benchmarks.workloads.kernels import add
x, out = numpy.ones((2, 16), "float32")
add[(1,)](x, x, out, 16, BLOCK=16)
assert out[15] == 2
"""

Row = dict[str, str]


def row(what: str, first: float, second: float, goal: str, ratio: float | None = None) -> Row:
    scale, unit = next(u for u in ((1, "s"), (1e3, "ms"), (1e6, "us")) if u[0] * second > 0.1)
    return {
        "what": what,
        "times": f"{first * scale:.3g} / {second * scale:.3g} {unit}",
        "ratio": f"{ratio or first / second:.2f}",
        "goal": goal,
    }


def run_python(code: str, **environment: str) -> Any:
    """What `code` prints, read as JSON."""
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | environment))


def in_new_process(function: Callable[..., Any], *args: Any, **environment: str) -> Any:
    call = f"overhead.{function.__name__}(*{args!r})"
    code = f"import json; from benchmarks import overhead; print(json.dumps({call}))"
    return run_python(code, **environment)


def time_workloads(*names: str) -> dict[str, float]:
    chosen = {name: cases.CPU[name]() for name in names}
    for case in chosen.values():
        case.run()
        case.check()
    return timing.race({name: case.run for name, case in chosen.items()}, 3)


def threads(rounds: int) -> Iterator[Row]:
    names = "matmul", "attention"
    runs = [
        [in_new_process(time_workloads, *names, BLOCKDSL_NUM_THREADS=count) for count in "12"]
        for _ in range(rounds)
    ]
    for name in names:
        one, two = (min(run[name] for run in side) for side in zip(*runs))
        yield row(f"{name}: one thread / two", one, two, "1.8 or more")


def launch(rounds: int) -> Iterator[Row]:
    x, y, out = (np.full(16, value, np.float32) for value in (1, 2, 0))
    configs = [blockdsl.Config({"BLOCK": size}) for size in (16, 32)]
    tuned = blockdsl.autotune(configs, key=["n"], cache_results=False)(kernels.add)
    names = {"add": kernels.add, "tuned": tuned, "np": np, "x": x, "y": y, "out": out}
    names |= {"ops": blockdsl.ops, "a": np.full((4, 4), 0.75, "f"), "b": np.ones((4, 4), "f")}
    names["square"] = out.reshape(4, 4)
    launches = {
        "a cached launch on 16 elements": "add[(1,)](x, y, out, 16, BLOCK=16)",
        "the same with a grid function": "add[lambda args: (1,)](x, y, out, 16, BLOCK=16)",
        "the same through autotune": "tuned[(1,)](x, y, out, 16)",
        "ops.gemm of 4 x 4 matrices": "ops.gemm(a, b, out=square)",
    }
    peer = timeit.Timer("np.add(x, y, out=out)", globals=names)
    for position, (what, statement) in enumerate(launches.items()):
        timer, out[:] = timeit.Timer(statement, globals=names), 0
        timer.timeit(1)
        np.testing.assert_array_equal(out, 3)
        runs = [[each.timeit(500) / 500 for each in (timer, peer)] for _ in range(50 * rounds)]
        yield row(f"{what} / np.add", *map(min, zip(*runs)), "" if position else "4 or less")


def time_gpu_launches(rounds: int) -> list[tuple[str, float, float]]:
    from benchmarks.gpu_launch import measure

    return measure(rounds)


def gpu_launch(rounds: int) -> Iterator[Row]:
    for what, first, second in in_new_process(time_gpu_launches, rounds):
        yield row(what, first, second, "1 or less" if "Triton" in what else "3 or less")


def blockdsl_compile_times(target: str) -> list[tuple[float, float]]:
    """Seconds to PTX and to a cubin for each workload, after a compile that imports everything."""

    def clock(case: cases.Case) -> tuple[float, float]:
        start = time.perf_counter()
        asm = case.kernel.compile(*case.args, target=target, **case.meta).asm
        assert asm["ptx"]
        middle = time.perf_counter()
        assert asm["cubin"]
        return middle - start, time.perf_counter() - start

    clock(cases.SMALL["add"]())
    return [clock(hollow_case(cases, name, target)) for name in cases.GPU]


def triton_compile_times(target: str) -> list[tuple[float, float]]:
    from triton.backends.nvidia.compiler import CUDABackend

    from benchmarks import triton_build

    make_cubin, reached_ptx = CUDABackend.make_cubin, []

    def note_and_make_cubin(*args: Any) -> bytes:
        reached_ptx.append(time.perf_counter())
        return make_cubin(*args)

    def clock(case: cases.Case) -> tuple[float, float]:
        start = time.perf_counter()
        triton_build.build(case.kernel, case.args, case.meta, target)
        return reached_ptx.pop() - start, time.perf_counter() - start

    theirs = triton_build.workloads()
    with mock.patch.object(CUDABackend, "make_cubin", note_and_make_cubin):
        clock(theirs.SMALL["add"]())
        return [clock(hollow_case(theirs, name, target)) for name in cases.GPU]


def cold_compile(rounds: int) -> Iterator[Row]:
    """The times are totals; the ratio is the geometric mean over the workloads."""

    def cold(function: Callable[..., Any], target: str) -> Any:
        with tempfile.TemporaryDirectory() as empty:
            caches = {"BLOCKDSL_CACHE_DIR": empty, "TRITON_CACHE_DIR": empty}
            return in_new_process(function, target, **caches, TRITON_DEFAULT_FP_FUSION="1")

    for target in GPU_TARGETS:
        sides = triton_compile_times, blockdsl_compile_times
        theirs, ours = np.min([[cold(side, target) for side in sides] for _ in range(rounds)], 0)
        for stage, (name, goal) in enumerate([("PTX", "2 or more"), ("a cubin", "1.2 or more")]):
            mean = statistics.geometric_mean(theirs[:, stage] / ours[:, stage])
            totals = theirs[:, stage].sum(), ours[:, stage].sum()
            yield row(f"ten workloads to {name}, {target}: Triton / blockdsl", *totals, goal, mean)


def block_size(rounds: int) -> Iterator[Row]:
    def clock(block: int) -> float:
        case, fresh = cases.softmax(1, block - 3, np.float32), blockdsl.kernel(kernels.softmax.fn)
        with tempfile.TemporaryDirectory() as empty:
            with mock.patch.dict(os.environ, BLOCKDSL_CACHE_DIR=empty):
                start = time.perf_counter()
                fresh[case.grid](*case.args, **case.meta)
                elapsed = time.perf_counter() - start
            case.check()
        return elapsed

    runs = [[clock(262144), clock(256)] for _ in range(3 * rounds)]
    yield row("CPU compile of softmax: BLOCK 262144 / 256", *map(min, zip(*runs)), "2 or less")


def warm_start(rounds: int) -> Iterator[Row]:
    def clock(code: str, cache: str) -> float:
        timed = (
            f"import time; start = time.perf_counter()\n{code}\nprint(time.perf_counter() - start)"
        )
        return run_python(timed, BLOCKDSL_CACHE_DIR=cache, PYTHONDONTWRITEBYTECODE="")

    with tempfile.TemporaryDirectory() as cache:
        scripts = FIRST_RESULT, "import numpy"
        runs = [[clock(code, cache) for code in scripts] for _ in range(1 + 4 * rounds)]
    what = "import to first result, warm cache / import numpy"
    yield row(what, *map(min, zip(*runs[1:])), "3 or less")


def time_tenfold(name: str, rounds: int) -> tuple[float, float, float]:
    """Seconds for 1.3 GB and for a tenth of it, and the MiB that the larger launch allocated."""
    time_workloads(name)
    case = {
        "add": lambda: cases.add(4096 * 26000, np.float32, BLOCK=4096),
        "softmax": lambda: cases.softmax(160000, 1000, np.float32),
    }[name]()

    def tenth() -> None:
        case.kernel[case.grid[0] // 10](*case.args, **case.meta)

    tenth()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    times = timing.race({"all": case.run, "tenth": tenth}, 2 * rounds)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    assert not np.isnan(case.out.sum())
    return times["all"], times["tenth"], grown / (2**20 if sys.platform == "darwin" else 2**10)


def scaling(rounds: int) -> Iterator[Row]:
    for name in "add", "softmax":
        large, small, grown = in_new_process(time_tenfold, name, rounds)
        what = f"{name}: ten times the data, with {grown:.1f} MiB more memory"
        yield row(what, large, small, "12 or less")


def bounds_checks(rounds: int) -> Iterator[Row]:
    """The times are totals; the ratio is the geometric mean over the workloads."""
    pairs = []
    for make in cases.CPU.values():
        case = make()
        case.run()
        case.check()
        unchecked = dataclasses.replace(case, meta=case.meta | {"bounds_check": False})
        pairs.append(list(timing.race({"on": case.run, "off": unchecked.run}, rounds).values()))
    mean = statistics.geometric_mean(on / off for on, off in pairs)
    yield row("ten workloads: bounds checks on / off", *np.sum(pairs, 0), "1.05 or less", mean)


MEASURES = {
    measure.__name__: measure
    for measure in (
        threads,
        launch,
        gpu_launch,
        cold_compile,
        block_size,
        warm_start,
        scaling,
        bounds_checks,
    )
}


def main(names: list[str], rounds: int) -> None:
    names = choose(names, MEASURES)
    os.environ["BLOCKDSL_BACKEND"] = "cpu"
    print(f"{timing.machine()}\n", flush=True)
    print_table(each for name in names for each in MEASURES[name](rounds))

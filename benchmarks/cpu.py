"""`python -m benchmarks cpu`: the workloads on all cores, beside PyTorch, NumPy and torch.compile.

Every contender reads the same arrays, has its result checked, and then is timed by its shortest
call. The bandwidth ceiling is a parallel copy that touches as many bytes as the workload does, so
the caches help both alike.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import blockdsl
from benchmarks import ceilings, peers, timing
from benchmarks.report import OURS, Timing, Work, choose, print_timings
from benchmarks.workloads import cases, extra_cases


def contenders(case: cases.Case, with_compile: bool) -> dict[str, Callable[[], Any]]:
    name = case.kernel.__name__
    args, out = peers.tensors(case, "cpu")
    eager = getattr(peers.Torch, name)
    found = {OURS: case.run, "PyTorch": functools.partial(eager, *args, meta=case.meta)}
    if hasattr(peers.NumPy, name):
        found["NumPy"] = functools.partial(getattr(peers.NumPy, name), *case.args, meta=case.meta)
    if with_compile:
        compiled = torch.compile(eager, fullgraph=True, dynamic=False)
        found["torch.compile"] = functools.partial(compiled, *args, meta=case.meta)
    peers.check_results(case, out, found)
    return found


@functools.cache
def peak_flops() -> float:
    timing.settle()
    return ceilings.peak_flops(timing.cores())


def work_of(case: cases.Case) -> Work:
    if flops := ceilings.flops(case):
        return Work(flops, peak_flops(), "FLOP")
    moved = ceilings.bytes_moved(case)
    source, target = torch.from_numpy(np.ones((2, moved // 8), np.float32))
    return Work(moved, moved / timing.race({"copy": lambda: target.copy_(source)}, 2)["copy"], "B")


def measure(name: str, case: cases.Case, with_compile: bool, rounds: int) -> Timing:
    with blockdsl.use_backend("cpu"):
        return Timing(name, timing.race(contenders(case, with_compile), rounds), work_of(case))


def main(names: list[str], extra: bool, no_compile: bool, rounds: int) -> None:
    known = cases.CPU | extra_cases.CPU
    names = choose(names or list(extra_cases.CPU if extra else cases.CPU), known)
    timing.keep_freed_memory()
    print(f"{timing.machine()}; PyTorch {torch.__version__}, NumPy {np.__version__}\n", flush=True)
    timings = [measure(name, known[name](), not no_compile, rounds) for name in names]
    print_timings(timings)
    for each in timings:
        if each.name == "matmul":
            print(f"matmul against NumPy's BLAS: {each.speed_against('NumPy'):.2f}.")

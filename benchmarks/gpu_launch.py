"""The host's time for a cached launch on a GPU, on PyTorch tensors, beside `np.add` and Triton.

Without a GPU it runs through the stand-in driver. Once the results are checked, the stand-in's
calls are replaced by native ones that return at once, so the times leave out a real driver's own.
"""

import contextlib
import time
import timeit
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any
from unittest import mock

import numpy as np
import torch

import blockdsl
from benchmarks.workloads import kernels
from blockdsl.backends.base import Device
from blockdsl.backends.cpu.runtime import loader
from blockdsl.backends.llvm.machine import generic_object_code, llvm
from blockdsl.backends.nvidia.driver import DRIVER

SECONDS = 1.0  # for each figure and round
MATMUL = "matmul[(1,)]({}, 128, 128, 128, 128, 1, 128, 1, BM=128, BN=128, BK=64, num_warps=8)"
STATEMENTS = {
    "a cached GPU launch on three tensors": "add[(1,)](x, y, out, 16, BLOCK=16)",
    "the same with a grid function": "add[lambda args: (1,)](x, y, out, 16, BLOCK=16)",
    "the same through autotune": "tuned[(1,)](x, y, out, 16)",
    "the same through both": "tuned[lambda args: (1,)](x, y, out, 16)",
    "a 128 x 128 matmul, with any tensor maps": MATMUL.format("a, b, c"),
    "the same on other tensors each time": MATMUL.format("a, b, next(outputs)"),
}
IDLE_DRIVER = """
define i32 @succeed() { ret i32 0 }
define i32 @current(ptr %out) { store i64 CONTEXT, ptr %out  ret i32 0 }
"""


@contextlib.contextmanager
def idle_driver(device: Device) -> Iterator[None]:
    text = IDLE_DRIVER.replace("CONTEXT", str(DRIVER.context(device)))
    code = generic_object_code(text, llvm().get_process_triple())
    library = loader.load(code, "succeed", "current")

    def entry_point(name: str) -> int:
        return library["current" if name == DRIVER.calls.get_current else "succeed"]

    with mock.patch.object(DRIVER, "entry_point", entry_point):
        yield


def race(statement: str, names: dict[str, Any], wait: Callable[[], None], rounds: int) -> Any:
    """Return the shortest times of the statement and of `np.add`. Batches fit a driver's queue."""
    a, b, c = (np.ones(16, np.float32) for _ in range(3))
    peer = timeit.Timer("np.add(a, b, out=c)", globals={"np": np, "a": a, "b": b, "c": c})
    timer, runs = timeit.Timer(statement, globals=names), []
    timer.timeit(3)
    count = max(1, min(200, int(0.02 / timer.timeit(1))))
    end = time.perf_counter() + SECONDS * rounds
    while time.perf_counter() < end:
        runs.append((timer.timeit(count) / count, peer.timeit(200) / 200))
        wait()
    return tuple(map(min, zip(*runs)))


def measure(rounds: int) -> list[tuple[str, float, float]]:
    """Return what was timed, its seconds, and those of its peer."""
    with contextlib.ExitStack() as stack:
        if has_gpu := torch.cuda.is_available():
            wait = torch.cuda.synchronize

            def tensor(values: Any) -> Any:
                return torch.tensor(values).cuda()
        else:
            from tests.peers.launch.stand_in_cuda import MACHINE
            from tests.peers.launch.tensors import tensors_on

            hopper = Device("cuda", 1)
            tensor = stack.enter_context(tensors_on(MACHINE, hopper.ordinal))

            def wait() -> None:
                DRIVER.synchronize(hopper)

        x, y, out = (tensor(np.full(16, value, np.float32)) for value in (1, 2, 0))
        configs = [blockdsl.Config({"BLOCK": size}) for size in (16, 32)]
        tuned = blockdsl.autotune(configs, ["n"], warmup=1, rep=1, cache_results=False)(kernels.add)
        a, b, c, d = (tensor(np.ones((128, 128), np.float16)) for _ in range(4))
        names = {"add": kernels.add, "tuned": tuned, "x": x, "y": y, "out": out}
        names |= {"matmul": kernels.matmul, "a": a, "b": b, "c": c, "outputs": cycle((c, d))}
        for statement in STATEMENTS.values():
            timeit.timeit(statement, globals=names, number=3)
        wait()
        assert out.tolist() == [3] * 16 and (c == 128).all() and (d == 128).all()
        if not has_gpu:
            stack.enter_context(idle_driver(hopper))
            for launcher in kernels.add, tuned, kernels.matmul:
                launcher._fast.guard_sets.clear()
        found = [
            (f"{what} / np.add", *race(statement, names, wait, rounds))
            for what, statement in STATEMENTS.items()
        ]
        if has_gpu:
            from benchmarks import triton_build

            names["add"] = triton_build.workloads().SMALL["add"]().kernel
            theirs, _ = race(next(iter(STATEMENTS.values())), names, wait, rounds)
            found.append(("the first of these: blockdsl / Triton", found[0][1], theirs))
        return found

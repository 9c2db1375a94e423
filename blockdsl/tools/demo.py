"""Runs three kernels on the best device present, checks and times them against NumPy, shows PTX."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

import blockdsl
from blockdsl.backends.base import HOST, Device
from blockdsl.backends.target import VENDORS
from blockdsl.runtime import routes, timing
from blockdsl.runtime.scratch import Place
from blockdsl.runtime.trial import Trial
from blockdsl.tools import demo_kernels as kernels

Array = np.ndarray[Any, Any]
TOLERANCE = 4e-3  # of the largest value: a GPU multiplies float32 matrices as tf32
HEADS, DIM = 8, 64
WARMUP_MS, MEASURE_MS = 150, 200  # the other library's idle threads spin for 100 ms
PTX_LINES = 36


class Example(NamedTuple):
    kernel: blockdsl.Kernel
    shape: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    out: Array
    with_numpy: Callable[[], Array]


def numpy_softmax(x: Array) -> Array:
    weights: Array = x - x.max(-1, keepdims=True)
    np.exp(weights, out=weights)
    weights /= weights.sum(-1, keepdims=True)
    return weights


def examples(size: int, on_gpu: bool) -> list[Example]:
    noise = np.random.default_rng(0).standard_normal
    a, b = noise((2, size, size), np.float32)
    q, k, v = noise((3, HEADS, size // 2, DIM), np.float32)
    square, heads = np.empty_like(a), np.empty_like(q)
    tile, step = (128, 32) if on_gpu else (min(size, 256), 128)
    return [
        Example(
            kernels.softmax,
            f"{size} x {size}",
            (a, square),
            {"grid": size, "WIDTH": size},
            square,
            lambda: numpy_softmax(a),
        ),
        Example(
            kernels.matmul,
            f"{size} x {size} x {size}",
            (a, b, square, size),
            {"grid": (size // tile, size // tile), "TILE": tile, "STEP": step, "num_stages": 2},
            square,
            lambda: a @ b,
        ),
        Example(
            kernels.attention,
            f"{HEADS} x {size // 2} x {DIM}",
            (q, k, v, heads, size // 2),
            {"grid": (size // 2 // 64, HEADS), "DIM": DIM, "TILE": 64, "num_stages": 2},
            heads,
            lambda: numpy_softmax(q * DIM**-0.5 @ k.swapaxes(1, 2)) @ v,
        ),
    ]


def best_backend() -> tuple[str, str]:
    """Return the first GPU's back end and target, or else the CPU's."""
    for kind in VENDORS:
        with contextlib.suppress(blockdsl.DeviceError):
            return kind, routes.device_target(Device(kind)).name
    return "cpu", "cpu"


def milliseconds(work: timing.Work, place: Place | None = None) -> float:
    times = timing.measure(work, lambda: None, place or Place(HOST), WARMUP_MS, MEASURE_MS)
    return statistics.median(times)


def check_and_time(example: Example) -> dict[str, str]:
    kernel, name = example.kernel, example.kernel.__name__
    example.out.fill(np.nan)
    kernel.run(*example.args, **example.keywords)
    expected = example.with_numpy()
    error = float(np.abs(example.out - expected).max() / np.abs(expected).max())
    if not error <= TOLERANCE:
        raise SystemExit(f"{name} is wrong: it differs from NumPy by {error:.1e} of the largest")
    with Trial(kernel, kernel, example.args, example.keywords).rehearsal() as rehearsal:
        ours = milliseconds(rehearsal.launch, rehearsal.place)
    theirs = milliseconds(example.with_numpy)
    return {
        "kernel": name,
        "float32": example.shape,
        "error": f"{error:.0e}",
        "blockdsl ms": f"{ours:.3f}",
        "NumPy ms": f"{theirs:.3f}",
        "speed": f"{theirs / ours:.2f}x",
    }


def main(size: int = 2048) -> None:
    """Run the demonstration. `size` is a power of two, 128 or more."""
    backend, target = best_backend()
    where = "the CPU, as no GPU was found" if backend == "cpu" else f"{backend} ({target})"
    print(f"Running on {where}. Each result is checked against NumPy's.\n", flush=True)
    chosen = examples(size, on_gpu=backend != "cpu")
    with blockdsl.use_backend(backend):
        print(tabulate(map(check_and_time, chosen), "keys", disable_numparse=True))
    chip = target if backend == "cuda" else "sm_90a"
    ptx = kernels.softmax.compile(*chosen[0].args, WIDTH=size, target=chip).asm["ptx"].splitlines()
    code = [line for line in ptx if line.strip() and not line.lstrip().startswith(".loc")]
    print(f"\nThe start of the same softmax compiled for {chip}, which takes no GPU:\n")
    print(*code[:PTX_LINES], f"... and {len(code[PTX_LINES:])} more lines", sep="\n")


if __name__ == "__main__":
    main()

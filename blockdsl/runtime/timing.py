"""Times a callable where its work runs: by the clock on the host, and by events on a GPU."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from blockdsl.backends.base import HOST, Device
from blockdsl.runtime.targets import DRIVERS, gpu_driver

if TYPE_CHECKING:
    from blockdsl.backends.gpu_driver import Driver

FLUSH_BYTES = 256 << 20  # as large as any GPU's last cache
MOST_REPEATS = 10_000

Work = Callable[[], object]


def run_and_locate(work: Work) -> tuple[Device, int]:
    """Run `work` once, and give the device and stream that it should be timed on.

    That is where it launched a kernel; failing that, PyTorch's GPU if one is in use; else the host.
    """

    def drivers() -> list[Driver]:
        return [sys.modules[name].DRIVER for name in DRIVERS.values() if name in sys.modules]

    for driver in drivers():
        driver.last_launch[0] = -1
    work()
    for driver in drivers():
        ordinal, stream = driver.last_launch
        if ordinal >= 0:
            return Device(driver.kind, ordinal), stream
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        device = Device("hip" if torch.version.hip else "cuda", torch.cuda.current_device())
        return device, gpu_driver(device).current_stream(device)
    return HOST, 0


def measure(
    work: Work, prepare: Work, device: Device, stream: int, warmup: float, budget: float
) -> list[float]:
    """Milliseconds for each of as many calls as fit in `budget`, after `warmup` of them.

    `prepare` runs untimed before each call. On a GPU each call also starts with an empty cache.
    """

    def on_host(repeats: int) -> list[float]:
        times = []
        for _ in range(repeats):
            prepare()
            start = time.perf_counter()
            work()
            times.append((time.perf_counter() - start) * 1e3)
        return times

    if device == HOST:
        return _fill_budget(on_host, warmup, budget)
    driver = gpu_driver(device)
    with driver.scratch(FLUSH_BYTES, device) as filler:

        def prepare_and_flush() -> None:
            prepare()
            driver.zero(filler, FLUSH_BYTES, stream, device)

        def on_gpu(repeats: int) -> list[float]:
            return driver.time(work, prepare_and_flush, repeats, stream, device)

        driver.synchronize(device)
        return _fill_budget(on_gpu, warmup, budget)


def _fill_budget(run: Callable[[int], list[float]], warmup: float, budget: float) -> list[float]:
    """Batches double in size, so that a wrong first estimate cannot overrun the time by much."""
    times: list[float] = []
    for allowed in warmup, budget:
        times, start, spent = [], time.perf_counter(), 0.0
        while not times or (spent < allowed and len(times) < MOST_REPEATS):
            affordable = int(len(times) * (allowed - spent) / spent) if times else 1
            times += run(max(1, min(len(times), affordable)))
            spent = (time.perf_counter() - start) * 1e3
    return times

"""Memory that tuning and timing need for a while, on the device where their work runs."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockdsl.backends.base import HOST, Device
from blockdsl.backends.target import gpu_driver
from blockdsl.runtime import pytorch

_MAP_NORESERVE = 0x4000  # Linux's; the `mmap` module names it only from Python 3.13


class Place(NamedTuple):
    """Where work runs. With a `tensor` of that GPU, memory comes from PyTorch's allocator."""

    device: Device
    stream: int = 0
    tensor: Any = None

    @contextlib.contextmanager
    def scratch(self, size: int, used: int | None = None) -> Iterator[int]:
        """Give the address of `size` bytes, or raise MemoryError. Only `used` will be touched."""
        if self.device == HOST:
            memory = _host_memory(size, size if used is None else used)
            yield memory.ctypes.data
            return
        driver = gpu_driver(self.device)
        if self.tensor is None:
            block = driver.scratch(size, self.device)
        else:
            block = pytorch.scratch(self.tensor, size)
        with block as address:  # PyTorch hands on a block while other streams may still use it
            driver.synchronize(self.device)
            try:
                yield address
            finally:
                driver.synchronize(self.device)

    @contextlib.contextmanager
    def mirrored(self, array: np.ndarray[Any, Any]) -> Iterator[int]:
        """Give the address of a host array here. Afterwards, the array has what was written."""
        if self.device == HOST:
            yield array.ctypes.data
            return
        driver = gpu_driver(self.device)
        with self.scratch(array.nbytes) as address:
            driver.upload(address, array.ctypes.data, array.nbytes, self.device)
            yield address
            driver.wait_for(self.stream, self.device)
            driver.download(array.ctypes.data, address, array.nbytes, self.device)

    def copy(self, target: int, source: int, size: int) -> None:
        if self.device == HOST:
            ctypes.memmove(target, source, size)
        else:
            gpu_driver(self.device).copy(target, source, size, self.stream, self.device)


def _host_memory(size: int, used: int) -> np.ndarray[Any, Any]:
    """Allocate only what is free, since Linux promises more and then ends the process."""
    if 2 * used > (free := free_host_bytes()):
        raise MemoryError(f"they need {used >> 20} MiB, and {int(free) >> 20} MiB are free")
    if 2 * used >= size or sys.platform != "linux":
        return np.empty(size, np.uint8)
    try:
        sparse = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except OSError as error:
        raise MemoryError(f"they need {size >> 20} MiB of addresses") from error
    with contextlib.suppress(OSError):  # a kernel that has no huge pages refuses the advice
        sparse.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(sparse, np.uint8)


def _figure(path: str, label: str) -> float:
    """Return the number after `label` in one of Linux's files, or infinity if it has none."""
    text = Path(path).read_text() if Path(path).exists() else ""
    found = re.search(rf"^{label}\s*(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else math.inf


def free_host_bytes() -> float:
    """Return what the machine, and the container around this process, can still give it."""
    free = 1024 * _figure("/proc/meminfo", "MemAvailable:")
    if (limit := _figure("/sys/fs/cgroup/memory.max", "")) < math.inf:
        free = min(free, max(0, limit - _figure("/sys/fs/cgroup/memory.stat", "anon ")))
    return free

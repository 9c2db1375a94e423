"""Copies of a launch's arrays in host memory, for the tools that run a kernel there."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from blockdsl.analysis.raw_pointers import makes_raw_pointers
from blockdsl.backends.base import HOST, Argument, Device
from blockdsl.backends.device import staging
from blockdsl.ir.numerics import Array
from blockdsl.ir.uop import Program

if TYPE_CHECKING:
    from blockdsl.backends.device.driver import Driver


def can_run_on_copies(program: Program, args: Sequence[Argument]) -> bool:
    """Return whether no bare address leads the kernel back to the original memory."""
    known = all(x.has_known_size for x in staging.buffers_in(args))
    return known and not makes_raw_pointers(program)


class HostCopies:
    """`args` are the copies, valid while this lives. `driver` is None for originals on the host."""

    def __init__(
        self, originals: Sequence[Argument], device: Device, driver: Driver | None
    ) -> None:
        self._device, self._driver = device, driver
        self._memory: list[Array] = []
        spans = staging.spans(staging.buffers_in(originals))
        self._copies = staging.Copies(spans, self._allocate, HOST)
        self.args = list(map(self._copies.substitute, originals))
        if driver is not None:
            driver.synchronize(device)
        for span, start in self._copies.places:
            if driver is None:
                ctypes.memmove(start, span.start, len(span))
            else:
                driver.download(start, span.start, len(span), device)

    def _allocate(self, size: int) -> int:
        self._memory.append(np.empty(size, np.uint8))
        return self._memory[-1].ctypes.data

    def upload(self) -> None:
        """Write the copies back to the GPU."""
        assert self._driver is not None
        for span, start in self._copies.places:
            self._driver.upload(span.start, start, len(span), self._device)

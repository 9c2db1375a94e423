"""A kernel for one AMD chip: its listings, and running it on the device or in the simulator."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from blockdsl.backends.amd import driver, link
from blockdsl.backends.amd.reports import HEADER_WORDS, Reports
from blockdsl.backends.base import Argument, Device, Grid
from blockdsl.backends.device.binary import GpuBinary

if TYPE_CHECKING:
    from blockdsl.sim import Counters


@dataclasses.dataclass
class AmdgpuBinary(GpuBinary):
    """With `reports`, `param_types` ends in the pointer to their buffer."""

    llir: str
    reports: Reports | None
    code_object: bytes | None = None  # once it has been asked for

    @property
    def code(self) -> str:
        return self.llir

    def listings(self) -> dict[str, Callable[[], str | bytes]]:
        amdgcn = functools.partial(link.assembly, self.llir, self.target, self.shared_bytes)
        return {"llir": lambda: self.llir, "amdgcn": amdgcn, "hsaco": self.image}

    def image(self) -> bytes:
        self.finish()
        assert self.code_object is not None
        return self.code_object

    def finish(self) -> bool:
        if self.code_object is not None:
            return False
        self.code_object = link.code_object(self.llir, self.target, self.shared_bytes)
        return True

    def launch(self, grid: Grid, args: Sequence[Argument], device: Device) -> None:
        if self.reports is None:
            driver.DRIVER.launch(self, grid, args, device)
            return
        hip, buffer = driver.DRIVER, np.zeros(self.reports.words(), np.uint32)
        with hip.scratch(buffer.nbytes, device) as address:
            hip.upload(address, buffer.ctypes.data, buffer[:HEADER_WORDS].nbytes, device)
            hip.launch(self, grid, [*args, address], device)
            hip.synchronize(device)
            hip.download(buffer.ctypes.data, address, buffer[:HEADER_WORDS].nbytes, device)
            written = buffer[: self.reports.used(buffer)]
            hip.download(buffer.ctypes.data, address, written.nbytes, device)
        self.reports.deliver(buffer)

    def simulate(self, grid: Grid, args: Sequence[Argument], races: bool = False) -> Counters:
        from blockdsl.sim import run_amdgpu

        passed = self.simulator_arguments(args)
        run = functools.partial(
            run_amdgpu,
            self.llir,
            target=self.target,
            grid=grid,
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            checked=not self.raw_pointers,
            races=races,
        )
        if self.reports is None:
            return run(passed)
        buffer = np.zeros(self.reports.words(), np.uint32)
        try:
            return run([*passed, buffer])
        finally:  # a failed assertion replaces any fault that came of the waves that it ended
            self.reports.deliver(buffer)

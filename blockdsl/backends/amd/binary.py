"""A kernel for one AMD chip: its listings, and running it on the device or in the simulator."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from blockdsl.backends.amd import driver, link
from blockdsl.backends.amd.reports import HEADER_WORDS, Reports
from blockdsl.backends.base import Argument, Buffer, Device, GpuBinary, Grid
from blockdsl.ir.dtypes import DType
from blockdsl.ir.numerics import bits_of

if TYPE_CHECKING:
    from blockdsl.sim import Counters
    from blockdsl.simt.context import Note


@dataclasses.dataclass
class AmdgpuBinary(GpuBinary):
    """With `reports`, `param_types` ends in the pointer to their buffer."""

    target: str
    llir: str
    entry: str
    name: str
    param_names: tuple[str, ...]
    param_types: tuple[DType, ...]
    threads: int
    shared_bytes: int
    reports: Reports | None
    checked: bool  # whether every pointer derives from an argument, so that it has bounds
    notes: tuple[Note, ...]
    code_object: bytes | None = None  # once it has been asked for

    def listings(self) -> dict[str, Callable[[], str | bytes]]:
        amdgcn = functools.partial(link.assembly, self.llir, self.target)
        return {"llir": lambda: self.llir, "amdgcn": amdgcn, "hsaco": self.hsaco}

    def hsaco(self) -> bytes:
        self.finish()
        assert self.code_object is not None
        return self.code_object

    def finish(self) -> bool:
        if self.code_object is not None:
            return False
        self.code_object = link.code_object(self.llir, self.target)
        return True

    def launch(self, grid: Grid, args: Sequence[Argument], device: Device) -> None:
        if self.reports is None:
            driver.DRIVER.launch(self, grid, args, device)
            return
        hip, buffer = driver.DRIVER, np.zeros(self.reports.words(), np.uint32)
        with hip.scratch(buffer.nbytes, device) as address:
            hip.upload(address, buffer.ctypes.data, 4 * HEADER_WORDS, device)
            driver.DRIVER.launch(self, grid, [*args, address], device)
            hip.synchronize(device)
            hip.download(buffer.ctypes.data, address, 4 * HEADER_WORDS, device)
            hip.download(buffer.ctypes.data, address, 4 * self.reports.used(buffer), device)
        self.reports.deliver(buffer)

    def simulate(self, grid: Grid, args: Sequence[Argument]) -> Counters:
        from blockdsl.sim import run_amdgpu  # a launch on a GPU never pays for this import

        passed = list(map(_for_simulator, args, self.param_names, self.param_types))
        run = functools.partial(
            run_amdgpu,
            self.llir,
            target=self.target,
            grid=grid,
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            checked=self.checked,
        )
        if self.reports is None:
            return run(passed)
        buffer = np.zeros(self.reports.words(), np.uint32)
        try:
            return run([*passed, buffer])
        finally:  # a failed assertion replaces any fault that came of the waves that it ended
            self.reports.deliver(buffer)


def _for_simulator(arg: Argument, name: str, dtype: DType) -> object:
    from blockdsl.sim import Pointer

    if isinstance(arg, Buffer):
        return Pointer(arg.address, arg.low, arg.high, name, arg.dtype.itemsize, arg.writable)
    return bits_of(arg, dtype).to_bytes(dtype.itemsize, "little")

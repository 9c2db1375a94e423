"""`triton.runtime.driver.active`: which device programs should put their tensors on."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from blockdsl.backends.base import Device
from blockdsl.backends.target import (
    CPU,
    VENDORS,
    Target,
    gpu_driver,
    target_names,
    target_running_on,
)
from blockdsl.language.target_info import GPUTarget

# Libraries size their blocks and grids by these. A CPU has no such limits, so they are generous.
_CPU_PROPERTIES = {"max_shared_mem": 256 << 10, "max_num_regs": 1 << 16, "warpSize": 1}

_RATES = ("sm_clock_rate", "mem_clock_rate", "mem_bus_width")
_HIP_ONLY = ("arch", "max_threads_per_sm", "cooperativeLaunch")


def target_for(described: GPUTarget) -> Target:
    """Return the target whose code runs on the device that Triton's `GPUTarget` describes."""
    if described.backend == CPU.kind:
        return CPU
    if described.backend in VENDORS and (
        found := target_running_on(described.backend, described.arch)
    ):
        return found
    raise ValueError(f"blockdsl has no target like {described}; it has {', '.join(target_names())}")


class GpuProperties(Mapping[str, Any]):
    """A GPU's properties under Triton's keys.

    Libraries read the limits at each launch, so those are stored. The driver is asked for the
    others only when they are read, since a query of a clock rate can take a millisecond.
    """

    def __init__(self, limits: dict[str, int], device: Device) -> None:
        self._known, self._device = dict[str, Any](limits), device
        self._keys = (*limits, *_RATES, *(_HIP_ONLY if device.kind == "hip" else ()))

    def __getitem__(self, key: str) -> Any:
        if key in self._keys and key not in self._known:
            self._known = gpu_driver(self._device).properties(self._device) | self._known
        return self._known[key]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return repr(dict(self))


def _target_of(properties: Any) -> GPUTarget:
    """Return the target of a GPU that PyTorch describes."""
    if sys.modules["torch"].version.hip:
        arch = properties.gcnArchName.partition(":")[0]
        return GPUTarget("hip", arch, properties.warp_size)
    return GPUTarget("cuda", 10 * properties.major + properties.minor, 32)


def _gpus() -> Any:
    """Return `torch.cuda` if the program uses PyTorch and PyTorch sees a GPU, or else None."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_available() else None


class Driver:
    """Triton's driver, for PyTorch's current GPU or else the CPU (where the simulator runs too)."""

    @property
    def utils(self) -> Driver:
        return self

    def get_current_device(self) -> int:
        return int(gpus.current_device()) if (gpus := _gpus()) else 0

    def get_current_stream(self, device: int | None = None) -> int:
        return int(gpus.current_stream(device).cuda_stream) if (gpus := _gpus()) else 0

    def get_current_target(self) -> GPUTarget:
        if (gpus := _gpus()) is None:
            return CPU.description
        return _target_of(gpus.get_device_properties(gpus.current_device()))

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", self.get_current_device()) if _gpus() else torch.device("cpu")

    def get_device_interface(self) -> Any:
        import torch

        return _gpus() or torch.cpu

    def get_benchmarker(self) -> Any:
        from blockdsl.testing import do_bench

        return do_bench

    def get_device_properties(self, device: Any = None) -> Mapping[str, Any]:
        """Return a device's properties. `max_shared_mem` is what blockdsl's code may use there."""
        if (gpus := _gpus()) is None:
            return {**_CPU_PROPERTIES, "multiprocessor_count": os.cpu_count() or 1}
        ordinal = device if isinstance(device, int) else getattr(device, "index", None)
        ordinal = gpus.current_device() if ordinal is None else ordinal
        properties = gpus.get_device_properties(ordinal)
        target = target_for(_target_of(properties))
        chip = target.chip
        assert chip is not None
        limits = {
            "max_shared_mem": chip.shared_bytes,
            "max_num_regs": properties.regs_per_multiprocessor,
            "warpSize": chip.wave_size,
            "multiprocessor_count": properties.multi_processor_count,
        }
        return GpuProperties(limits, Device(target.kind, ordinal))


active = Driver()

"""`triton.runtime.driver.active`: which device programs should put their tensors on."""

from __future__ import annotations

import os
import sys
from typing import Any

from blockdsl.language.target_info import Target
from blockdsl.runtime import targets

# Libraries size their blocks and grids by these. A CPU has no such limits, so they are generous.
_CPU_PROPERTIES = {"max_shared_mem": 256 << 10, "max_num_regs": 1 << 16, "warpSize": 1}


def target_name(target: Target) -> str:
    """blockdsl's name for a target."""
    for name in targets.TARGETS:
        known = Target.named(name)
        if (known.backend, known.arch) == (target.backend, target.arch):
            return name
    raise ValueError(f"blockdsl has no target like {target}; it has {', '.join(targets.TARGETS)}")


def _gpus() -> Any:
    """`torch.cuda`, if the program uses PyTorch and that sees a GPU."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_available() else None


class Driver:
    """The GPU that PyTorch is using, else the CPU (on which the simulator runs too)."""

    @property
    def utils(self) -> Driver:
        return self

    def get_current_device(self) -> int:
        return int(gpus.current_device()) if (gpus := _gpus()) else 0

    def get_current_stream(self, device: int | None = None) -> int:
        return int(gpus.current_stream(device).cuda_stream) if (gpus := _gpus()) else 0

    def get_current_target(self) -> Target:
        if (gpus := _gpus()) is None:
            return Target.named("cpu")
        device = gpus.get_device_properties(gpus.current_device())
        if sys.modules["torch"].version.hip:
            return Target.named(device.gcnArchName.partition(":")[0])
        return Target.named(f"sm_{device.major}{device.minor}")

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", self.get_current_device()) if _gpus() else torch.device("cpu")

    def get_device_interface(self) -> Any:
        import torch

        return _gpus() or torch.cpu

    def get_benchmarker(self) -> Any:
        from blockdsl.testing import do_bench

        return do_bench

    def get_device_properties(self, device: Any = None) -> dict[str, int]:
        if (gpus := _gpus()) is None:
            return {**_CPU_PROPERTIES, "multiprocessor_count": os.cpu_count() or 1}
        name = target_name(self.get_current_target())
        chip = targets.package(name).CHIPS[name]
        return {
            "max_shared_mem": chip.shared_bytes,
            "max_num_regs": gpus.get_device_properties(device).regs_per_multiprocessor,
            "warpSize": chip.wave_size,
            "multiprocessor_count": gpus.get_device_properties(device).multi_processor_count,
        }


active = Driver()

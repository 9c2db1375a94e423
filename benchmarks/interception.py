"""Hands a library's Triton launches to a function, and lets it believe that it has a GPU.

`triton` may be the real one or the drop-in. The changes last for the rest of the process.
"""

import pkgutil
import types
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)
import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from blockdsl.gpu.chip import Chip

PREFERRED = {"num_warps": 4, "num_stages": 3, "BK": 64, "BV": 64}  # among autotuning configs
# Libraries choose their configs by these.
DEVICE_NAMES = {"sm_80": "NVIDIA A100", "sm_90a": "NVIDIA H100", "sm_100a": "NVIDIA B200"}
MI300_CAPABILITY = 94


def as_array(value: Any) -> Any:
    """Return a tensor as a NumPy view of its whole storage, and anything else as it is."""
    if not torch.is_tensor(value):
        return value
    storage = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
    dtype, size = str(value.dtype).removeprefix("torch."), value.element_size()
    strides = [step * size for step in value.stride()]
    return np.ndarray(value.shape, dtype, storage, value.storage_offset() * size, strides)


def pretend_device(chip: Chip, name: str) -> None:
    """Make Triton and PyTorch describe one GPU of that chip, while tensors stay on the host."""
    is_nvidia = isinstance(chip.arch, int)
    gpu = GPUTarget("cuda" if is_nvidia else "hip", chip.arch, chip.wave_size)
    limits = {"max_shared_mem": chip.shared_bytes, "multiprocessor_count": chip.multiprocessors}
    answers = {
        "get_current_target": lambda: gpu,
        "get_current_device": lambda: 0,
        "get_current_stream": lambda device=None: 0,
        "get_active_torch_device": lambda: torch.device("cpu"),
        "get_device_properties": lambda device=None: limits,
        "get_benchmarker": lambda: None,
    }
    if JITFunction.__module__.startswith("blockdsl"):
        vars(triton.runtime.driver.active).update(answers)
    else:
        driver = types.SimpleNamespace(**answers)
        driver.utils = driver
        triton.runtime.driver.set_active(driver)
    capability = divmod(chip.arch if is_nvidia else MI300_CAPABILITY, 10)
    torch.cuda.get_device_capability = lambda device=None: capability
    torch.cuda.get_device_name = lambda device=None: name
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties = lambda device=None: types.SimpleNamespace(
        multi_processor_count=chip.multiprocessors, shared_memory_per_block=chip.shared_bytes
    )
    # fla-core looks this up by a tensor's device index, which is None on the CPU.
    hardware = pkgutil.resolve_name("fla.utils.hardware")
    hardware.get_all_max_shared_mem = lambda: dict.fromkeys((0, None), chip.shared_bytes)


def intercept(launched: Callable[..., None]) -> None:
    """Send each launch to `launched(kernel, *args, grid=, ...)`, with the preferred config."""
    tune = Autotuner.run

    def untuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        def distance(config: Any) -> float:
            given = config.all_kwargs()
            return sum(abs(given.get(key, want) / want - 1) for key, want in PREFERRED.items())

        configs, tuner.nargs = tuner.configs, dict(zip(tuner.arg_names, args))
        tuner.configs = [min(tuner.prune_configs(kwargs), key=distance)]
        try:
            return tune(tuner, *args, **kwargs)
        finally:
            tuner.configs = configs

    Autotuner.run, JITFunction.run = untuned, launched

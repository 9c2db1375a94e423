"""A block-level kernel language for NVIDIA GPUs, AMD GPUs and any CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from blockdsl import language
from blockdsl.errors import CompilationError, DeviceError, KernelFault, OutOfResources
from blockdsl.ir.shapes import next_power_of_2
from blockdsl.language import TensorDescriptor, aggregate, constexpr_function
from blockdsl.runtime.compiled import CompiledKernel
from blockdsl.runtime.kernel import Kernel, kernel
from blockdsl.runtime.routes import check, use_backend

if TYPE_CHECKING:
    from blockdsl import compat, ops, sim, testing
    from blockdsl.runtime.autotune import Config, autotune
    from blockdsl.runtime.heuristics import heuristics

__version__ = "0.1.0"
__all__ = [
    "CompilationError",
    "CompiledKernel",
    "Config",
    "DeviceError",
    "Kernel",
    "KernelFault",
    "OutOfResources",
    "TensorDescriptor",
    "aggregate",
    "autotune",
    "cdiv",
    "check",
    "compat",
    "constexpr_function",
    "heuristics",
    "jit",
    "kernel",
    "language",
    "next_power_of_2",
    "ops",
    "sim",
    "testing",
    "use_backend",
]

jit = kernel
cdiv = language.cdiv

# What most programs never use is imported on first use, to keep start-up short.
_LAZY_NAMES = {"Config": "autotune", "autotune": "autotune", "heuristics": "heuristics"}


def __getattr__(name: str) -> Any:
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"blockdsl.runtime.{_LAZY_NAMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"blockdsl.{name}")
    raise AttributeError(f"module 'blockdsl' has no attribute {name!r}")

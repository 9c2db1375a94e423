"""What `@autotune` and `@heuristics` share: both fill in some of a kernel's arguments."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

from blockdsl.runtime.compiled import CompiledKernel
from blockdsl.runtime.kernel import Kernel


class Wrapper(abc.ABC):
    """Launches `fn`, which is a kernel or another wrapper, with more keyword arguments."""

    def __init__(self, fn: Any, arg_names: Sequence[str]) -> None:
        self.fn, self.arg_names = fn, arg_names
        inner = fn
        while not isinstance(inner, Kernel):
            inner = inner.fn
        self.base_kernel, self.base_fn = inner, inner.fn
        self.__name__, self.__doc__ = inner.__name__, inner.__doc__

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        return functools.partial(self.run, grid=grid, warmup=False)

    @abc.abstractmethod
    def run(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """As `Kernel.run`."""

    @abc.abstractmethod
    def compile(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """As `Kernel.compile`."""


def parameter_names(fn: Any, decorator: str) -> Sequence[str]:
    if not hasattr(fn, "arg_names"):
        raise TypeError(f"@{decorator} takes a kernel, not {fn!r}: put it above @blockdsl.kernel")
    names: Sequence[str] = fn.arg_names
    return names

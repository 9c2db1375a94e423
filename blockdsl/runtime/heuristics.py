"""`@heuristics`, and what it shares with `@autotune`: both fill in some of a kernel's arguments."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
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


class Heuristics(Wrapper):
    """What `heuristics` returns."""

    def __init__(
        self,
        fn: Any,
        arg_names: Sequence[str],
        values: Mapping[str, Callable[[dict[str, Any]], Any]],
    ) -> None:
        super().__init__(fn, arg_names)
        self.values = values

    def _completed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self.arg_names, args), **kwargs)
        for name, compute in self.values.items():
            kwargs[name] = named[name] = compute(named)
        return kwargs

    def run(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        compiled: CompiledKernel = self.fn.run(*args, **self._completed(args, kwargs))
        return compiled

    def compile(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        compiled: CompiledKernel = self.fn.compile(*args, **self._completed(args, kwargs))
        return compiled

    def warmup(self, /, *args: Any, grid: Any = None, **kwargs: Any) -> CompiledKernel:
        """Compile what a launch would run."""
        return self.run(*args, grid=grid, warmup=True, **kwargs)


def heuristics(
    values: Mapping[str, Callable[[dict[str, Any]], Any]],
) -> Callable[[Any], Heuristics]:
    """Compute some arguments or launch options from the others, at each launch.

        @blockdsl.heuristics({"BLOCK": lambda args: blockdsl.next_power_of_2(args["n"])})
        @blockdsl.kernel
        def softmax(x, out, n, BLOCK: bl.constexpr): ...

    Each function gets the arguments by name, with the values of the functions before it.
    """
    return lambda fn: Heuristics(fn, parameter_names(fn, "heuristics"), values)

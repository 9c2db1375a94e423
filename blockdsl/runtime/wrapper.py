"""What `@autotune` and `@heuristics` share: both fill in some of a kernel's arguments."""

from __future__ import annotations

import abc
import copy
import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from blockdsl.runtime import pickling
from blockdsl.runtime.compiled import CompiledKernel
from blockdsl.runtime.fast_launch import FastLaunch
from blockdsl.runtime.kernel import Kernel

Named = dict[str, Any]  # arguments by name
Build = Callable[..., CompiledKernel]
_NOT_PICKLED = ("base_fn", "_fast")


class Wrapper(abc.ABC):
    """Launches `fn`, which is a kernel or another wrapper, with more keyword arguments."""

    def __init__(self, fn: Any, arg_names: Sequence[str]) -> None:
        self.fn, self.arg_names = fn, arg_names
        inner = fn
        while not isinstance(inner, Kernel):
            inner = inner.fn
        self.base_kernel, self.base_fn = inner, inner.fn
        self.__name__, self.__doc__ = inner.__name__, inner.__doc__
        self._fast = FastLaunch(self._launch)  # only a tuner records guard sets

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle by name where there is one, so that the wrapper's functions may be lambdas."""
        return pickling.by_name(self, self.base_fn) or super().__reduce_ex__(protocol)

    def __getstate__(self) -> Named:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: Named) -> None:
        vars(self).update(state, base_fn=state["base_kernel"].fn, _fast=FastLaunch(self._launch))

    def __copy__(self) -> Wrapper:
        other = object.__new__(type(self))
        other.__setstate__(self.__getstate__())
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Wrapper:
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return other

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        """Return the launcher for a grid. It goes through `run` only if a library replaces that."""
        if grid is None or type(self).run is not _RUN or "run" in self.__dict__:
            return functools.partial(self.run, grid=grid, warmup=False)
        return MethodType(self._fast.entry, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn[grid](*args, **self._completed(grid, args, kwargs))

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """Launch or compile, as `Kernel.run` does."""
        if warmup:
            return self._build(self.fn.run, args, {"grid": grid, "warmup": True, **kwargs})
        return self.fn.run(*args, grid=grid, warmup=False, **self._completed(grid, args, kwargs))

    def compile(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """Compile without launching, as `Kernel.compile` does."""
        return self._build(self.fn.compile, args, kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the report of `Kernel.explain`, for the constants that `compile` would take."""
        return self._build(self.fn.explain, args, kwargs)

    @abc.abstractmethod
    def _completed(self, grid: Any, args: Sequence[Any], kwargs: Named) -> Named:
        """Return the keyword arguments with which to launch `fn`. This may change `kwargs`."""

    @abc.abstractmethod
    def _build(self, build: Build, args: Sequence[Any], kwargs: Named) -> CompiledKernel:
        """Call `build`, which compiles `fn` and launches nothing, with the further keywords."""


_RUN = Wrapper.run


def parameter_names(fn: Any, decorator: str) -> Sequence[str]:
    if not hasattr(fn, "arg_names"):
        raise TypeError(f"@{decorator} takes a kernel, not {fn!r}: put it above @blockdsl.kernel")
    names: Sequence[str] = fn.arg_names
    return names

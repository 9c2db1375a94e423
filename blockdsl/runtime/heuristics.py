"""`@heuristics`: computes some of a kernel's arguments from the others."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from blockdsl.runtime.compiled import CompiledKernel
from blockdsl.runtime.wrapper import Build, Named, Wrapper, parameter_names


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

    def _completed(self, grid: Any, args: Sequence[Any], kwargs: Named) -> Named:
        named = {"grid": grid, **kwargs}
        named.update(zip(self.arg_names, args))
        for name, compute in self.values.items():
            kwargs[name] = named[name] = compute(named)
        return kwargs

    def _build(self, build: Build, args: Sequence[Any], kwargs: Named) -> CompiledKernel:
        return build(*args, **self._completed(None, args, kwargs))

    def warmup(self, /, *args: Any, grid: Any = None, **kwargs: Any) -> CompiledKernel:
        """Compile what a launch would run."""
        return self._build(self.fn.run, args, {"grid": grid, "warmup": True, **kwargs})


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

"""Plans cache an op's host work (checks, tile choice, grids) for each set of shapes and options.

An op's `allocate` and `launch` never see an array. They get an `Operand` in its place, which has
only what the plan is keyed on, so a plan cannot go stale. `launch` yields its launches as steps:

    def launch(out, x):
        yield functools.partial(copy_kernel[grid], view(x), view(out))

A call then only allocates, and runs the steps. While it does, each operand stands for one of that
call's arrays.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from blockdsl.backends.target import Target
from blockdsl.forks import cached_property
from blockdsl.ops import arrays
from blockdsl.ops.arrays import Array, Sizes
from blockdsl.ops.custom import CustomOp
from blockdsl.runtime.signature import ALIGNMENT

Steps = Iterator[Callable[[], object]]

MAX_PLANS = 4096

# The arrays of the running call: its arguments, and then what its plan allocates.
_arrays: ContextVar[list[Array]] = ContextVar("arrays")


@dataclasses.dataclass(frozen=True)
class Operand:
    """A plan's placeholder for an array. Strides are in elements, and `dtype` is its library's."""

    plan: Plan
    position: int
    shape: Sizes
    strides: Sizes
    dtype: Any
    aligned: bool  # whether the address is a multiple of ALIGNMENT; computed only for a GPU

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def target(self) -> Target:
        return self.plan.target

    @property
    def kernel_argument(self) -> Array:
        """The running call's array, which a launch takes in place of this operand."""
        return _arrays.get()[self.position]

    def new_empty(self, shape: Sizes, dtype: Any) -> Operand:
        """Add an allocation to the plan and return its operand, like `torch.Tensor.new_empty`."""
        return self.plan.add_allocation(shape, dtype)

    def viewed(self, shape: Sequence[int], strides: Sequence[int]) -> Operand:
        """Return a view of the same memory and first element, with another shape and strides."""
        return dataclasses.replace(self, shape=tuple(shape), strides=tuple(strides))


class Plan:
    """What an op allocates, launches and returns for one set of shapes, strides and options."""

    def __init__(self, op: PlannedOp, target: Target, key: Sequence[Any]) -> None:
        self.target = target
        self._arguments = len(key)
        self._allocations: list[tuple[Sizes, Any]] = []
        args = list(key)
        for position, (parameter, value) in enumerate(zip(op.parameters, key)):
            if parameter.kind == "Tensor" and value is not None:
                args[position] = Operand(self, position, *value)
            elif parameter.kind == "float" and value is not None:
                args[position] = float.fromhex(value)
        self._results: Operand | tuple[Operand, ...] | None = op.allocate(*args)
        self._steps = list(op.launch(self._results, *args))

    def add_allocation(self, shape: Sizes, dtype: Any) -> Operand:
        position = self._arguments + len(self._allocations)
        self._allocations.append((shape, dtype))
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Operand(self, position, shape, strides, dtype, aligned=True)

    def run(self, args: Sequence[Any]) -> Any:
        own = list(args)
        for shape, dtype in self._allocations:
            own.append(arrays.allocate(args[0], shape, dtype))
        token = _arrays.set(own)
        try:
            for step in self._steps:
                step()
        finally:
            _arrays.reset(token)
        if isinstance(self._results, tuple):
            return tuple([own[result.position] for result in self._results])
        return None if self._results is None else own[self._results.position]


plan_for = functools.lru_cache(maxsize=MAX_PLANS)(Plan)


class PlannedOp(CustomOp):
    """A `CustomOp` whose `allocate` and `launch` take operands, and whose `launch` yields steps."""

    self_contained = True

    @cached_property
    def _to_describe(self) -> list[tuple[int, str]]:
        """The positions and kinds of the arguments that must be converted to go in a plan's key."""
        kinds = enumerate(parameter.kind for parameter in self.parameters)
        return [(at, kind) for at, kind in kinds if kind in ("Tensor", "float", "SymInt[]")]

    def run(self, *args: Any) -> Any:
        target, key = arrays.target_of(args[0]), list(args)
        for position, kind in self._to_describe:
            if (value := args[position]) is None:
                continue
            if kind == "Tensor":
                aligned = target.is_gpu and arrays.address_of(value) % ALIGNMENT == 0
                key[position] = tuple(value.shape), arrays.strides_of(value), value.dtype, aligned
            elif kind == "float":
                # under `==`, 0.0 equals -0.0 and NaN equals nothing
                key[position] = float(value).hex()
            else:
                key[position] = tuple(value)
        return plan_for(self, target, tuple(key)).run(args)

"""The host's side of an epilogue: the arrays that it reads and writes, and the type it works in."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import blockdsl.language as bl
from blockdsl.ir.dtypes import DType
from blockdsl.ops import activations
from blockdsl.ops.arrays import BYTES, Sizes, dtype_of
from blockdsl.ops.epilogue import Epilogue
from blockdsl.ops.options import Options
from blockdsl.ops.plans import Operand
from blockdsl.ops.views import constant, view

_LARGEST_WHOLE_FACTOR = 2**30  # a 32-bit term times this leaves room in int64 for the sum


class Output(NamedTuple):
    """Where a product goes. `arrays` has "out", and by their names those that broadcast to it."""

    arrays: dict[str, Operand]
    options: Options
    dtype: DType  # in which the epilogue computes

    @property
    def shape(self) -> Sizes:
        return self.arrays["out"].shape

    @property
    def is_pinned(self) -> bool:
        """Return whether the caller has asked for a particular run of the shared main loop."""
        return self.options.tile is not None or self.options.split_k is not None

    def viewed(self, change: Callable[[Operand], Operand]) -> Output:
        """Return the same output with other axes, which `change` gives to each array."""
        return self._replace(arrays={name: change(x) for name, x in self.arrays.items()})

    def arguments(self) -> tuple[Epilogue, float, float]:
        """Return the epilogue, `alpha` and `beta`, as the kernels take them."""
        views, options = {k: view(x, self.shape) for k, x in self.arrays.items()}, self.options
        epilogue = Epilogue(
            out=views["out"],
            z=views.get("z"),
            c=views.get("c"),
            bias=views.get("bias"),
            residual=views.get("residual"),
            scales=tuple(views[name] for name in ("a_scale", "b_scale") if name in views),
            activation=activations.named(options.activation),
            final_activation=activations.named(options.final_activation),
            multiply=constant(options.residual_op == "multiply"),
            dtype=self.dtype,
        )
        return epilogue, options.alpha, options.beta


def output_of(a: Operand, out: Operand, z: Operand | None, options: Options) -> Output:
    """Return the output of a product whose left operand is `a`. An empty `z` is not written."""
    if options.beta == 0:  # as in BLAS, `c` is then not read, and may hold anything
        options = options._replace(c=None)
    saved = {"z": z} if z is not None and z.shape == out.shape else {}
    dtype = _arithmetic_dtype(a, out, options)
    return Output({"out": out, **saved, **options.arrays()}, options, dtype)


def _arithmetic_dtype(a: Operand, out: Operand, options: Options) -> DType:
    """Return the dtype in which the epilogue computes.

    An integer GEMM stays in exact integers if all other terms are integers too small to overflow.
    """
    if dtype_of(a) not in BYTES or dtype_of(out) is bl.float64:
        return bl.float64 if bl.float64 in (dtype_of(a), dtype_of(out)) else bl.float32
    terms, factors = options.arrays(), (options.alpha, options.beta)
    if (
        all(dtype_of(x).is_int() and not name.endswith("scale") for name, x in terms.items())
        and all(factor.is_integer() and abs(factor) < _LARGEST_WHOLE_FACTOR for factor in factors)
        and {options.activation, options.final_activation} <= {None, "relu"}
        and options.residual_op == "add"
    ):
        if any(dtype_of(x).bits == 64 for x in terms.values()):
            return bl.float64
        return bl.int64 if terms or options.alpha != 1 else bl.int32
    return bl.float64 if dtype_of(out) is bl.int32 else bl.float32

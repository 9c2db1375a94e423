"""The host side that GEMM and the convolutions share: checks, allocation and autograd."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import blockdsl.language as bl
from blockdsl.ir.dtypes import INTS, DType, to_dtype
from blockdsl.ops import activations, arrays, epilogue, schedule
from blockdsl.ops.arrays import FLOATS, FP8S, REALS, Array, dtype_of, is_tensor
from blockdsl.ops.mainloop import Problem
from blockdsl.ops.options import SCHEMA, Options, check_options, from_keywords
from blockdsl.ops.overlap import check_output
from blockdsl.ops.plans import Operand, PlannedOp, Steps
from blockdsl.ops.views import constant, view

BYTES = (bl.int8, bl.uint8)
_LARGEST_WHOLE_FACTOR = 2**30  # a 32-bit term times this leaves room in int64 for the sum


@functools.cache
def _result_dtypes(operand: DType) -> tuple[DType, ...]:
    """Return the dtypes that a GEMM of such operands may produce. The first is the default."""
    if operand in BYTES:
        return (bl.int32, *BYTES, *FLOATS)
    first = operand if operand in REALS else bl.float32
    return first, *(dtype for dtype in FLOATS if dtype is not first)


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


class GemmOp:
    """A GEMM or convolution, as two operators: one returns its result, and one fills `out`.

    `geometry` is the list of integers, such as strides, that the op needs besides its operands.
    `shape(a, b, geometry)` checks the operands and returns the result's shape.
    `problem(a, b, shape, geometry)` returns the `Problem` that the main loop runs.
    `gradients[i](dz, other operand, own shape, geometry, **options)` returns operand i's gradient.
    """

    def __init__(
        self,
        name: str,
        operands: tuple[str, str],
        shape: Callable[..., Sequence[int]],
        problem: Callable[..., Problem],
        gradients: tuple[Callable[..., Array], Callable[..., Array]],
    ) -> None:
        self.operands, self.shape = operands, shape
        self.problem, self.gradients = problem, gradients
        inputs = f"Tensor {operands[0]}, Tensor {operands[1]}, SymInt[] geometry, {SCHEMA}"
        self.returning = PlannedOp(
            f"blockdsl::{name}({inputs}, bool keep_z) -> (Tensor, Tensor)",
            self._allocate,
            lambda results, *args: self._launch(*results, *args[:-1]),
            self._backward,
            self._save,
        )
        self.filling = PlannedOp(
            f"blockdsl::{name}_out({inputs}, Tensor(a!) out) -> ()",
            self._check_out,
            self._fill,
        )

    def __call__(self, a: Array, b: Array, geometry: list[int], out: Array, **given: Any) -> Array:
        evaluate: Callable[..., Any] = operator.call
        recording = False
        if is_tensor(a):
            import blockdsl.ops.pytorch as pytorch

            evaluate = pytorch.constant
            recording = pytorch.records_gradients(a, b, out, *given.values())
        options = from_keywords(given, evaluate)
        if out is None:
            return self.returning(a, b, geometry, *options, recording and options.needs_z())[0]
        if recording:
            raise ValueError("`out` cannot be used where an argument requires a gradient")
        self.filling(a, b, geometry, *options, out)
        return out

    def _check(self, a: Array, b: Array, geometry: list[int], options: Options) -> Sequence[int]:
        """Check the arguments, and return the shape of the result."""
        check_options(options)
        arrays.check_dtype(self.operands[0], a, (*FLOATS, *BYTES))
        partners = next((kind for kind in (FP8S, BYTES) if dtype_of(a) in kind), [dtype_of(a)])
        arrays.check_dtype(self.operands[1], b, partners)
        if options.out_dtype and to_dtype(options.out_dtype) not in _result_dtypes(dtype_of(a)):
            raise TypeError(f"`out_dtype` is {options.out_dtype}, which {a.dtype} cannot give")
        shape = self.shape(a, b, geometry)
        for name, x in options.arrays().items():
            arrays.check_dtype(name, x, (*FLOATS, *INTS))
            arrays.check_broadcast(name, x, shape)
        return shape

    def _allocate(self, a: Array, b: Array, geometry: list[int], *rest: Any) -> tuple[Array, Array]:
        """Allocate the result and `z`, which is empty unless the backward pass will need it."""
        options, keep_z = Options(*rest[:-1]), rest[-1]
        shape = self._check(a, b, geometry, options)
        dtype = to_dtype(options.out_dtype or _result_dtypes(dtype_of(a))[0])
        z = arrays.empty(a, shape if keep_z else (0,), dtype if dtype in REALS else bl.float32)
        return arrays.empty(a, shape, dtype), z

    def _check_out(self, a: Array, b: Array, geometry: list[int], *rest: Any) -> None:
        options, out = Options(*rest[:-1]), rest[-1]
        arrays.check_shape("out", out, *self._check(a, b, geometry, options))
        asked = options.out_dtype
        arrays.check_dtype("out", out, [to_dtype(asked)] if asked else _result_dtypes(dtype_of(a)))

    def _fill(
        self, results: None, a: Operand, b: Operand, geometry: list[int], *rest: Any
    ) -> Steps:
        options, out = Options(*rest[:-1]), rest[-1]
        yield from check_output(out, dict(zip(self.operands, (a, b))), options.arrays())
        yield from self._launch(out, None, a, b, geometry, *options)

    def _launch(
        self,
        out: Operand,
        z: Operand | None,
        a: Operand,
        b: Operand,
        geometry: list[int],
        *rest: Any,
    ) -> Steps:
        options = Options(*rest)
        if options.beta == 0:  # as in BLAS, `c` is then not read, and may hold anything
            options = options._replace(c=None)
        views = {name: view(x, out.shape) for name, x in options.arrays().items()}
        finish = epilogue.Epilogue(
            out=view(out),
            z=view(z) if z is not None and z.shape == out.shape else None,
            c=views.get("c"),
            bias=views.get("bias"),
            residual=views.get("residual"),
            scales=tuple(views[name] for name in ("a_scale", "b_scale") if name in views),
            activation=activations.named(options.activation),
            final_activation=activations.named(options.final_activation),
            multiply=constant(options.residual_op == "multiply"),
            dtype=_arithmetic_dtype(a, out, options),
        )
        how = schedule.Schedule(*(getattr(options, name) for name in schedule.Schedule._fields))
        problem = self.problem(a, b, out.shape, geometry)
        yield from schedule.launch(problem, finish, options.alpha, options.beta, how)

    def _save(
        self, results: tuple[Array, Array], a: Array, b: Array, geometry: list[int], *rest: Any
    ) -> tuple[Any, ...]:
        """Return only what the backward pass needs, so other tensors may be freed or changed."""
        options = Options(*rest[:-1])
        wanted = [name for name, x in options.arrays().items() if x.requires_grad]
        shapes = [list(x.shape) if x.requires_grad else None for x in (a, b)]
        scaled = "a_scale" in wanted or "b_scale" in wanted
        operands = [x if other.requires_grad or scaled else None for x, other in ((a, b), (b, a))]
        residual = options.residual if options.needs_residual() else None
        options = options._replace(c=None, bias=None, residual=residual)
        return results[1], *operands, shapes, wanted, geometry, *options

    def _backward(
        self,
        grad: Array,
        z_grad: Array,
        z: Array,
        a: Array,
        b: Array,
        shapes: list[Any],
        wanted: list[str],
        geometry: list[int],
        *rest: Any,
    ) -> tuple[Array, ...]:
        """Return the gradients of the inputs. The arguments from `z` on are what `_save` returned.

        Autograd itself sums a gradient over the axes along which its input was broadcast.
        """
        options = Options(*rest)
        dz = grad = grad if dtype_of(grad) in REALS else grad.float()
        if options.needs_z():
            arrays.check_shape("z", z, *grad.shape)
            names = options.activation, options.final_activation
            multiply = options.residual_op == "multiply"
            dz, dresidual = epilogue.gradient(grad, z, options.residual, *names, multiply)
        # `_save` has dropped a `residual` that is only added, whose gradient is that of the result.
        found = {"bias": dz, "residual": grad if options.residual is None else dresidual}
        if "c" in wanted:
            found["c"] = dz * options.beta
        shared = {"alpha": options.alpha, "precision": options.precision, "tune": options.tune}
        scaled = dz
        for name, other in ("a_scale", "b_scale"), ("b_scale", "a_scale"):
            if name in wanted:
                without = {other: getattr(options, other), "out_dtype": arrays.wide_dtype(dz)}
                found[name] = dz * self(a, b, geometry, None, **shared, **without)
            if getattr(options, name) is not None:
                scaled = scaled * getattr(options, name)
        operands = [None, None]
        for position, (shape, other) in enumerate(zip(shapes, (b, a))):
            if shape is not None:
                dtype = other.dtype if dtype_of(other) in REALS else scaled.dtype
                factors = scaled.to(dtype), other.to(dtype)
                operands[position] = self.gradients[position](*factors, shape, geometry, **shared)
        return *operands, None, *(found.get(name) for name in Options._fields)

"""`dot`, the matrix multiplication of blocks."""

from __future__ import annotations

import math
from typing import Any, get_args

from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType, fp16, fp32, fp64, i32
from blockdsl.ir.ops import Accuracy, Op, Precision
from blockdsl.ir.shapes import Shape
from blockdsl.ir.uop import UOp, const
from blockdsl.language.builder import current_builder
from blockdsl.language.constants import constant_dtype, constant_int, one_of
from blockdsl.language.semantic import block_shape
from blockdsl.language.target_info import is_cuda
from blockdsl.language.tensors import node, tensor

_PRECISIONS: dict[str, Precision] = {name: name for name in get_args(Precision)}
_PRECISION_VARIABLE = "TRITON_F32_DEFAULT"
_IMPRECISE_TERMS = 128  # the default: four instructions' worth, so that the additions cost little
_UNLIMITED_TERMS = 1 << 30


def _accumulator_dtype(a: DType, b: DType) -> DType:
    if {a, b} <= {dtypes.i8, dtypes.u8}:
        return i32
    if a.is_floating() and (a is b or (a.is_fp8() and b.is_fp8())):
        return fp64 if a is fp64 else fp32
    raise CompilationError(
        f"`dot` cannot multiply {a} by {b}",
        "Both operands have one float type, or are fp8, or are 8-bit integers. Cast with `.to()`.",
    )


def _precision(input_precision: str | None, allow_tf32: bool | None) -> Precision:
    if input_precision is not None and allow_tf32 is not None:
        raise CompilationError("`dot` takes `input_precision` or `allow_tf32`, not both")
    if input_precision is not None:
        return _PRECISIONS[one_of(str(input_precision).lower(), "input_precision", *_PRECISIONS)]
    if allow_tf32 is not None and not allow_tf32:
        return "ieee"
    if default := current_builder().modes.default_dot_input_precision:
        return _PRECISIONS[one_of(default, "default_dot_input_precision", *_PRECISIONS)]
    if default := current_builder().getenv(_PRECISION_VARIABLE):
        return _PRECISIONS[one_of(default.lower(), _PRECISION_VARIABLE, *_PRECISIONS)]
    return "tf32" if is_cuda() else "ieee"


def _imprecise_terms(limit: int | None) -> int | None:
    if limit is None:
        return _IMPRECISE_TERMS
    count = constant_int(limit, "`max_num_imprecise_acc`")
    if count < 0:
        raise CompilationError(f"`max_num_imprecise_acc` cannot be negative, but is {count}")
    return count if count < _UNLIMITED_TERMS else None


def product_shape(a: Shape, b: Shape, function: str) -> Shape:
    """Return the shape of the product of blocks of those shapes."""
    if len(a) < 2 or a[:-2] != b[:-2] or a[-1:] != b[-2:-1]:
        raise CompilationError(
            f"`{function}` cannot multiply shapes {a} and {b}",
            "They must be (..., M, K) and (..., K, N), with equal inner and batch sizes.",
        )
    return block_shape((*a[:-1], b[-1]))


def accumulator(acc: tensor | None, dtype: DType, shape: Shape, function: str) -> UOp:
    """Return `acc`, which must be of that type, or zeros in its place."""
    start = const(0, dtype, shape) if acc is None else node(acc)
    if (start.dtype, start.shape) != (dtype, shape):
        raise CompilationError(
            f"this `{function}` gives {dtype}{list(shape)}, but `acc` is {acc!r}"
        )
    return start


def with_one_batch_axis(x: UOp) -> UOp:
    return x.reshape((math.prod(x.shape[:-2]), *x.shape[-2:])) if len(x.shape) > 2 else x


def dot(
    input: tensor,
    other: tensor,
    acc: tensor | None = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: Any = None,
) -> tensor:
    """Return the matrix product `acc + input @ other`, on tensor cores where they apply.

    `input` is (..., M, K) and `other` is (..., K, N), with equal batch axes. Any block sizes work.
    `acc` has the shape and dtype of the result, and is zero by default.

    8-bit integers give int32, fp64 gives fp64, and other floats give fp32. fp16 and fp8 operands
    give fp16 if `out_dtype` or `acc` is fp16.

    On NVIDIA GPUs, fp32 operands are reduced to tf32 unless `input_precision` is "ieee", or
    splits them into parts: "tf32x3", "bf16x3" or "bf16x6". The environment variable
    TRITON_F32_DEFAULT sets its default.

    Ada and Hopper sum fp8 products in about 14 bits. After every `max_num_imprecise_acc` products
    (128 by default), that partial sum is added to `acc` in fp32. With 2**30, the whole sum stays in
    those 14 bits.
    """
    a, b = node(input), node(other)
    shape = product_shape(a.shape, b.shape, "dot")
    wide = result = _accumulator_dtype(a.dtype, b.dtype)
    if out_dtype is not None:
        asked = constant_dtype(out_dtype)
    else:
        asked = wide if acc is None else node(acc).dtype
    if asked is dtypes.bf16:
        raise CompilationError("`dot` cannot give bf16", "Take fp32, and cast the result.")
    if asked is fp16 and (a.dtype is fp16 or a.dtype.is_fp8()):
        result = fp16
    start = accumulator(acc, result, shape, "dot")
    precision = _precision(input_precision, allow_tf32)
    terms = _imprecise_terms(max_num_imprecise_acc)
    accuracy = Accuracy(precision if a.dtype is fp32 else "ieee", terms if a.dtype.is_fp8() else 0)
    src = tuple(map(with_one_batch_axis, (a, b, start.cast(wide))))
    product = UOp(Op.DOT, src[2].type, src, accuracy)
    return tensor(product.reshape(shape).cast(result))

"""`dot_scaled`: matrix multiplication of blocks in the OCP microscaling (MX) formats."""

from __future__ import annotations

from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import fp32, u8
from blockdsl.ir.ops import UNIT_SCALE, Op, Packing
from blockdsl.ir.shapes import Shape
from blockdsl.ir.type_rules import unpacked_shape
from blockdsl.ir.uop import UOp, const
from blockdsl.language.constants import constant_dtype, one_of
from blockdsl.language.matmul import accumulator, product_shape, with_one_batch_axis
from blockdsl.language.tensors import node, tensor

# The type that holds each format. e2m1 is packed two to a byte, the first in the low bits.
_FORMATS = {
    "e2m1": u8,
    "e4m3": dtypes.fp8e4nv,
    "e5m2": dtypes.fp8e5,
    "bf16": dtypes.bf16,
    "fp16": dtypes.fp16,
}


def _operand(block: tensor, format: str, k_pack: bool) -> UOp:
    """Return the block in the type that stands for its format."""
    x, holder = node(block), _FORMATS[one_of(format, "a format of `dot_scaled`", *_FORMATS)]
    if x.dtype is not holder and not (x.dtype.is_int() and x.dtype.bits == holder.bits):
        raise CompilationError(f"a block of {x.dtype} cannot hold the format {format!r}")
    if format != "e2m1" and not k_pack:
        raise CompilationError(f"{format!r} is not packed, so its `k_pack` must stay true")
    if len(x.shape) < 2:
        raise CompilationError(f"an operand of `dot_scaled` needs two axes, but is {block!r}")
    return x.bitcast(holder)


def _scale(scale: tensor | None, rows: Shape, k: int, name: str) -> UOp:
    """Return the scales of an operand with those rows, as e8m0 in uint8 or as fp8."""
    if scale is None:
        return const(UNIT_SCALE, u8, (*rows, 1))
    x, fitting = node(scale), [(*rows, k // group) for group in (32, 16) if k >= group]
    if x.shape not in fitting or x.dtype.bits != 8:
        raise CompilationError(
            f"`{name}` cannot be {scale!r} for an operand with {rows[-1]} rows and K = {k}",
            "It has one uint8 (e8m0) or fp8 scale for each 32 or 16 elements along K, "
            "and K is its last axis for both operands.",
        )
    return x if x.dtype.is_fp8() else x.bitcast(u8)


def dot_scaled(
    lhs: tensor,
    lhs_scale: tensor | None,
    lhs_format: str,
    rhs: tensor,
    rhs_scale: tensor | None,
    rhs_format: str,
    acc: tensor | None = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: Any = fp32,
) -> tensor:
    """Return `acc + lhs @ rhs` in fp32, for operands in microscaling formats.

    A format is "e2m1", "e4m3", "e5m2", "bf16" or "fp16". `lhs` is (M, K) and `rhs` is (K, N). Their
    scales are (M, K / 32) and (N, K / 32), or None. e2m1 is packed two to a uint8 along K, or along
    the other axis if the operand's `k_pack` is false.
    """
    one_of(constant_dtype(out_dtype), "`out_dtype` of `dot_scaled`", fp32)
    a, b = _operand(lhs, lhs_format, lhs_k_pack), _operand(rhs, rhs_format, rhs_k_pack)
    packing = Packing(bool(lhs_k_pack), bool(rhs_k_pack))
    left, right = unpacked_shape(a, -1, packing.a), unpacked_shape(b, -2, packing.b)
    shape = product_shape(left, right, "dot_scaled")
    (*batch, m, n), k = shape, left[-1]
    scales = (
        _scale(lhs_scale, (*batch, m), k, "lhs_scale"),
        _scale(rhs_scale, (*batch, n), k, "rhs_scale"),
    )
    start = accumulator(acc, fp32, shape, "dot_scaled")
    src = tuple(map(with_one_batch_axis, (a, b, start, *scales)))
    return tensor(UOp(Op.SCALED_DOT, src[2].type, src, packing).reshape(shape))

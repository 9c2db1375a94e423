"""`dot_scaled`: matrix multiplication of blocks in the OCP microscaling (MX) formats.

Operands are decoded, scaled, and multiplied by a plain `dot` in a type that holds them exactly.
"""

from __future__ import annotations

from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import bf16, fp32, i32
from blockdsl.language.constants import constant_dtype, one_of
from blockdsl.language.math import maximum, where
from blockdsl.language.matmul import dot
from blockdsl.language.movement import interleave, trans
from blockdsl.language.tensors import tensor, to_tensor

# The type that holds each format. e2m1 is packed two to a byte, the first in the low bits.
_FORMATS = {
    "e2m1": dtypes.u8,
    "e4m3": dtypes.fp8e4nv,
    "e5m2": dtypes.fp8e5,
    "bf16": bf16,
    "fp16": dtypes.fp16,
}
_HALF_BITS = 126 << 23  # 0.5 as an fp32


def _from_e2m1(code: tensor) -> tensor:
    """Decode e2m1. Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign."""
    size = code & 7
    # From code 2 up, the exponent and the one mantissa bit sit as they do in an fp32.
    bits = where(size < 2, size * _HALF_BITS, (size << 22) + _HALF_BITS)
    return (bits | (code >> 3 << 31)).to(fp32, bitcast=True)


def _from_e8m0(code: tensor) -> tensor:
    """Decode e8m0 as 2 ** (code - 127), with 255 as NaN. Code 0 is subnormal in fp32."""
    power = maximum(code << 23, 1 << 22).to(fp32, bitcast=True)
    return where(code == 255, float("nan"), power)


def _decode(x: tensor, format: str, k_pack: bool) -> tensor:
    """Decode a block whose last axis is K to fp32."""
    holder = _FORMATS[one_of(format, "a format of `dot_scaled`", *_FORMATS)]
    if x.dtype is not holder and not (x.dtype.is_int() and x.dtype.bits == holder.bits):
        raise CompilationError(f"a block of {x.dtype} cannot hold the format {format!r}")
    x = x.to(holder, bitcast=True)
    if format != "e2m1":
        if not k_pack:
            raise CompilationError(f"{format!r} is not packed, so its `k_pack` must stay true")
        return x.to(fp32)
    codes = (x if k_pack else trans(x)).to(i32)
    values = _from_e2m1(interleave(codes & 15, codes >> 4))
    return values if k_pack else trans(values)


def _scale(x: tensor, scale: tensor | None, name: str) -> tensor:
    """Multiply each group along the last axis of `x` by its scale."""
    if scale is None:
        return x
    *rows, k = x.shape
    fitting = [(*rows, k // group) for group in (32, 16) if k >= group]
    if to_tensor(scale).shape not in fitting or scale.dtype.bits != 8:
        raise CompilationError(
            f"`{name}` cannot be {scale!r} for an operand with {rows[-1]} rows and K = {k}",
            "It has one uint8 (e8m0) or fp8 scale for each 32 or 16 elements along K, "
            "and K is its last axis for both operands.",
        )
    factor = scale.to(fp32) if scale.dtype.is_fp8() else _from_e8m0(scale.to(dtypes.u8).to(i32))
    return to_tensor((x.reshape(*scale.shape, -1) * factor[..., None]).reshape(x.shape))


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
    a = _scale(_decode(to_tensor(lhs), lhs_format, lhs_k_pack), lhs_scale, "lhs_scale")
    b = trans(_scale(_decode(trans(rhs), rhs_format, rhs_k_pack), rhs_scale, "rhs_scale"))
    if "fp16" in (lhs_format, rhs_format):  # tf32 has fp16's precision and the scales' range
        return dot(a, b, acc, input_precision="tf32")
    return dot(a.to(bf16), b.to(bf16), acc)

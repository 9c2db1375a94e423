"""Functions that create values: program ids, ranges, filled blocks and casts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir.dtypes import i32, to_dtype
from blockdsl.ir.ops import Op, Rounding
from blockdsl.ir.uop import Type, UOp, const, iota
from blockdsl.language import semantic
from blockdsl.language.builder import current_builder
from blockdsl.language.constants import constant_dtype, constant_int, one_of, unwrap
from blockdsl.language.math import minimum
from blockdsl.language.tensors import Value, node, operand, tensor, to_tensor


def _grid_value(op: Op, axis: int) -> tensor:
    current_builder()
    return tensor(UOp(op, Type(i32), (), one_of(constant_int(axis, "the axis"), "axis", 0, 1, 2)))


def program_id(axis: int) -> tensor:
    """Return this program's index along `axis` (0, 1 or 2) of the launch grid, as an int32."""
    return _grid_value(Op.PROGRAM_ID, axis)


def num_programs(axis: int) -> tensor:
    """Return the number of programs along `axis` (0, 1 or 2) of the launch grid, as an int32."""
    return _grid_value(Op.NUM_PROGRAMS, axis)


def swizzle2d(
    i: Value, j: Value, size_i: Value, size_j: Value, size_g: Value
) -> tuple[tensor, tensor]:
    """Map cell (i, j) of a `size_i` by `size_j` grid from row-major order to grouped order.

    The grouped order takes `size_g` rows at a time, and walks them column by column. In a GEMM,
    programs with neighbouring ids then share rows and columns of the operands in the cache.
    """
    cell, band = to_tensor(i) * size_j + j, size_g * size_j
    top = cell // band * size_g
    height = minimum(size_i - top, size_g)
    return top + cell % band % height, cell % band // height


def arange(start: int, end: int) -> tensor:
    """Return the 1-D int32 block `start, start + 1, ..., end - 1`.

    Both bounds are compile-time constants, and `end - start` is a power of two. For any other
    length, round up with `blockdsl.next_power_of_2` and mask off the rest.
    """
    current_builder()
    start, end = (constant_int(value, "each end of `arange`") for value in (start, end))
    (size,) = semantic.block_shape([end - start])
    if start < i32.min or end - 1 > i32.max:
        raise CompilationError(f"the range from {start} to {end} does not fit in int32")
    return tensor(iota(size) + start if start else iota(size))


def full(shape: Sequence[int], value: Value, dtype: Any) -> tensor:
    """Return a block of `shape` and `dtype` in which every element is the scalar `value`."""
    current_builder()
    sizes = semantic.block_shape(shape if isinstance(shape, Sequence) else [shape])
    fill, dtype = operand(value), constant_dtype(dtype)
    if not isinstance(fill, UOp) and not dtype.is_ptr():
        return tensor(const(fill, dtype, sizes))
    scalar = semantic.typed(fill)
    if scalar.numel != 1:
        raise CompilationError(f"`full` takes a scalar value, not a block of shape {scalar.shape}")
    return tensor(semantic.explicit_cast(scalar.reshape(()), dtype).expand(sizes))


def zeros(shape: Sequence[int], dtype: Any) -> tensor:
    """Return a block of zeros. The sizes in `shape` are compile-time powers of two."""
    return full(shape, 0, dtype)


def zeros_like(input: Value) -> tensor:
    """Return a block of zeros with the shape and dtype of `input`."""
    return zeros(node(input).shape, node(input).dtype)


def cast(
    input: Value, dtype: Any, fp_downcast_rounding: str | None = None, bitcast: bool = False
) -> tensor:
    """Convert `input` to `dtype`, or with `bitcast`, reinterpret its bits. `x.to(...)` does too.

    - A float is narrowed as `fp_downcast_rounding` says: to nearest even ("rtne", the default) or
      towards zero ("rtz"). Only fp8 saturates.
    - A float becomes an integer by truncation. It saturates, and NaN gives 0.
    - A value becomes a bool as `input != 0`.
    """
    x, dtype = node(input), constant_dtype(dtype)
    if bitcast:
        return tensor(semantic.bitcast(x, dtype))
    one_of(fp_downcast_rounding, "fp_downcast_rounding", None, "rtne", "rtz")
    narrows = x.dtype.is_floating() and dtype.is_floating() and dtype.bits < x.dtype.bits
    rounding = Rounding.ZERO if narrows and fp_downcast_rounding == "rtz" else None
    return tensor(semantic.explicit_cast(x, dtype, rounding))


def canonicalize_dtype(x: Any) -> str:
    """Return the canonical name, such as "fp32", of a string or any library's dtype."""
    return to_dtype(unwrap(x)).canonical


def get_primitive_bitwidth(x: Any) -> int:
    """Return the width in bits of a dtype, in any spelling. A bool has 1."""
    return to_dtype(unwrap(x)).bits

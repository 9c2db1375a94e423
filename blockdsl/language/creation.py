"""Making values: program indices, ranges, filled blocks, casts."""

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
    """This program's index along axis 0, 1 or 2 of the grid, as an int32."""
    return _grid_value(Op.PROGRAM_ID, axis)


def num_programs(axis: int) -> tensor:
    """The size of the grid along axis 0, 1 or 2, as an int32."""
    return _grid_value(Op.NUM_PROGRAMS, axis)


def swizzle2d(
    i: Value, j: Value, size_i: Value, size_j: Value, size_g: Value
) -> tuple[tensor, tensor]:
    """Reorder the cells of a `size_i` by `size_j` grid, so that neighbours share rows and columns.

    Cells taken in row-major order are mapped to bands of `size_g` rows, each walked by columns.
    """
    cell, band = to_tensor(i) * size_j + j, size_g * size_j
    top = cell // band * size_g
    height = minimum(size_i - top, size_g)
    return top + cell % band % height, cell % band // height


def arange(start: int, end: int) -> tensor:
    """The int32 block `start`, ... `end - 1`. Both are constants, a power of two apart."""
    current_builder()
    start, end = (constant_int(value, "each end of `arange`") for value in (start, end))
    (size,) = semantic.block_shape([end - start])
    if start < i32.min or end - 1 > i32.max:
        raise CompilationError(f"the range from {start} to {end} does not fit in int32")
    return tensor(iota(size) + start if start else iota(size))


def full(shape: Sequence[int], value: Value, dtype: Any) -> tensor:
    """A block of `shape` in which every element is the scalar `value`, as `dtype`."""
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
    """A block of zeros."""
    return full(shape, 0, dtype)


def zeros_like(input: Value) -> tensor:
    """Zeros of the shape and dtype of `input`."""
    return zeros(node(input).shape, node(input).dtype)


def cast(
    input: Value, dtype: Any, fp_downcast_rounding: str | None = None, bitcast: bool = False
) -> tensor:
    """`input` as `dtype`: by value, or with `bitcast` by its bits.

    A float narrows to nearest even ("rtne") or towards zero ("rtz"), and saturates only in fp8.
    A float becomes an integer by truncating, and saturates; NaN gives 0. To bool is `!= 0`.
    """
    x, dtype = node(input), constant_dtype(dtype)
    if bitcast:
        return tensor(semantic.bitcast(x, dtype))
    one_of(fp_downcast_rounding, "fp_downcast_rounding", None, "rtne", "rtz")
    narrows = x.dtype.is_floating() and dtype.is_floating() and dtype.bits < x.dtype.bits
    rounding = Rounding.ZERO if narrows and fp_downcast_rounding == "rtz" else None
    return tensor(semantic.explicit_cast(x, dtype, rounding))


def canonicalize_dtype(x: Any) -> str:
    """The one name, such as "fp32" or "i8", of a string or a NumPy, PyTorch or blockdsl dtype."""
    return to_dtype(unwrap(x)).canonical


def get_primitive_bitwidth(x: Any) -> int:
    """The bits of a dtype in any spelling; a bool has 1."""
    return to_dtype(unwrap(x)).bits

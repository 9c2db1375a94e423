"""Tensor descriptors and block pointers: a strided array in memory, accessed a block at a time.

Neither reaches the IR. An access is `base + sum(index * stride)` under one pair of bounds for each
axis, the form in which every back end finds bulk copies and mask-free interiors.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType, i32, i64, pointee, to_dtype
from blockdsl.ir.shapes import Shape, validate_block_shape, with_size
from blockdsl.language import atomics, memory, semantic
from blockdsl.language.composite import Composite
from blockdsl.language.constants import constexpr, unwrap
from blockdsl.language.creation import arange
from blockdsl.language.hints import multiple_of
from blockdsl.language.math import where
from blockdsl.language.tensors import Value, block_type, tensor, to_tensor

_ALIGNMENT = 16  # bytes, of a descriptor's base and of each stride but the last


def _scalars(values: Any, rank: int, what: str) -> tuple[tensor, ...]:
    """One int32 or int64 scalar for each axis."""
    given = [to_tensor(x) for x in (values if isinstance(values, Sequence) else [values])]
    if len(given) != rank or any(x.numel != 1 or not x.dtype.is_int() for x in given):
        raise CompilationError(
            f"`{what}` needs {rank} integer scalars, one for each axis, not {tuple(given)}"
        )
    return tuple(x.item().to(i32 if x.dtype.max <= i32.max else i64) for x in given)


def _indices(offsets: Any, block_shape: Shape) -> list[tensor]:
    starts = _scalars(offsets, len(block_shape), "offsets")
    return [start + arange(0, size) for start, size in zip(starts, block_shape)]


def _lanes(
    base: tensor,
    shape: Sequence[tensor],
    strides: Sequence[tensor],
    indices: Sequence[tensor],
    checked: Collection[int],
) -> tuple[tensor, tensor | None]:
    """Pointers to the product of a 1-D block of indices for each axis, and which are inside."""
    bounds = []
    for axis, line in enumerate(indices):
        index = line.reshape(with_size((1,) * len(indices), axis, line.numel))
        base = base + index.to(i64) * strides[axis].to(i64)
        if axis in checked:
            bounds += [index >= 0, index < shape[axis]]
    return base, functools.reduce(operator.and_, bounds) if bounds else None


class BlockPointer(memory.Window):
    """A block's place in an array. `make_block_ptr` makes one, and `load` and `store` take it."""

    def __init__(self, base: tensor, shape: Any, strides: Any, offsets: Any, block: Any) -> None:
        self.base = base
        self.block_type = block_type(pointee(memory.pointer_node(base).dtype), block)
        rank = len(self.block_type.shape)
        self.shape = _scalars(shape, rank, "shape")
        self.strides = _scalars(strides, rank, "strides")
        self.offsets = _scalars(offsets, rank, "offsets")

    def __repr__(self) -> str:
        return f"a block pointer to {self.block_type}"

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    type = dtype

    def lanes(self, boundary_check: Sequence[int]) -> tuple[tensor, tensor | None]:
        axes = boundary_check if isinstance(boundary_check, Sequence) else [boundary_check]
        checked = {semantic.axis_of(axis, len(self.shape)) for axis in axes if axis is not None}
        indices = _indices(self.offsets, self.block_type.shape)
        return _lanes(self.base, self.shape, self.strides, indices, checked)

    def advance(self, offsets: Sequence[Value]) -> BlockPointer:
        steps = _scalars(offsets, len(self.offsets), "offsets")
        moved = copy.copy(self)
        moved.offsets = tuple(at + step.to(at.dtype) for at, step in zip(self.offsets, steps))
        return moved

    load = memory.load
    store = memory.store


def make_block_ptr(
    base: tensor,
    shape: Sequence[Value],
    strides: Sequence[Value],
    offsets: Sequence[Value],
    block_shape: Sequence[int],
    order: Sequence[int],
) -> BlockPointer:
    """A pointer to the block at `offsets` of a strided array. `order` changes nothing."""
    sizes = block_shape if isinstance(block_shape, Sequence) else (block_shape,)
    return BlockPointer(_scalar_pointer(base), shape, strides, offsets, sizes)


def advance(base: BlockPointer, offsets: Sequence[Value]) -> BlockPointer:
    """A new block pointer, moved by a number of elements along each axis."""
    if not isinstance(base, BlockPointer):
        raise CompilationError(f"`advance` takes a block pointer, not {base!r}")
    return base.advance(offsets)


def _scalar_pointer(base: tensor) -> tensor:
    if memory.pointer_node(base).numel != 1:
        raise CompilationError(f"`base` must be one pointer, not {base!r}")
    return base.item()


@dataclasses.dataclass(frozen=True)
class tensor_descriptor_type:
    """What is known of a descriptor at compile time."""

    block_type: block_type
    padding: str = "zero"
    round_f32_to_tf32: bool = False


def _reduction(atomic: Callable[..., tensor]) -> Callable[..., None]:
    def reduce(self: tensor_descriptor, offsets: Sequence[Value], value: Value) -> None:
        """Combine `value` into the block at `offsets`, each element atomically."""
        pointers, inside = self._lanes(_indices(offsets, self.block_shape))
        atomic(pointers, to_tensor(value).broadcast_to(pointers.shape), inside, sem="relaxed")

    return reduce


class tensor_descriptor(Composite):
    """An array that is read and written by blocks. Outside it, loads pad and stores do nothing."""

    def __init__(self, base: Any, shape: Any, strides: Any, type: Any) -> None:
        self.base: tensor = base
        self.shape: tuple[tensor, ...] = shape
        self._strides: tuple[tensor, ...] = strides
        self.type: tensor_descriptor_type = type

    def __repr__(self) -> str:
        return f"a descriptor of {unwrap(self.type).block_type} blocks"

    @property
    def strides(self) -> tuple[tensor, ...]:
        return tuple(to_tensor(stride).to(i64) for stride in self._strides)

    @property
    def block_type(self) -> block_type:
        return self.type.block_type

    @property
    def block_shape(self) -> Shape:
        return self.block_type.shape

    @property
    def dtype(self) -> DType:
        return self.block_type.element_ty

    def _lanes(self, indices: Sequence[tensor]) -> tuple[tensor, tensor | None]:
        *outer, last = self.strides
        strides = [*(multiple_of(x, _ALIGNMENT // self.dtype.itemsize) for x in outer), last]
        base = multiple_of(self.base, _ALIGNMENT)
        return _lanes(base, self.shape, strides, indices, range(len(indices)))

    def _rows(self, x_offsets: tensor, y_offset: Value) -> list[tensor]:
        rows = to_tensor(x_offsets)
        if self.block_shape[:-1] != (1,) or len(rows.shape) != 1 or not rows.dtype.is_int():
            raise CompilationError(
                f"cannot pick rows {rows!r} of {self!r}",
                "The descriptor's block has the shape (1, columns), and the rows are 1-D integers.",
            )
        return [rows, *_indices([y_offset], self.block_shape[1:])]

    def _read(self, indices: Sequence[tensor]) -> tensor:
        other = float("nan") if self.type.padding == "nan" else 0
        block = memory.load(*self._lanes(indices), other)
        if not self.type.round_f32_to_tf32:
            return block
        bits = block.to(dtypes.u32, bitcast=True)
        nearest_even = (bits + 0xFFF + ((bits >> 13) & 1)) >> 13 << 13
        return where(block != block, block, nearest_even.to(dtypes.fp32, bitcast=True))

    def _write(self, indices: Sequence[tensor], value: Value) -> None:
        pointers, inside = self._lanes(indices)
        memory.store(pointers, value, inside)

    def load(self, offsets: Sequence[Value]) -> tensor:
        """The block whose first element is at `offsets`."""
        return self._read(_indices(offsets, self.block_shape))

    def store(self, offsets: Sequence[Value], value: Value) -> None:
        """Write the block whose first element is at `offsets`."""
        self._write(_indices(offsets, self.block_shape), value)

    def gather(self, x_offsets: tensor, y_offset: Value) -> tensor:
        """The rows `x_offsets` of a matrix, from column `y_offset` on."""
        return self._read(self._rows(x_offsets, y_offset))

    def scatter(self, value: Value, x_offsets: tensor, y_offset: Value) -> None:
        """Write the rows that `gather` reads."""
        self._write(self._rows(x_offsets, y_offset), value)

    atomic_add = _reduction(atomics.atomic_add)
    atomic_max = _reduction(atomics.atomic_max)
    atomic_min = _reduction(atomics.atomic_min)
    atomic_and = _reduction(atomics.atomic_and)
    atomic_or = _reduction(atomics.atomic_or)
    atomic_xor = _reduction(atomics.atomic_xor)


def _check_layout(dtype: DType, strides: Sequence[Any], padding: str) -> None:
    """The rules of hardware descriptors, on what is known of the strides."""
    if not 1 <= len(strides) <= 5:
        raise ValueError(f"a descriptor has 1 to 5 axes, not {len(strides)}")
    *outer, last = strides
    if isinstance(last, int) and last != 1:
        raise ValueError(f"a descriptor's last stride must be 1, not {last}")
    for stride in outer:
        if isinstance(stride, int) and stride * dtype.itemsize % _ALIGNMENT:
            raise ValueError(
                f"a descriptor's stride must be a multiple of {_ALIGNMENT} bytes, "
                f"but {stride} elements of {dtype} are {stride * dtype.itemsize}"
            )
    if padding not in ("zero", "nan"):
        raise ValueError(f"a descriptor pads with 'zero' or 'nan', not {padding!r}")
    if padding == "nan" and not dtype.is_floating():
        raise ValueError(f"{dtype} has no NaN to pad with")


def make_tensor_descriptor(
    base: tensor,
    shape: Sequence[Value],
    strides: Sequence[Value],
    block_shape: Sequence[int],
    padding_option: str = "zero",
) -> tensor_descriptor:
    """A descriptor of the array at `base`, which pads with "zero" or "nan".

    The last stride is 1. The caller promises that `base` and the others are multiples of 16 bytes.
    """
    base = _scalar_pointer(base)
    block = block_type(pointee(base.dtype), tuple(block_shape))
    _check_layout(block.element_ty, strides, padding_option)
    rank = len(block.shape)
    wide = tuple(stride.to(i64) for stride in _scalars(strides, rank, "strides"))
    type = tensor_descriptor_type(block, padding_option)
    return tensor_descriptor(base, _scalars(shape, rank, "shape"), wide, type)


def _descriptor(desc: Any) -> tensor_descriptor:
    if not isinstance(desc, tensor_descriptor):
        raise CompilationError(f"a tensor descriptor is needed here, not {desc!r}")
    return desc


def load_tensor_descriptor(desc: tensor_descriptor, offsets: Sequence[Value]) -> tensor:
    """`desc.load(offsets)`."""
    return _descriptor(desc).load(offsets)


def store_tensor_descriptor(
    desc: tensor_descriptor, offsets: Sequence[Value], value: Value
) -> None:
    """`desc.store(offsets, value)`."""
    _descriptor(desc).store(offsets, value)


@dataclasses.dataclass
class TensorDescriptor:
    """A descriptor made on the host: as a launch argument, it is a `tensor_descriptor` inside.

    Strides count elements. Its fields may change between launches, as in a `Config`'s `pre_hook`.
    """

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False

    def __post_init__(self) -> None:
        self._latest: tuple[Any, Any] = None, None
        _ = self.kernel_argument  # a bad one is refused now

    @staticmethod
    def from_tensor(
        tensor: Any,
        block_shape: Sequence[int],
        padding: str = "zero",
        round_f32_to_tf32: bool = False,
    ) -> TensorDescriptor:
        """The descriptor of a whole array."""
        strides = _layout(tensor)[1]
        return TensorDescriptor(
            tensor, tensor.shape, strides, block_shape, padding, round_f32_to_tf32
        )

    @property
    def kernel_argument(self) -> tensor_descriptor:
        """What the kernel gets. It is one object, kept here, for as long as no field changes."""
        sizes = tuple(self.shape), tuple(self.strides), tuple(self.block_shape)
        fields = id(self.base), self.base.dtype, *sizes, self.padding, self.round_f32_to_tf32
        if fields != self._latest[0]:
            type = _host_type(*fields[1:])
            if _layout(self.base)[0] % _ALIGNMENT:
                raise ValueError(f"a descriptor's base must be aligned to {_ALIGNMENT} bytes")
            self._latest = fields, tensor_descriptor(self.base, *sizes[:2], type)
        made: tensor_descriptor = self._latest[1]
        return made


@functools.lru_cache(maxsize=256)
def _host_type(
    element: Any, shape: Shape, strides: Shape, block: Shape, padding: str, to_tf32: bool
) -> constexpr:
    dtype = to_dtype(element)
    validate_block_shape(block)
    if not len(shape) == len(strides) == len(block):
        raise ValueError(
            f"the shape {shape}, strides {strides} and block shape {block} "
            "of a descriptor must have one length"
        )
    _check_layout(dtype, [operator.index(stride) for stride in strides], padding)
    if to_tf32 and dtype is not dtypes.fp32:
        raise ValueError(f"`round_f32_to_tf32` is for fp32, not {dtype}")
    return constexpr(tensor_descriptor_type(block_type(dtype, block), padding, to_tf32))


def _layout(array: Any) -> tuple[int, Sequence[int]]:
    """The address of a PyTorch, NumPy or CuPy array, and its strides in elements."""
    if hasattr(array, "data_ptr"):
        return array.data_ptr(), array.stride() if hasattr(array, "stride") else ()
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return address, [stride // array.itemsize for stride in array.strides]

"""Tensor descriptors that are made on the host, and passed to a launch."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import to_dtype
from blockdsl.ir.shapes import Shape, validate_block_shape
from blockdsl.language.constants import constexpr
from blockdsl.language.descriptors import (
    ALIGNMENT,
    check_layout,
    tensor_descriptor,
    tensor_descriptor_type,
)
from blockdsl.language.tensors import block_type


@dataclasses.dataclass
class TensorDescriptor:
    """A descriptor made on the host. A kernel that is passed one receives a `tensor_descriptor`.

    Strides count elements. The fields may change between launches, as in a `Config`'s `pre_hook`.
    """

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False

    def __post_init__(self) -> None:
        self._key: Any = None  # the fields that `_argument` was made from
        _ = self.kernel_argument  # check the fields now, not at the first launch

    @staticmethod
    def from_tensor(
        tensor: Any,
        block_shape: Sequence[int],
        padding: str = "zero",
        round_f32_to_tf32: bool = False,
    ) -> TensorDescriptor:
        """Return a descriptor of the whole of `tensor`, with its shape and strides."""
        strides = _layout(tensor)[1]
        return TensorDescriptor(
            tensor, tensor.shape, strides, block_shape, padding, round_f32_to_tf32
        )

    @property
    def kernel_argument(self) -> tensor_descriptor:
        """The `tensor_descriptor` for the kernel. It is the same object until a field changes."""
        shape, strides, block = tuple(self.shape), tuple(self.strides), tuple(self.block_shape)
        fields = self.base.dtype, shape, strides, block, self.padding, self.round_f32_to_tf32
        key = id(self.base), fields
        if key != self._key:
            type = _host_type(*fields)
            if _layout(self.base)[0] % ALIGNMENT:
                raise ValueError(f"a descriptor's base must be aligned to {ALIGNMENT} bytes")
            self._argument = tensor_descriptor(self.base, shape, strides, type)
            self._key = key
        return self._argument


@functools.lru_cache(maxsize=256)
def _host_type(
    element: Any, shape: Shape, strides: Shape, block: Shape, padding: str, to_tf32: bool
) -> constexpr:
    """Check a descriptor's fields and return its type, wrapped so a launch keeps it constant."""
    dtype = to_dtype(element)
    validate_block_shape(block)
    if not len(shape) == len(strides) == len(block):
        raise ValueError(
            f"the shape {shape}, strides {strides} and block shape {block} "
            "of a descriptor must have one length"
        )
    check_layout(dtype, [operator.index(stride) for stride in strides], padding)
    if to_tf32 and dtype is not dtypes.fp32:
        raise ValueError(f"`round_f32_to_tf32` is for fp32, not {dtype}")
    return constexpr(tensor_descriptor_type(block_type(dtype, block), padding, to_tf32))


def _layout(array: Any) -> tuple[int, Sequence[int]]:
    """Return the address of a PyTorch, NumPy or CuPy array, and its strides in elements."""
    if hasattr(array, "data_ptr"):
        return array.data_ptr(), array.stride() if hasattr(array, "stride") else ()
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return address, [stride // array.itemsize for stride in array.strides]

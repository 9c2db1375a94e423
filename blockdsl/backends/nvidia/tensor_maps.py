"""Completes a TMA tensor map from its spec and a launch's arguments, within `cuda.h`'s limits."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from blockdsl.backends.base import Argument, Buffer
from blockdsl.gpu.tma.tensor_map import (
    ALIGNMENT,
    LARGEST_SIZE,
    LARGEST_STRIDE,
    SLIDING_BYTES,
    Formula,
    TensorMapSpec,
)

L2_PROMOTION = 128  # bytes


class Tensor(NamedTuple):
    """What `cuTensorMapEncodeTiled` takes. Dimensions go innermost first; strides count bytes."""

    address: int
    itemsize: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    reach: int  # the bytes from `address` to the end of its allocation

    @property
    def swizzle(self) -> int:
        return self.box[0] * self.itemsize


class Bound(NamedTuple):
    """A valid map has `value` from `low` to `high`, and a multiple of this power of two."""

    value: Formula
    low: int = -(2**63)
    high: int = 2**63 - 1
    multiple: int = 1


def _sum(*parts: tuple[int, Formula]) -> Formula:
    """Return the sum of formulas, each times a number."""
    return Formula(tuple((by * n, places) for by, part in parts for n, places in part.terms))


class TensorFormulas(NamedTuple):
    """A tensor in bytes, and what makes it valid. The fast launch evaluates these natively.

    The formulas read a launch's arguments, followed by the array's address, low and high.
    """

    spec: TensorMapSpec
    address: Formula
    reach: Formula
    strides: tuple[Formula, ...]
    bounds: tuple[Bound, ...]

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(spec: TensorMapSpec) -> TensorFormulas:
        base, low, high = (Formula(((1, (position,)),)) for position in (-3, -2, -1))
        size = spec.itemsize
        address = _sum((1, base), (size, spec.offset))
        reach = _sum((1, high), (-1, address))
        strides = tuple(_sum((size, stride)) for stride in spec.strides)
        before = _sum((1, address), (-1, low))
        slides = [reach, _sum((1, before), (size, spec.overhang))] if spec.overhang else []
        bounds = (
            Bound(address, multiple=ALIGNMENT),
            Bound(before, low=0),
            Bound(reach, low=1),
            *(Bound(each, 1, LARGEST_SIZE - 1) for each in spec.sizes[:2]),
            *(Bound(each, 1, LARGEST_STRIDE - 1, ALIGNMENT) for each in strides),
            *(Bound(each, high=SLIDING_BYTES - 1) for each in slides),
            *(Bound(each, multiple=unit) for each, unit in spec.multiples),
            *(Bound(each, low=0) for each in spec.not_negative),
        )
        return TensorFormulas(spec, address, reach, strides, bounds)


def complete(spec: TensorMapSpec, args: Sequence[Argument]) -> Tensor | None:
    """Return the tensor that `spec` gives for `args`, or None if it has no valid tensor map."""
    buffer, formulas = args[spec.argument], TensorFormulas.of(spec)
    assert isinstance(buffer, Buffer)
    if not buffer.has_known_size:
        return None
    values = [*args, buffer.address, buffer.low, buffer.high]
    for bound in formulas.bounds:
        value = bound.value.at(values)
        if value % bound.multiple or not bound.low <= value <= bound.high:
            return None
    address, reach = formulas.address.at(values), formulas.reach.at(values)
    strides = tuple(stride.at(values) for stride in formulas.strides)
    batches = [-(-reach // stride) for stride in strides[len(spec.sizes) - 1 :]]
    if any(count >= LARGEST_SIZE for count in batches):
        return None
    sizes = (*(size.at(values) for size in spec.sizes), *batches)
    box = (*spec.box, *[1] * (len(sizes) - 2))
    return Tensor(address, spec.itemsize, sizes, strides, box, reach)

"""2-D convolution and its two gradients, as implicit GEMMs on the shared main loop.

`x` is (images, height, width, channels), `w` is (filters, r, s, channels), and the output `y` is
(images, p, q, filters). Output row p reads input row `p * stride - padding + r * dilation`.

                      rows            columns          depth
    conv2d            image, p, q     filter           r, s, channel
    conv2d_dgrad      image, h, w     channel          r, s, filter
    conv2d_wgrad      filter          r, s, channel    image, p, q

If a tile's depth or width divides the channel count, or nearly does, `Axes` makes r and s scalars,
and each pixel is loaded as one contiguous run. For other channel counts, the same code gathers
single elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import blockdsl.language as bl
from blockdsl.ops.arrays import Array, check_shape
from blockdsl.ops.gemm_op import GemmOp
from blockdsl.ops.mainloop import Problem
from blockdsl.ops.plans import Operand
from blockdsl.ops.views import Axes, Block, Index, View, axes, constant, constexpr, view
from blockdsl.runtime.kernel import kernel

Pair = int | Sequence[int]


class Window(NamedTuple):
    """The filter's stride, padding and dilation along one axis. Code is specialised on them."""

    stride: int
    padding: int
    dilation: int

    @property
    def common(self) -> int:
        """The distance between the input pixels that any filter tap reads; the rest are skipped."""
        return math.gcd(self.stride, self.dilation)

    @property
    def spacing(self) -> int:
        """The distance between the filter taps that read one and the same input pixel."""
        return self.stride // self.common


@kernel
def _under_filter(x: View, windows: Any, pixel: Index, tap: Index, wanted: Block) -> Block:
    """Load the elements of `x` that a filter tap reads for an output pixel; 0 in the padding."""
    (image, p, q), (r, s, channel), (down, across) = pixel, tap, windows
    h = p * down.stride - down.padding + r * down.dilation
    w = q * across.stride - across.padding + s * across.dilation
    return x.load((image, h, w, channel), (h >= 0) & (w >= 0) & wanted)


@dataclass(frozen=True)
class Forward(Problem):
    windows: constexpr

    def along_depth(self) -> tuple[bool, bool]:
        return True, True

    @kernel
    def left(self, batch: Index, m: Index, k: Index) -> Block:
        return _under_filter(self.a, self.windows, m, k, k[0] < self.b.sizes[1])

    @kernel
    def right(self, batch: Index, k: Index, n: Index) -> Block:
        return self.b.load((*n, *k))


@dataclass(frozen=True)
class WeightGradient(Problem):
    windows: constexpr

    def along_depth(self) -> tuple[bool, bool]:
        return False, False

    @kernel
    def left(self, batch: Index, m: Index, k: Index) -> Block:
        return self.a.load((*k, *m))

    @kernel
    def right(self, batch: Index, k: Index, n: Index) -> Block:
        return _under_filter(self.b, self.windows, k, n, True)


@kernel
def _taps(window: Window, phase: Block, size: Block) -> tuple[Block, Block]:
    """Return the first filter tap that contributes to this `phase`, and how many do.

    Tap r contributes if the stride divides `phase + padding - r * dilation`.
    """
    quotient, remainder = divmod(phase + window.padding, window.common)
    inverse = pow(window.dilation // window.common, -1, window.spacing)
    first = quotient * inverse % window.spacing
    return first, bl.where(remainder == 0, bl.cdiv(size - first, window.spacing), 0)


@dataclass(frozen=True)
class DataGradient(Problem):
    """The gradient of the input, with one GEMM of the batch for each phase of a pixel.

    A pixel's phase is (h % stride, w % stride), and only some filter taps contribute to each phase.
    With stride 2 and a 3 x 3 filter, the four phases sum over 1, 2, 2 and 4 taps, and not 9 each.
    """

    windows: constexpr

    def along_depth(self) -> tuple[bool, bool]:
        return True, False

    @kernel
    def depth_of(self, batch: Index) -> Axes:
        filters, *sizes, _ = self.b.sizes
        r, s = [_taps(*axis)[1] for axis in zip(self.windows, batch, sizes)]
        pitch = self.depth.sizes[2]
        return Axes((r, s, pitch), (r * s - 1) * pitch + filters, self.depth.run)

    @kernel
    def _tap(self, batch: Index, k: Index, axis: int) -> Block:
        first, _ = _taps(self.windows[axis], batch[axis], self.b.sizes[1 + axis])
        return first + k[axis] * self.windows[axis].spacing

    @kernel
    def left(self, batch: Index, m: Index, k: Index) -> Block:
        r, s = self._tap(batch, k, 0), self._tap(batch, k, 1)
        (image, i, j), (down, across) = m, self.windows
        p = i + (batch[0] + down.padding - r * down.dilation) // down.stride
        q = j + (batch[1] + across.padding - s * across.dilation) // across.stride
        return self.a.load((image, p, q, k[2]), (p >= 0) & (q >= 0) & (r < self.b.sizes[1]))

    @kernel
    def right(self, batch: Index, k: Index, n: Index) -> Block:
        return self.b.load((k[2], self._tap(batch, k, 0), self._tap(batch, k, 1), *n))

    @kernel
    def place(self, batch: Index, m: Index, n: Index) -> Index:
        (image, i, j), (down, across) = m, self.windows
        return (image, batch[0] + i * down.stride, batch[1] + j * across.stride, *n)


# A `geometry` lists the stride, padding and dilation as pairs. For a gradient, the shape of the
# result follows.


def _integers(name: str, value: Any, length: int, least: int) -> list[int]:
    """Check the argument `name` and return it as a list. One integer stands for a pair."""
    values = list(value) if isinstance(value, (tuple, list)) else [value] * 2
    if len(values) != length or not all(_is_at_least(n, least) for n in values):
        what = "an integer or a pair of them" if length == 2 else "four integers"
        raise ValueError(f"`{name}` is {value!r}, but must be {what}, {least} or more")
    return [int(n) if isinstance(n, np.integer) else n for n in values]


def _is_at_least(n: Any, least: int) -> bool:
    return isinstance(n, (int, np.integer)) and bool(n >= least)


def _geometry(stride: Pair, padding: Pair, dilation: Pair) -> list[int]:
    named = ("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)
    return [n for name, value, least in named for n in _integers(name, value, 2, least)]


def _windows(geometry: Sequence[int]) -> tuple[Window, Window]:
    return Window(*geometry[0:6:2]), Window(*geometry[1:6:2])


def _output_shape(x: Sequence[int], w: Sequence[int], name: str, geometry: list[int]) -> list[int]:
    """Return the output's shape for the shapes `x` and `w`. Errors call the filter `name`."""
    sizes = []
    for size, taps, (stride, padding, dilation) in zip(x[1:3], w[1:3], _windows(geometry)):
        room = size + 2 * padding - dilation * (taps - 1) - 1
        if room < 0 or taps < 1:
            raise ValueError(
                f"`{name}` is for a filter of {w[1]} x {w[2]}, which with this `dilation` and "
                f"`padding` does not fit an image of {x[1]} x {x[2]}"
            )
        sizes.append(room // stride + 1)
    return [x[0], *sizes, w[0]]


def _forward_shape(x: Array, w: Array, geometry: list[int]) -> Sequence[int]:
    check_shape("x", x, "images", "height", "width", "channels")
    check_shape("w", w, "filters", "height", "width", x.shape[3])
    return _output_shape(x.shape, w.shape, "w", geometry)


def _dgrad_shape(dy: Array, w: Array, geometry: list[int]) -> Sequence[int]:
    check_shape("w", w, "filters", "height", "width", "channels")
    x_shape = geometry[6:]
    if x_shape[3] != w.shape[3]:
        raise ValueError(f"`x_shape` has {x_shape[3]} channels, but `w` has {w.shape[3]}")
    check_shape("dy", dy, *_output_shape(x_shape, w.shape, "w", geometry))
    return x_shape


def _wgrad_shape(x: Array, dy: Array, geometry: list[int]) -> Sequence[int]:
    check_shape("x", x, "images", "height", "width", "channels")
    w_shape = geometry[6:]
    if w_shape[3] != x.shape[3]:
        raise ValueError(f"`w_shape` has {w_shape[3]} channels, but `x` has {x.shape[3]}")
    check_shape("dy", dy, *_output_shape(x.shape, w_shape, "w_shape", geometry))
    return w_shape


def _forward(x: Operand, w: Operand, shape: Sequence[int], geometry: list[int]) -> Problem:
    *pixels, filters = shape
    sides = axes(), axes(*pixels), axes(filters), axes(*w.shape[1:], aligned=True)
    return Forward(view(x), view(w), *sides, constant(_windows(geometry)))


def _dgrad(dy: Operand, w: Operand, shape: Sequence[int], geometry: list[int]) -> Problem:
    (images, *image, channels), strides = shape, geometry[:2]
    pixels = axes(images, *map(bl.cdiv, image, strides))
    windows = _windows(geometry)
    spacings = (window.spacing for window in windows)
    deepest = axes(*map(bl.cdiv, w.shape[1:3], spacings), w.shape[0], aligned=True)
    sides = axes(*strides), pixels, axes(channels), deepest
    return DataGradient(view(dy), view(w), *sides, constant(windows))


def _wgrad(x: Operand, dy: Operand, shape: Sequence[int], geometry: list[int]) -> Problem:
    filters, *taps = shape
    sides = axes(), axes(filters), axes(*taps, aligned=True), axes(*dy.shape[:3])
    return WeightGradient(view(dy), view(x), *sides, constant(_windows(geometry)))


# The three operators are the partial derivatives of one trilinear sum, so the gradients of each are
# the other two.


def _y_from(x: Array, w: Array, shape: list[int], geometry: list[int], **options: Any) -> Array:
    return _CONV(x, w, geometry[:6], None, **options)


def _x_from(dy: Array, w: Array, shape: list[int], geometry: list[int], **options: Any) -> Array:
    return _DGRAD(dy, w, [*geometry[:6], *shape], None, **options)


def _w_from(x: Array, dy: Array, shape: list[int], geometry: list[int], **options: Any) -> Array:
    return _WGRAD(x, dy, [*geometry[:6], *shape], None, **options)


def _swapped(function: Any) -> Any:
    return lambda first, second, *rest, **options: function(second, first, *rest, **options)


_CONV: GemmOp = GemmOp("conv2d", ("x", "w"), _forward_shape, _forward, (_x_from, _swapped(_w_from)))
_DGRAD: GemmOp = GemmOp("conv2d_dgrad", ("dy", "w"), _dgrad_shape, _dgrad, (_y_from, _w_from))
_WGRAD: GemmOp = GemmOp(
    "conv2d_wgrad", ("x", "dy"), _wgrad_shape, _wgrad, (_swapped(_x_from), _swapped(_y_from))
)


def conv2d(
    x: Array,
    w: Array,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    out: Array = None,
    **options: Any,
) -> Array:
    """Cross-correlate `x` (images, height, width, channels) with `w` (filters, r, s, channels).

    The result is (images, p, q, filters). `options` are the keywords of `gemm`.
    """
    return _CONV(x, w, _geometry(stride, padding, dilation), out, **options)


def conv2d_dgrad(
    dy: Array,
    w: Array,
    x_shape: Sequence[int],
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    out: Array = None,
    **options: Any,
) -> Array:
    """Return the gradient of `conv2d`'s input `x`, given the gradient `dy` of its result.

    This is also the transposed convolution of `dy` with `w`.
    """
    geometry = _geometry(stride, padding, dilation) + _integers("x_shape", x_shape, 4, 0)
    return _DGRAD(dy, w, geometry, out, **options)


def conv2d_wgrad(
    x: Array,
    dy: Array,
    w_shape: Sequence[int],
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    out: Array = None,
    **options: Any,
) -> Array:
    """Return the gradient of `conv2d`'s filters `w`, given the gradient `dy` of its result."""
    geometry = _geometry(stride, padding, dilation) + _integers("w_shape", w_shape, 4, 0)
    return _WGRAD(x, dy, geometry, out, **options)

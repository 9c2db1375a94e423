"""2-D convolution and its two gradients, as `Problem`s for the shared main loop.

`x` is (images, height, width, groups, channels), `w` is (groups, filters, r, s, channels), and the
output `y` is (images, p, q, groups, filters), with the channels and filters of one group. Output
row p reads input row `p * stride - padding + r * dilation`.

                      batch           rows            columns          depth
    Forward           group           image, p, q     filter           r, s, channel
    DataGradient      phase, group    image, h, w     channel          r, s, filter
    WeightGradient    group           filter          r, s, channel    image, p, q

If a tile's depth or width divides the channel count, or nearly does, `Axes` makes r and s scalars,
and each pixel is loaded as one contiguous run. For other channel counts, the same code gathers
single elements.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import blockdsl.language as bl
from blockdsl.ops.mainloop import Problem
from blockdsl.ops.views import Axes, Block, Index, View, constexpr
from blockdsl.runtime.kernel import kernel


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
def _under_filter(
    x: View, windows: Any, group: Block, pixel: Index, tap: Index, wanted: Block
) -> Block:
    """Load the elements of `x` that a filter tap reads for an output pixel; 0 in the padding."""
    (image, p, q), (r, s, channel), (down, across) = pixel, tap, windows
    h = p * down.stride - down.padding + r * down.dilation
    w = q * across.stride - across.padding + s * across.dilation
    return x.load((image, h, w, group, channel), (h >= 0) & (w >= 0) & wanted)


@dataclass(frozen=True)
class Forward(Problem):
    windows: constexpr

    def along_depth(self) -> tuple[bool, bool]:
        return True, True

    @kernel
    def left(self, batch: Index, m: Index, k: Index) -> Block:
        return _under_filter(self.a, self.windows, batch[0], m, k, k[0] < self.b.sizes[2])

    @kernel
    def right(self, batch: Index, k: Index, n: Index) -> Block:
        return self.b.load((*batch, *n, *k))

    @kernel
    def place(self, batch: Index, m: Index, n: Index) -> Index:
        return (*m, *batch, *n)


@dataclass(frozen=True)
class ForwardByRows(Forward):
    """A convolution of few channels. What a row of the filter covers is loaded as one run.

    `x` is (images, height, q, s * channels), a view whose runs overlap. `w` is (groups, filters, r,
    s * channels), with one group.
    """

    @kernel
    def left(self, batch: Index, m: Index, k: Index) -> Block:
        (image, p, q), (r, along), down = m, k, self.windows[0]
        h = p * down.stride - down.padding + r * down.dilation
        return self.a.load(
            (image, h, q, along), (h >= 0) & (h < self.a.sizes[1]) & (r < self.b.sizes[2])
        )


@dataclass(frozen=True)
class WeightGradient(Problem):
    windows: constexpr

    def along_depth(self) -> tuple[bool, bool]:
        return False, False

    @kernel
    def left(self, batch: Index, m: Index, k: Index) -> Block:
        return self.a.load((*k, *batch, *m))

    @kernel
    def right(self, batch: Index, k: Index, n: Index) -> Block:
        return _under_filter(self.b, self.windows, batch[0], k, n, True)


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
        _, filters, *sizes, _ = self.b.sizes
        r, s = [_taps(*axis)[1] for axis in zip(self.windows, batch, sizes)]
        pitch = self.depth.sizes[2]
        return Axes((r, s, pitch), (r * s - 1) * pitch + filters, self.depth.run)

    @kernel
    def _tap(self, batch: Index, k: Index, axis: int) -> Block:
        first, _ = _taps(self.windows[axis], batch[axis], self.b.sizes[2 + axis])
        return first + k[axis] * self.windows[axis].spacing

    @kernel
    def left(self, batch: Index, m: Index, k: Index) -> Block:
        r, s = self._tap(batch, k, 0), self._tap(batch, k, 1)
        (image, i, j), (down, across) = m, self.windows
        p = i + (batch[0] + down.padding - r * down.dilation) // down.stride
        q = j + (batch[1] + across.padding - s * across.dilation) // across.stride
        wanted = (p >= 0) & (q >= 0) & (r < self.b.sizes[2])
        return self.a.load((image, p, q, batch[2], k[2]), wanted)

    @kernel
    def right(self, batch: Index, k: Index, n: Index) -> Block:
        return self.b.load((batch[2], k[2], self._tap(batch, k, 0), self._tap(batch, k, 1), *n))

    @kernel
    def place(self, batch: Index, m: Index, n: Index) -> Index:
        (image, i, j), (down, across) = m, self.windows
        return (image, batch[0] + i * down.stride, batch[1] + j * across.stride, batch[2], *n)

"""Sorting by a bitonic network, and what is built on it: top-k and histograms.

The network works on integer keys, so each step is a plain minimum and maximum. A step pairs each
element with the one whose position differs in one bit. With eight elements and bit 1:

    reshape to (2, 2, 2)   [[[0 1] [2 3]]  [[4 5] [6 7]]]
    flip the middle axis   [[[2 3] [0 1]]  [[6 7] [4 5]]]   the partner of each position
"""

from __future__ import annotations

import math
from collections.abc import Callable

from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import log2, with_size
from blockdsl.ir.uop import Type, UOp, const, iota
from blockdsl.language import indexing, reductions, semantic
from blockdsl.language.constants import constant_int, is_power_of_2
from blockdsl.language.memory import mask_node
from blockdsl.language.target_info import current_target
from blockdsl.language.tensors import Value, node, tensor

# Up to this many (element, bin) pairs, comparing them all is cheaper than sorting.
_PAIRS_TO_COMPARE = 1 << 15
_FEW_BINS = 16  # Up to this many, it is also cheaper than a CPU's increments.


def _merge(keys: UOp, axis: int, run: int) -> UOp:
    """Sort each bitonic run of `run` keys: the first ascending, the next descending, and so on."""
    position = indexing.along(iota(keys.shape[axis]), axis, keys.shape)
    ascending = (position & run).eq(0)
    distance = run // 2
    while distance:
        span = distance * math.prod(keys.shape[axis + 1 :])
        pairs = keys.reshape((keys.numel // (2 * span), 2, span))
        partner = indexing.flip(pairs, 1).reshape(keys.shape)
        takes_lesser = (position & distance).eq(0).eq(ascending)
        keys = takes_lesser.where(keys.minimum(partner), keys.maximum(partner))
        distance //= 2
    return keys


def _smallest_keys(keys: UOp, axis: int, count: int) -> UOp:
    """Return the `count` smallest keys along `axis`, in ascending order."""
    for stage in range(1, log2(count) + 1):
        keys = _merge(keys, axis, 1 << stage)
    # The pairwise minimum of an ascending and a descending run is their smaller half, and is
    # bitonic.
    while (size := keys.shape[axis]) > count:
        span = count * math.prod(keys.shape[axis + 1 :])
        runs = keys.reshape((keys.numel // (2 * span), 2, span))
        lesser = indexing.pick(runs, 1, 0).minimum(indexing.pick(runs, 1, 1))
        keys = _merge(lesser.reshape(with_size(keys.shape, axis, size // 2)), axis, count)
    return keys


def _mirror_negatives(bits: UOp) -> UOp:
    """Map sign-and-magnitude bits to integers in the same order. This is its own inverse."""
    return bits ^ ((bits >> (bits.dtype.bits - 1)) & bits.dtype.max)


def _rearrange(
    x: Value, dim: int | None, descending: bool, network: Callable[[UOp, int], UOp]
) -> tensor:
    """Turn `x` into integer keys, run the ascending `network` on them, and turn them back."""
    block = node(x)
    axis = semantic.axis_of(-1 if dim is None else dim, len(block.shape))
    if block.dtype.is_ptr():
        raise CompilationError("pointers cannot be sorted", "Sort their offsets.")
    keys = wide = reductions.widened(tensor(block)).uop
    if wide.dtype.is_floating():
        bits = wide.bitcast(dtypes.integer(wide.dtype.bits, signed=True))
        is_nan = wide.ne(wide)  # with its sign cleared, a NaN sorts above infinity
        keys = _mirror_negatives(is_nan.where(bits & bits.dtype.max, bits))
    keys = ~network(~keys, axis) if descending else network(keys, axis)
    if wide.dtype.is_floating():
        keys = _mirror_negatives(keys).bitcast(wide.dtype)
    return tensor(keys.cast(block.dtype))


def sort(x: tensor, dim: int | None = None, descending: bool = False) -> tensor:
    """Return `x` sorted along `dim`, the last axis by default. NaN counts as the largest value."""
    return _rearrange(
        x, dim, descending, lambda keys, axis: _smallest_keys(keys, axis, keys.shape[axis])
    )


def topk(x: tensor, k: int, dim: int | None = None, descending: bool = True) -> tensor:
    """Return the `k` largest elements along `dim`, sorted; the smallest if not `descending`.

    `k` is a power of two, and `dim` is the last axis by default. If `k` is less than the axis's
    size, types under 32 bits give fp32 or int32, as in `max`.
    """
    count = constant_int(k, "`k`")

    def network(keys: UOp, axis: int) -> UOp:
        if not is_power_of_2(count) or count > keys.shape[axis]:
            raise CompilationError(
                f"`topk` needs `k` to be a power of two up to {keys.shape[axis]}, not {count}"
            )
        return _smallest_keys(keys, axis, count)

    best = _rearrange(x, dim, descending, network)
    return best if best.numel == x.numel else reductions.widened(best)


def bitonic_merge(x: tensor, dim: int | None = None, descending: bool = False) -> tensor:
    """Sort a bitonic sequence: one that rises and then falls along `dim`, or a rotation of one."""
    return _rearrange(x, dim, descending, lambda keys, axis: _merge(keys, axis, keys.shape[axis]))


def _count_below(ordered: UOp, limits: UOp) -> UOp:
    """Return how many of the sorted keys are less than each limit, by binary search."""
    count = limits.const_like(0)
    steps = [1 << bit for bit in reversed(range(log2(ordered.numel)))]
    for step in (*steps, 1):
        below = indexing.gather(ordered, count + (step - 1), 0).lt(limits)
        count = below.where(count + step, count)
    return count


def histogram(input: tensor, num_bins: int, mask: Value | None = None) -> tensor:
    """Count how often each of `0, ..., num_bins - 1` occurs in `input`, as an int32 block.

    Other values are not counted, nor are elements where `mask` is false.
    """
    x = node(input)
    (bins,) = semantic.block_shape([num_bins])
    if not x.dtype.is_int():
        raise CompilationError(f"`histogram` counts integers, not {x.dtype}")
    x = reductions.widened(tensor(x)).uop
    counted = semantic.broadcast_to(mask_node(mask), x.shape, "a mask") & x.ge(0) & x.lt(bins)
    keys = counted.where(x.cast(dtypes.i32), const(bins, dtypes.i32)).reshape((x.numel,))
    if current_target().backend == "cpu" and (
        bins > _FEW_BINS or x.numel * bins > _PAIRS_TO_COMPARE
    ):
        # What is not to be counted lands in the second half.
        counts = UOp(Op.HISTOGRAM, Type(dtypes.i32, (2 * bins,)), (keys,))
        return tensor(indexing.pick(counts.reshape((2, bins)), 0, 0))
    if x.numel * bins <= _PAIRS_TO_COMPARE:
        hits = tensor(iota(bins))[:, None] == tensor(keys)[None, :]
        return reductions.sum(hits, 1, dtype=dtypes.i32)
    ordered = _smallest_keys(keys, 0, x.numel)
    return tensor(_count_below(ordered, iota(bins) + 1) - _count_below(ordered, iota(bins)))

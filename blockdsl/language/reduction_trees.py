"""Reductions and scans whose combiner asserts, loops, touches memory or uses outside values.

The IR's REDUCE and SCAN take only pure combiners. The trees here apply any combiner to whole blocks
in log2(n) steps. They only ever combine the results of adjacent runs of elements, so an assertion
in the combiner never sees a padding value.
"""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.ir.ops import Combine, Op
from blockdsl.ir.shapes import without_axis
from blockdsl.ir.uop import Region, Type, UOp
from blockdsl.language.indexing import flip, pick
from blockdsl.language.mapping import vectorize_region


def _halves(blocks: Sequence[UOp], axis: int, run: int) -> tuple[list[UOp], list[UOp]]:
    """Return the even and the odd runs of `run` elements, shaped (before, pairs, run, after)."""
    shape = blocks[0].shape
    before, after = shape[:axis], shape[axis + 1 :]
    paired = [x.reshape((*before, shape[axis] // (2 * run), 2, run, *after)) for x in blocks]
    return [pick(x, axis + 1, 0) for x in paired], [pick(x, axis + 1, 1) for x in paired]


def reduce_by_tree(blocks: Sequence[UOp], spec: Combine, combiner: Region) -> list[UOp]:
    """Reduce along the axis by combining neighbours until one element is left."""
    shape = blocks[0].shape
    while blocks[0].shape[spec.axis] > 1:
        even, odd = _halves(blocks, spec.axis, 1)
        combined = vectorize_region(combiner, [*even, *odd])
        blocks = [x.reshape(without_axis(x.shape, spec.axis + 1)) for x in combined]
    return [x.reshape(without_axis(shape, spec.axis)) for x in blocks]


def scan_by_tree(blocks: Sequence[UOp], spec: Combine, combiner: Region) -> list[UOp]:
    """Scan by Sklansky's method: each odd run adds the total of the run before, and runs double."""
    axis, shape = spec.axis, blocks[0].shape
    blocks = [flip(x, axis) if spec.reverse else x for x in blocks]
    for run in (1 << level for level in range(shape[axis].bit_length() - 1)):
        even, odd = _halves(blocks, axis, run)
        split = even[0].shape
        one_each = (*split[: axis + 1], 1, *split[axis + 2 :])
        totals = [pick(x, axis + 1, run - 1).reshape(one_each).expand(split) for x in even]
        order = (*range(axis + 1), len(split), *range(axis + 1, len(split)))
        blocks = [
            UOp(Op.STACK, Type(a.dtype, (*split, 2)), (a, b)).permute(order).reshape(shape)
            for a, b in zip(even, vectorize_region(combiner, [*totals, *odd]))
        ]
    return [flip(x, axis) if spec.reverse else x for x in blocks]

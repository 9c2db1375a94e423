"""Takes layouts through views: reshapes, transposes, broadcasts, slices and flips.

A view moves no data. It is a linear map from the indices of its result to those of its source.
"""

from __future__ import annotations

from blockdsl.analysis.index_bits import inverted_bits, source_bits
from blockdsl.gpu.layouts.linear import Bases, Layout, apply, selecting
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp

VIEWS = frozenset((Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.SHRINK, Op.FLIP, Op.HINT))


def _source_bases(view: UOp) -> Bases | None:
    """Return the view's `source_bits` as the bases of a linear map, or None if no bit moves."""
    if view.op not in (Op.PERMUTE, Op.EXPAND, Op.SHRINK):
        return None
    return tuple([0 if bit is None else 1 << bit for bit in source_bits(view)])


def pulled_back(view: UOp, layout: Layout) -> Layout:
    """Return the source's layout whose registers are those of the view in `layout`."""
    if (sources := _source_bases(view)) is not None:
        layout = layout.map(lambda index: apply(sources, index))
    if inverted := inverted_bits(view):
        return layout.shifted(sum(1 << bit for bit in inverted))
    return layout


def pushed_forward(view: UOp, layout: Layout) -> Layout:
    """Return the layout of a view, other than EXPAND, that is nearest to its source's `layout`."""
    sources = _source_bases(view)
    return layout if sources is None else layout.map(selecting(sources)).compact()


def stacked(layout: Layout) -> Layout:
    """Return the layout of a STACK whose operands are in `layout`.

    The new bit goes to registers. But if there are registers already, and threads that hold only
    replicas, it goes to those: a chain of slices and joins then does not double at every step.
    """
    doubled = layout.map(lambda index: index << 1)
    if not (layout.registers and layout.replicas):
        return doubled.with_registers((1, *doubled.registers))
    threads = list(doubled.threads)
    threads[threads.index(0)] = 1
    lanes = len(layout.lanes)
    return doubled._replace(lanes=tuple(threads[:lanes]), warps=tuple(threads[lanes:]))


def unstacked(layout: Layout) -> Layout:
    """Return the layout in which a STACK in `layout` needs each of its two operands."""
    return layout.map(lambda index: index >> 1)


def underlying(node: UOp, layout: Layout) -> tuple[UOp, Layout]:
    """Return the block that `node` is a view of, and `layout` pulled back to it."""
    while node.op in VIEWS:
        node, layout = node.src[0], pulled_back(node, layout)
    return node, layout


def before_casts(node: UOp, layout: Layout) -> tuple[UOp, Layout]:
    """Return what `underlying` does, but look through casts too."""
    node, layout = underlying(node, layout)
    while node.op is Op.CAST:
        node, layout = underlying(node.src[0], layout)
    return node, layout

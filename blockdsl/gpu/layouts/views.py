"""Views move no data: each is a map between the indices of its result and those of its source."""

from __future__ import annotations

from blockdsl.gpu.layouts.linear import Bases, Layout, apply, axis_bases, selecting
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp

VIEWS = frozenset((Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.SHRINK, Op.FLIP, Op.HINT))


def _source_bits(view: UOp) -> Bases | None:
    """The source's index bit for each of the result's, or None if they are the same."""
    source = view.src[0].shape
    if view.op not in (Op.PERMUTE, Op.EXPAND, Op.SHRINK):
        return None
    found: list[int] = []
    for axis in reversed(range(len(view.shape))):
        source_axis = view.arg[axis] if view.op is Op.PERMUTE else axis
        own = axis_bases(source, source_axis) if source else ()
        count = len(axis_bases(view.shape, axis))
        found += own[:count] or [0] * count
    return tuple(found)


def pulled_back(view: UOp, layout: Layout) -> Layout:
    """The layout of the source whose registers are the view's in `layout`."""
    if (sources := _source_bits(view)) is not None:
        layout = layout.map(lambda index: apply(sources, index))
    if view.op is Op.FLIP:
        return layout.shifted(sum(axis_bases(view.shape, view.arg)))
    if view.op is Op.SHRINK:
        return layout.shifted(apply(axis_bases(view.src[0].shape, view.arg.axis), view.arg.at))
    return layout


def pushed_forward(view: UOp, layout: Layout) -> Layout:
    """The layout of a view, other than EXPAND, that is nearest to `layout` of its source."""
    sources = _source_bits(view)
    return layout if sources is None else layout.map(selecting(sources)).compact()


def underlying(node: UOp, layout: Layout) -> tuple[UOp, Layout]:
    """The block that `node` is a view of, and `layout` pulled back to it."""
    while node.op in VIEWS:
        node, layout = node.src[0], pulled_back(node, layout)
    return node, layout


def before_casts(node: UOp, layout: Layout) -> tuple[UOp, Layout]:
    """As `underlying`, but through casts too."""
    node, layout = underlying(node, layout)
    while node.op is Op.CAST:
        node, layout = underlying(node.src[0], layout)
    return node, layout

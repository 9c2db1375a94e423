"""Views move no data: each is a map between the indices of its result and those of its source."""

from __future__ import annotations

from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp
from blockdsl.simt.layout import Bases, Layout, apply, axis_bits, selecting

VIEWS = frozenset((Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.SHRINK, Op.FLIP, Op.HINT))


def _source_bits(view: UOp) -> Bases | None:
    """The source's index bit for each of the result's, or None if they are the same."""
    source = view.src[0].shape
    if view.op not in (Op.PERMUTE, Op.EXPAND, Op.SHRINK):
        return None
    found: list[int] = []
    for axis in reversed(range(len(view.shape))):
        own = axis_bits(source, view.arg[axis] if view.op is Op.PERMUTE else axis) if source else ()
        count = len(axis_bits(view.shape, axis))
        found += own[:count] or [0] * count
    return tuple(found)


def pulled_back(view: UOp, layout: Layout) -> Layout:
    """The layout of the source whose registers are the view's in `layout`."""
    if (sources := _source_bits(view)) is not None:
        layout = layout.map(lambda index: apply(sources, index))
    if view.op is Op.FLIP:
        return layout.shifted(sum(axis_bits(view.shape, view.arg)))
    if view.op is Op.SHRINK:
        return layout.shifted(apply(axis_bits(view.src[0].shape, view.arg.axis), view.arg.at))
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

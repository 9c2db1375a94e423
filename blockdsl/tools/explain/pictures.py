"""SVG pictures of which thread holds which element of a block."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from blockdsl.errors import Location
from blockdsl.gpu.ir.layout_ops import LayoutOp
from blockdsl.gpu.layouts.coalescing import GlobalPlan
from blockdsl.gpu.layouts.linear import Layout
from blockdsl.ir.shapes import Shape
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Program, UOp

ROWS, COLUMNS = 16, 32  # the size of the corner of a block that is shown
_CELL_WIDTH, _CELL_HEIGHT = 24, 16
_HUE_STEP = 67  # degrees from one warp to the next, so that neighbours differ


class Picture(NamedTuple):
    location: Location | None
    caption: str
    svg: str


def first_holder(layout: Layout, element: int) -> int:
    """Return the lowest thread that holds an element. Each base is 0 or a bit of its own."""
    offset = element ^ layout.origin
    return sum(1 << position for position, base in enumerate(layout.threads) if base & offset)


def draw(layout: Layout, shape: Shape) -> str:
    """Return an SVG with a box for each thread's adjacent elements. A 1-D block is wrapped."""
    count = math.prod(shape)
    width = shape[-1] if len(shape) > 1 else min(count, COLUMNS)
    rows, columns = min(count // width, ROWS), min(width, COLUMNS)
    boxes = []
    for row in range(rows):
        x, y = 0, row * _CELL_HEIGHT
        holders = (first_holder(layout, row * width + column) for column in range(columns))
        for thread, run in itertools.groupby(holders):
            size = len(list(run)) * _CELL_WIDTH
            warp, lane = divmod(thread, 1 << len(layout.lanes))
            colour = f"hsl({(210 + warp * _HUE_STEP) % 360} 65% {88 - lane % 4 * 6}%)"
            boxes.append(
                f'<rect x="{x}" y="{y}" width="{size}" height="{_CELL_HEIGHT}" fill="{colour}"/>'
                f'<text x="{x + size // 2}" y="{y + 12}">{thread}</text>'
            )
            x += size
    width, height = columns * _CELL_WIDTH, rows * _CELL_HEIGHT
    return f'<svg viewBox="0 0 {width} {height}" width="{width}" role="img">{"".join(boxes)}</svg>'


def _shown(node: UOp) -> tuple[str, Shape, Layout] | None:
    """Return the words, the shape and the layout of a node that gets a picture."""
    if node.op in (LayoutOp.DOT, LayoutOp.ASYNC_DOT):
        return "dot", node.shape, node.type.layout
    if isinstance(node.arg, GlobalPlan):
        what = "copy to shared memory" if node.op is LayoutOp.ASYNC_COPY else node.op.name.lower()
        return what, node.operand("pointer").shape, node.arg.values
    return None


def pictures(program: Program) -> Iterator[Picture]:
    """Yield a picture for each access and dot of a laid-out program."""
    for node in toposort([program.body]):
        if (shown := _shown(node)) and math.prod(shown[1]) > 1:
            what, shape, layout = shown
            copies = 1 << layout.replicas.bit_count()
            caption = f"{what} of {list(shape)}: {layout.length} elements in each thread"
            caption += f", each held by {copies} threads" * (copies > 1)
            yield Picture(node.loc, caption, draw(layout, shape))

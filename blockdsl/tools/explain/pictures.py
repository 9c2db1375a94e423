"""SVG pictures of which thread holds which element of a block."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from blockdsl.errors import Location
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import DOTS, AsyncOp
from blockdsl.gpu.layouts.assignment import Homes
from blockdsl.gpu.layouts.linear import Layout
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.shapes import Shape
from blockdsl.ir.uop import Program

ROWS, COLUMNS = 16, 32  # of a block's corner that is shown
_CELL_WIDTH, _CELL_HEIGHT = 24, 16
_HUE_STEP = 67  # degrees from one warp to the next, so that neighbours differ


class Picture(NamedTuple):
    location: Location | None
    caption: str
    svg: str


def first_holder(layout: Layout, element: int) -> int:
    """The lowest thread that holds an element. Each base is 0 or a bit of its own."""
    offset = element ^ layout.origin
    return sum(1 << position for position, base in enumerate(layout.threads) if base & offset)


def draw(layout: Layout, shape: Shape) -> str:
    """A 1-D block is wrapped into rows. Adjacent elements of one thread make one box."""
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


def pictures(program: Program, context: Context) -> Iterator[Picture]:
    """One for each access and dot of `program`, as it stands just before it is lowered."""
    with program.graph.active():
        homes = Homes(program, context)
        for node in homes.order:
            if node.op in DOTS:
                what, shape, layout = "dot", node.shape, homes[node]
            elif node.op in Group.MEMORY:
                what, shape, layout = node.op.name.lower(), node.src[0].shape, homes.site(node)
            elif node.op is AsyncOp.ASYNC_COPY:
                what, shape, layout = "copy to shared memory", node.src[2].shape, homes.site(node)
            else:
                continue
            if math.prod(shape) > 1 and (node.op is not Op.LOAD or node in homes):
                copies = 1 << layout.replicas.bit_count()
                caption = f"{what} of {list(shape)}: {layout.length} elements in each thread"
                caption += f", each held by {copies} threads" * (copies > 1)
                yield Picture(node.loc, caption, draw(layout, shape))

"""Layouts for `split` and other slices: those in which every thread keeps a share of each part.

A SHRINK fixes some index bits. If threads told those apart, half of the threads would be left with
replicas, and a butterfly network would double each thread's work at every stage. So the picked bits
first trade places with register bits. The bits that the next splits will pick move with them:

    Layout(registers=(1, 2), lanes=(4, 8, 16, 32, 64))      about to be split on 4, and then on 8
    Layout(registers=(4, 8), lanes=(1, 2, 16, 32, 64))      one conversion serves both stages
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from blockdsl.gpu.layouts.linear import Bases, Layout, axis_bases
from blockdsl.gpu.layouts.views import VIEWS, pulled_back, unstacked
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.uop import UOp


def _picked(shrink: UOp) -> Bases:
    return axis_bases(shrink.src[0].shape, shrink.arg.axis)


class Splits:
    """The SHRINKs that together use most of their source, and the bits that are split after them.

    `order` has the program's nodes in topological order.
    """

    def __init__(self, order: Sequence[UOp]) -> None:
        shrinks = [node for node in order if node.op is Op.SHRINK]
        parts = collections.Counter((node.src[0], node.arg.axis) for node in shrinks)
        self.shrinks = {
            node
            for node in shrinks
            if 2 * parts[node.src[0], node.arg.axis] > node.src[0].shape[node.arg.axis]
        }
        self._upcoming: dict[UOp, Bases] = {}  # the bits that will be picked, the soonest first
        for node in reversed(order if self.shrinks else ()):
            if bits := self._bits_of_operands(node):
                for source in node.src:
                    later = self._upcoming.get(source, ())
                    self._upcoming[source] = tuple(filter(None, dict.fromkeys(bits + later)))

    def _bits_of_operands(self, node: UOp) -> Bases:
        """Return the index bits of the node's operands that it, or its users, will pick."""
        later = Layout(self._upcoming.get(node, ()), ())
        if node.op in VIEWS:
            own = _picked(node) if node in self.shrinks else ()
            return own + pulled_back(node, later).registers
        if node.op is Op.STACK:
            return unstacked(later).registers
        return later.registers if node.op in Group.ELEMENTWISE else ()

    def is_split_again(self, node: UOp) -> bool:
        """Return whether `node` is a part of a split whose results a later split takes apart.

        It needs an anchor: rematerializing would repeat the earlier stages for each later part.
        """
        return node in self.shrinks and bool(self._upcoming.get(node))

    def source_layout(self, shrink: UOp, layout: Layout) -> Layout:
        """Return the layout in which a SHRINK reads a source that is in `layout`.

        All the parts of one source get the same answer, and so share a conversion.
        """
        picked = _picked(shrink)
        if shrink not in self.shrinks or not set(picked) & set(layout.threads):
            return layout
        soonest = tuple(dict.fromkeys(picked + self._upcoming[shrink.src[0]]))
        wanted = soonest[: max(len(layout.registers), len(picked))]
        arriving = [base for base in layout.threads if base in wanted]
        leaving = sorted(base for base in layout.registers if base not in wanted)[-len(arriving) :]
        places = dict.fromkeys(arriving, 0) | dict(zip(arriving, leaving))
        lanes, warps = (tuple(places.get(base, base) for base in bases) for bases in layout[1:3])
        staying = [base for base in layout.registers if base not in leaving]
        return Layout((*staying, *arriving), lanes, warps, layout.origin).compact()

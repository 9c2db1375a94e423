"""Gives any block in any layout: a block UOp and a layout in, a laid-out UOp out.

A block with anchors is computed once in each, and a CONVERT_LAYOUT takes it to any other layout.
A block with none is rematerialized: it is computed again in the layout that is asked for, from its
operands in that layout. A view asks for the layout pulled back to its operand. A load that is not
volatile is made when it is first asked for, but keeps its place among the effects.
"""

from __future__ import annotations

import collections
from collections.abc import Generator

from blockdsl.analysis.memo import Memo
from blockdsl.gpu.ir.layout_ops import LayoutOp, laid_out
from blockdsl.gpu.ir.layout_rules import in_shared_memory
from blockdsl.gpu.layouts.anchors import Anchors
from blockdsl.gpu.layouts.coalescing import plan_global_access
from blockdsl.gpu.layouts.conversion import Conversion, plan_conversion
from blockdsl.gpu.layouts.linear import Bases, Layout, axis_bases
from blockdsl.gpu.layouts.shared import plan_shared_access
from blockdsl.gpu.layouts.views import VIEWS, pulled_back, unstacked
from blockdsl.ir.ops import Group, Op, Rounding
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import UOp, location_of

# Yields each block that it needs with a layout, is sent its laid-out UOp, and returns its own.
# The layouts have no repeated registers.
Builder = Generator[tuple[UOp, Layout], UOp, UOp]

# One block is rematerialized in at most so many layouts. Each view of a chain could double them.
MOST_LAYOUTS = 24
FRAGMENT_BITS = 3  # So many register bases tell one grouping into MMA fragments from another.


class Rematerializer:
    """Makes laid-out UOps on demand, and each only once."""

    def __init__(self, anchors: Anchors) -> None:
        self.anchors, self.context = anchors, anchors.context
        self.uniform = self.context.uniform_layout
        self.defined: dict[UOp, UOp] = {}  # the values that the rules of `assign_layouts` make
        self.loads: dict[UOp, list[UOp]] = collections.defaultdict(list)  # made for each LOAD
        self._made = Memo(self._build)  # A chain of ops may be too long for Python's stack.
        self._converted: dict[tuple[UOp, Layout, Bases], UOp] = {}
        self._copies: dict[UOp, int] = collections.defaultdict(int)
        self._for_dot = False

    def scalar(self, node: UOp) -> UOp:
        return self.get(node, self.uniform)

    def anchored(self, node: UOp) -> UOp:
        return self.get(node, self.anchors[node])

    def exactly(self, node: UOp, layout: Layout) -> UOp:
        """Return `node` with the very type that a loop or a branch carries it in."""
        value, type = self.get(node, layout), laid_out(node, layout)
        if value.type == type:
            return value
        return UOp(LayoutOp.CONVERT_LAYOUT, type, (value,), Conversion("registers"))

    def get(self, node: UOp, layout: Layout, *, dot_operand: bool = False) -> UOp:
        """Return `node` in a layout that holds `layout`."""
        self._for_dot = dot_operand
        return self._made[node, layout.without_repeats()]

    def _anchor(self, node: UOp, layout: Layout) -> Layout:
        """Return the layout in which to compute `node`, to have it in `layout`."""
        if node in self.anchors:
            return self.anchors.nearest(node, layout, self._for_dot)
        if node.op in VIEWS or not node.shape or not node.src:
            return layout
        self._copies[node] += 1
        return self.anchors[node] if self._copies[node] > MOST_LAYOUTS else layout

    def _build(self, need: tuple[UOp, Layout]) -> Builder:
        node, layout = need
        op, type = node.op, laid_out(node, layout)
        if node in self.defined:
            return self._converted_to(layout, node, self.defined[node])
        if (anchor := self._anchor(node, layout)) != layout:
            return self._converted_to(layout, node, (yield node, anchor))
        if op in VIEWS:
            needed = pulled_back(node, layout).without_repeats()
            if node in self.anchors:  # It is a part of a split, and the parts share a conversion.
                needed = needed.completed(node.src[0].numel)
            source = yield node.src[0], needed
            return source if op is Op.HINT else node.replace(type=type, src=(source,))
        if op in Group.COMPARISON and (repeated := self._constant_bits(node, layout)):
            fewer = layout.with_registers(b for b in layout.registers if b not in repeated)
            return UOp(LayoutOp.REPEAT, type, ((yield node, fewer),), repeated, node.loc)
        if op is Op.LOAD:
            return (yield from self._load(node, layout))
        assert op in Group.ELEMENTWISE or op is Op.STACK or not node.src, f"{node} has no rule"
        wanted, sources = unstacked(layout).without_repeats() if op is Op.STACK else layout, []
        for source in node.src:
            sources.append((yield source, wanted))
        arg = Rounding.NEAREST if self._must_not_fuse(node) else node.arg
        return node.replace(type=type, src=sources, arg=arg)

    def _must_not_fuse(self, node: UOp) -> bool:
        """Return whether the node is a float sum with several copies, which must round alike."""
        is_sum = node.op in (Op.ADD, Op.SUB) and node.dtype.is_floating()
        return is_sum and self.anchors.count(node) > 1

    def _constant_bits(self, test: UOp, layout: Layout) -> tuple[int, ...]:
        """Return the register bases along which a comparison is known not to change."""
        if not layout.registers or test in self.anchors:
            return ()
        runs = enumerate(self.context.addresses.axis_info(test).constancy)
        same = [bit for axis, run in runs for bit in axis_bases(test.shape, axis)[: log2(run)]]
        return tuple(base for base in layout.registers if base in same)

    def _converted_to(self, layout: Layout, node: UOp, value: UOp) -> UOp:
        """Return `value`, which is `node` in registers or in shared memory, moved to `layout`."""
        held, shared = value.type.layout, in_shared_memory(value)
        if held is None or (not shared and held.holds(layout)):
            return value
        # Dots that group the same registers into other fragments would have to move them all.
        key = node, layout.compact(), layout.registers[:FRAGMENT_BITS] if self._for_dot else ()
        if key not in self._converted:
            chip, type = self.context.chip, laid_out(node, layout)
            if shared:
                load = plan_shared_access(layout, held, chip, storing=False)
                self._converted[key] = UOp(LayoutOp.LOCAL_LOAD, type, (value,), load, node.loc)
            else:
                itemsize = node.dtype.itemsize
                plan = plan_conversion(held, layout, itemsize, chip, self._for_dot)
                self._converted[key] = UOp(LayoutOp.CONVERT_LAYOUT, type, (value,), plan, node.loc)
        return self._converted[key]

    def _load(self, load: UOp, layout: Layout) -> Builder:
        pointer, mask, other = load.src
        pattern = self.anchors.patterns[load]
        with location_of(load):
            plan, strides = plan_global_access(load, pointer, pattern, layout, self.context)
        pointers, distances = (yield pointer, plan.pointers), []
        for stride in strides:
            distances.append((yield stride, self.uniform))
        masks = yield mask, plan.masks
        src = (pointers, masks, (yield other, plan.values), *distances)
        new = load.replace(op=LayoutOp.LOAD, type=laid_out(load, plan.values), src=src, arg=plan)
        self.loads[load].append(new)
        return new

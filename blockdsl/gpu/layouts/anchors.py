"""Layout propagation: block UOps in, the anchor of each block out.

A block's *anchor* is the one layout in which it is computed. Memory accesses and dots have a layout
that suits them. Everything computed from them inherits it, through loops too, and where two meet
the higher priority wins. Index arithmetic, broadcasts and small loads get no anchor: they are
rematerialized in whichever layout a user wants, and so are never converted.

Any choice of anchors is correct, because `assign_layouts` converts wherever a layout does not fit.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import DOTS, AsyncOp
from blockdsl.gpu.layouts.coalescing import AccessPattern, access_pattern
from blockdsl.gpu.layouts.gather import gather_layout
from blockdsl.gpu.layouts.linear import Bases, Layout, axis_bases, bits, blocked_layout
from blockdsl.gpu.layouts.mma import MmaLayouts, mma_layouts
from blockdsl.gpu.layouts.splits import Splits
from blockdsl.gpu.layouts.views import VIEWS, before_casts, pushed_forward, stacked
from blockdsl.gpu.pipeline.wgmma import wgmma_layouts
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.shapes import log2
from blockdsl.ir.traverse import outside_combiners, toposort
from blockdsl.ir.uop import Program, UOp

DEFAULT_VECTOR_BITS = 2  # When nothing else decides, a thread holds 4 adjacent elements.
ROUNDS = 4  # Each round of propagation takes the layouts once more around every loop.


class Priority(enum.IntEnum):
    """What chose a layout. Where two layouts meet, the higher priority wins."""

    DEFAULT, MEMORY, DOT = range(3)


class Anchor(NamedTuple):
    layout: Layout
    priority: Priority


class Anchors:
    """The anchor of each block, the pattern of each access, and the MMA layouts of each dot."""

    def __init__(self, program: Program, context: Context) -> None:
        self.context = context
        self.order = toposort([program.body], outside_combiners)
        self.splits = Splits(self.order)
        self.patterns: dict[UOp, AccessPattern] = {}
        self.mma_layouts: dict[UOp, MmaLayouts] = {}
        self.async_copies: dict[UOp, UOp] = {}  # the copy that fills each multibuffer
        self._vectors: dict[Bases, int] = {}  # the widest vector of the accesses with that order
        self._orders: dict[int, Bases] = {}  # the order of the first access to so many elements
        self._anchors: dict[UOp, Anchor] = {}
        self._carried: dict[UOp, tuple[UOp, UOp]] = {}  # a loop argument's first and next value
        self._chained: set[UOp] = set()  # the dots that feed a dot's left operand, and those fed
        self._k_bits: dict[UOp, Bases] = {}  # of each load that a dot multiplies
        self._survey()
        self._propagate()

    def __getitem__(self, node: UOp) -> Layout:
        """Return the node's anchor, or the default layout if it has none."""
        anchor = self._anchors.get(node)
        return self.default(node.numel) if anchor is None else anchor.layout

    def __contains__(self, node: UOp) -> bool:
        return node in self._anchors

    def default(self, numel: int) -> Layout:
        """Return the layout for a block of that size when nothing asks for another."""
        order = self._orders.get(numel, bits(log2(numel)))
        return self._blocked(order, self._vectors.get(order, DEFAULT_VECTOR_BITS))

    def common(self, nodes: Iterable[UOp]) -> Layout:
        """Return one layout for the operands of an op, which are blocks of one shape."""
        first, *rest = nodes
        return (self._strongest((first, *rest)) or self._default_anchor(first)).layout

    def access_layout(self, access: UOp) -> Layout:
        """Return an operand's anchor if that coalesces the access, or else a blocked layout.

        Loads of one shape get vectors of one length, so that they can meet without a conversion.
        """
        pattern = self.patterns[access]
        if access.op is AsyncOp.ASYNC_COPY:
            # Its vectors stay whole, even if that leaves some threads without one.
            lane_bits = self.context.chip.lane_bits
            return blocked_layout(pattern.order, pattern.vector, lane_bits, self.context.warp_bits)
        shares = access.op is Op.LOAD or not pattern.contiguous
        vector = self._vectors[pattern.order] if shares else pattern.vector
        best = self._blocked(pattern.order, vector)
        if (k_bits := self._k_bits.get(access)) and pattern.order[0] not in k_bits:
            return self._transposing_layout(pattern, k_bits)
        small = access.src[0].numel <= self.context.threads and access.op is not Op.LOAD
        for source in reversed(access.src):
            if source in self._anchors:
                quality = zip(pattern.quality(self[source]), pattern.quality(best))
                if small or all(offered >= wanted for offered, wanted in quality):
                    return self[source]
        return best

    def _blocked(self, order: Bases, vector: int) -> Layout:
        """Return a blocked layout, with a shorter vector if a thread would otherwise be idle."""
        context = self.context
        spare = max(0, len(order) - log2(context.threads))
        return blocked_layout(order, min(vector, spare), context.chip.lane_bits, context.warp_bits)

    def _transposing_layout(self, pattern: AccessPattern, k_bits: Bases) -> Layout:
        """Return the layout for loading a dot's operand whose k is not contiguous in memory.

        With no `ldmatrix` to transpose it, a thread loads adjacent k and stores them as a vector.
        """
        chip, spare = self.context.chip, len(pattern.order) - log2(self.context.threads)
        k_bits = k_bits[: log2(chip.vector_bytes // pattern.itemsize)]
        own = (pattern.order[: pattern.vector] + k_bits)[: max(spare, 0)]
        # What k is left goes to lanes of the same phase, so that their stores fill whole vectors.
        rest = [bit for bit in pattern.order if bit not in own + k_bits]
        phase = rest[: log2(chip.bank_bytes // chip.vector_bytes)]
        return self._blocked(tuple(dict.fromkeys((*own, *phase, *k_bits, *rest))), len(own))

    def _note_k_bits(self, dot: UOp) -> None:
        for operand, axis in zip(dot.src, (-1, -2)):
            k = Layout(axis_bases(operand.shape, len(operand.shape) + axis), ())
            block, k = before_casts(operand, k)
            for load in self._carried.get(block, (block,)):
                if load.op is Op.LOAD:
                    self._k_bits[load] = tuple(filter(None, k.registers))

    def _note_pattern(self, access: UOp, pattern: AccessPattern) -> None:
        self.patterns[access] = pattern
        self._vectors[pattern.order] = max(self._vectors.get(pattern.order, 0), pattern.vector)
        self._orders.setdefault(1 << len(pattern.order), pattern.order)

    def _survey(self) -> None:
        """Record the accesses' patterns, the loops' carried values, and the chains of dots."""
        feeding: dict[UOp, frozenset[UOp]] = {}  # the dots that reach a node with no dot between
        for node in self.order:
            if node.op in Group.MEMORY:
                self._note_pattern(node, access_pattern(node, self.context))
            elif node.op is AsyncOp.ASYNC_COPY:
                self._note_pattern(node, node.arg)
                self.async_copies[node.src[0]] = node
            elif node.op in Group.LOOP:
                skip = node.op is Op.FOR
                values = zip(node.src[skip:-1], node.body.results)
                self._carried.update(zip(node.body.args[skip:], values))
            elif node.op in DOTS:
                if earlier := feeding.get(node.src[0]):
                    self._chained |= {node, *earlier}
                feeding[node] = feeding.get(node.src[2], frozenset()) | {node}
            if not feeding:
                continue
            if node.op not in DOTS and (found := [feeding[s] for s in node.src if s in feeding]):
                feeding[node] = found[0].union(*found[1:])
            if node in self._carried and self._carried[node][0] in feeding:
                feeding[node] = feeding[self._carried[node][0]]

    def _propagate(self) -> None:
        """Give anchors in program order, and again until the loops' arguments have settled."""
        blocks = [node for node in self.order if (node.shape and node.numel > 1) or node.op in DOTS]
        if not self.context.chip.ldmatrix:
            for node in blocks:
                if node.op is Op.DOT:
                    self._note_k_bits(node)
        settled: dict[UOp, Anchor] = {}
        for _ in range(ROUNDS):
            self._anchors = dict(settled)
            for node in blocks:
                if node not in settled and (anchor := self._anchor_of(node)) is not None:
                    self._anchors[node] = anchor
            wanted = {
                arg: self._strongest((following, first)) or self._default_anchor(arg)
                for arg, (first, following) in self._carried.items()
                if arg.numel > 1
            }
            if all(self._anchors.get(arg) == anchor for arg, anchor in wanted.items()):
                break
            settled = wanted

    def _default_anchor(self, node: UOp) -> Anchor:
        return Anchor(self.default(node.numel), Priority.DEFAULT)

    def _strongest(self, nodes: Iterable[UOp]) -> Anchor | None:
        """Return the nodes' anchor of the highest priority, and then of the fewest registers."""
        found = [self._anchors[node] for node in nodes if node in self._anchors]
        if len(found) < 2:
            return found[0] if found else None
        return max(found, key=lambda anchor: (anchor.priority, -anchor.layout.length))

    def _anchor_of(self, node: UOp) -> Anchor | None:
        op = node.op
        if op in Group.ELEMENTWISE or op is AsyncOp.DOT_WAIT:
            return self._strongest(node.src)
        if op in VIEWS or op is Op.STACK:
            anchor = None if op is Op.EXPAND else self._strongest(node.src)
            if anchor is None and self.splits.is_split_again(node):
                anchor = self._default_anchor(node.src[0])
            return anchor and Anchor(self._moved(node, anchor.layout), anchor.priority)
        if op is Op.LOAD and node.numel <= self.context.threads and not node.arg.volatile:
            return self._strongest(node.src)
        if op in Group.MEMORY:
            return Anchor(self.access_layout(node), Priority.MEMORY)
        if op is AsyncOp.LOCAL_LOAD:
            if copy := self.async_copies.get(node.src[0]):
                return Anchor(self.access_layout(copy), Priority.DEFAULT)
            return self._default_anchor(node)
        if op in DOTS:
            self.mma_layouts[node] = self._mma_layouts_of(node)
            return Anchor(self.mma_layouts[node].c.compact(), Priority.DOT)
        if op is Op.GATHER:
            source = self._anchors.get(node.src[0])
            beside = source and gather_layout(node, source.layout)
            own = Anchor(beside, Priority.DEFAULT) if beside else self._default_anchor(node)
            return self._strongest(node.src[1:]) or own
        if op is Op.ARG:
            return self._strongest(self._carried[node][:1])
        return self._anchor_of_result(node) if op is Op.RESULT else None

    def _anchor_of_result(self, result: UOp) -> Anchor | None:
        whole = result.src[0]
        if whole.op in Group.LOOP:
            arg = whole.body.args[result.arg + (whole.op is Op.FOR)]
            return self._strongest((arg, self._carried[arg][1]))
        if whole.op is Op.IF:
            choices = [region.results[result.arg] for region in whole.regions]
            return self._strongest(choices) or self._default_anchor(result)
        if not whole.src:
            return None
        anchor = self._strongest(outside_combiners(whole)) or self._default_anchor(whole.src[0])
        if whole.op is not Op.REDUCE:
            return anchor
        return anchor._replace(layout=anchor.layout.sliced(whole.src[0].shape, whole.arg.axis))

    def _mma_layouts_of(self, dot: UOp) -> MmaLayouts:
        if dot.op is AsyncOp.ASYNC_DOT:
            return wgmma_layouts(dot, self.context)
        left = self._anchors.get(dot.src[0])
        held = left.layout if left and left.priority is Priority.DOT else None
        return mma_layouts(dot, self.context, by_rows=dot in self._chained, held=held)

    def _moved(self, node: UOp, layout: Layout) -> Layout:
        """Return the layout in which a view or a STACK holds what its operand holds in `layout`."""
        if node.op is Op.SHRINK:
            layout = self.splits.source_layout(node, layout)
        return stacked(layout) if node.op is Op.STACK else pushed_forward(node, layout)

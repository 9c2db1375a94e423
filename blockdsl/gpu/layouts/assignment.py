"""Chooses the layout in which each block is computed: its home.

Memory accesses and dots have a layout that suits them. Everything computed from them inherits it,
through loops too; where two meet, a dot's wins. The rest has no home: index arithmetic, broadcasts
and small loads are made afresh in whichever layout is asked of them, and so are never converted.
Any choice is correct, because lowering converts wherever a layout does not fit.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from typing import NamedTuple

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import DOTS, AsyncOp
from blockdsl.gpu.layouts.coalescing import AccessPattern, access_pattern
from blockdsl.gpu.layouts.linear import Bases, Layout, axis_bases, bits, blocked_layout, selecting
from blockdsl.gpu.layouts.mma import MmaLayouts, mma_layouts
from blockdsl.gpu.layouts.views import VIEWS, before_casts, pushed_forward
from blockdsl.gpu.pipeline.wgmma import wgmma_layouts
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.shapes import Shape, log2
from blockdsl.ir.traverse import outside_combiners, toposort
from blockdsl.ir.uop import Program, UOp

DEFAULT_RUN = 2  # low index bits that a thread keeps when nothing else decides
ROUNDS = 4  # of propagation: each takes layouts once more around every loop


class Weight(enum.IntEnum):
    """What chose a layout. Where two meet, the heavier wins."""

    DEFAULT, MEMORY, DOT = range(3)


class Home(NamedTuple):
    layout: Layout
    weight: Weight


class Homes:
    """The home of each block, and the pattern of each access and tiling of each dot."""

    def __init__(self, program: Program, context: Context) -> None:
        self.context = context
        self.order = toposort([program.body], outside_combiners)
        self.patterns: dict[UOp, AccessPattern] = {}
        self.tilings: dict[UOp, MmaLayouts] = {}
        self._runs: dict[Bases, int] = {}  # the longest vector of the accesses with that order
        self._orders: dict[int, Bases] = {}  # that of the first access to so many elements
        self._fills: dict[UOp, UOp] = {}  # of each ring
        self._homes: dict[UOp, Home] = {}
        self._carried: dict[UOp, tuple[UOp, UOp]] = {}  # an argument's first and next value
        self._chained: set[UOp] = set()  # the dots that feed a dot's left operand, and those fed
        self._depths: dict[UOp, Bases] = {}  # the bits of k, of a load that a dot multiplies
        self._survey()
        self._propagate()

    def __getitem__(self, node: UOp) -> Layout:
        """The node's home, or a sensible layout if it has none."""
        home = self._homes.get(node)
        return self.default(node.numel) if home is None else home.layout

    def __contains__(self, node: UOp) -> bool:
        return node in self._homes

    def default(self, numel: int) -> Layout:
        """The layout for a block of that size when nothing asks for another."""
        order = self._orders.get(numel, bits(log2(numel)))
        return self._dealt(order, self._runs.get(order, DEFAULT_RUN))

    def _dealt(self, order: Bases, run: int) -> Layout:
        """Registers get the first `run` bits, or as many as leave every thread an element."""
        spare = max(0, len(order) - log2(self.context.threads))
        return blocked_layout(
            order, min(run, spare), self.context.chip.lane_bits, self.context.warp_bits
        )

    def site(self, access: UOp) -> Layout:
        """The layout for a memory access: one that a source has, unless that would be slower.

        Loads of one shape keep runs of one length, so that they can meet without a conversion.
        """
        pattern = self.patterns[access]
        if (
            access.op is AsyncOp.ASYNC_COPY
        ):  # its vectors stay whole, even if some threads have none
            lane_bits = self.context.chip.lane_bits
            return blocked_layout(pattern.order, pattern.vector, lane_bits, self.context.warp_bits)
        shares = access.op is Op.LOAD or not pattern.contiguous
        best = self._dealt(pattern.order, self._runs[pattern.order] if shares else pattern.vector)
        if (depth := self._depths.get(access)) and pattern.order[0] not in depth:
            return self._across_k(pattern, depth)
        small = access.src[0].numel <= self.context.threads and access.op is not Op.LOAD
        for source in reversed(access.src):
            if source in self._homes:
                quality = zip(pattern.quality(self[source]), pattern.quality(best))
                if small or all(offered >= wanted for offered, wanted in quality):
                    return self[source]
        return best

    def _across_k(self, pattern: AccessPattern, depth: Bases) -> Layout:
        """With no `ldmatrix` to transpose it, a thread loads adjacent k and stores them as one."""
        chip, spare = self.context.chip, len(pattern.order) - log2(self.context.threads)
        depth = depth[: log2(chip.vector_bytes // pattern.itemsize)]
        run = (pattern.order[: pattern.vector] + depth)[: max(spare, 0)]
        # What k is left goes to lanes of the same phase, so that their stores fill whole vectors.
        rest = [bit for bit in pattern.order if bit not in run + depth]
        phase = rest[: log2(chip.bank_bytes // chip.vector_bytes)]
        return self._dealt(tuple(dict.fromkeys((*run, *phase, *depth, *rest))), len(run))

    def _note_depths(self, dot: UOp) -> None:
        for operand, axis in zip(dot.src, (-1, -2)):
            k = Layout(axis_bases(operand.shape, len(operand.shape) + axis), ())
            block, k = before_casts(operand, k)
            for load in self._carried.get(block, (block,)):
                if load.op is Op.LOAD:
                    self._depths[load] = tuple(filter(None, k.registers))

    def _survey(self) -> None:
        """Note the accesses' patterns, the loops' carried values, and the chains of dots."""
        feeding: dict[UOp, frozenset[UOp]] = {}  # the dots that reach a node with no dot between
        for node in self.order:
            if node.op in Group.MEMORY or node.op is AsyncOp.ASYNC_COPY:
                pattern = (
                    node.arg
                    if node.op is AsyncOp.ASYNC_COPY
                    else access_pattern(node, self.context)
                )
                self.patterns[node] = pattern
                self._runs[pattern.order] = max(self._runs.get(pattern.order, 0), pattern.vector)
                self._orders.setdefault(1 << len(pattern.order), pattern.order)
                if node.op is AsyncOp.ASYNC_COPY:
                    self._fills[node.src[0]] = node
            elif node.op in Group.LOOP:
                skip = node.op is Op.FOR
                values = zip(node.src[skip:-1], node.body.results)
                self._carried.update(zip(node.body.args[skip:], values))
            elif node.op in DOTS:
                if earlier := feeding.get(node.src[0]):
                    self._chained |= {node, *earlier}
                feeding[node] = feeding.get(node.src[2], frozenset()) | {node}
            if node.op not in DOTS and (found := [feeding[s] for s in node.src if s in feeding]):
                feeding[node] = found[0].union(*found[1:])
            if node in self._carried and self._carried[node][0] in feeding:
                feeding[node] = feeding[self._carried[node][0]]

    def _propagate(self) -> None:
        """Give homes in program order, and again with what that shows of loops' arguments."""
        blocks = [node for node in self.order if node.numel > 1 or node.op in DOTS]
        if not self.context.chip.ldmatrix:
            for node in blocks:
                if node.op is Op.DOT:
                    self._note_depths(node)
        settled: dict[UOp, Home] = {}
        for _ in range(ROUNDS):
            self._homes = dict(settled)
            for node in blocks:
                if node not in settled and (home := self._home_of(node)) is not None:
                    self._homes[node] = home
            wanted = {
                arg: self._strongest((after, first)) or self._fallback(arg)
                for arg, (first, after) in self._carried.items()
                if arg.numel > 1
            }
            if all(self._homes.get(arg) == home for arg, home in wanted.items()):
                break
            settled = wanted

    def _fallback(self, node: UOp) -> Home:
        return Home(self.default(node.numel), Weight.DEFAULT)

    def _strongest(self, nodes: Iterable[UOp]) -> Home | None:
        homes = [self._homes[node] for node in nodes if node in self._homes]
        return max(homes, key=lambda home: (home.weight, -home.layout.length), default=None)

    def _home_of(self, node: UOp) -> Home | None:
        op = node.op
        if op in Group.ELEMENTWISE or op is AsyncOp.DOT_WAIT:
            return self._strongest(node.src)
        if op in VIEWS or op is Op.STACK:
            home = None if op is Op.EXPAND else self._strongest(node.src)
            return home and home._replace(layout=_moved(node, home.layout))
        if op is Op.LOAD and node.numel <= self.context.threads and not node.arg.volatile:
            return self._strongest(node.src)
        if op in Group.MEMORY:
            return Home(self.site(node), Weight.MEMORY)
        if op is AsyncOp.LOCAL_LOAD:
            fill = self._fills.get(node.src[0])
            return Home(self.site(fill), Weight.DEFAULT) if fill else self._fallback(node)
        if op in DOTS:
            return Home(self._tile(node).c.compact(), Weight.DOT)
        if op is Op.GATHER:
            return self._strongest(node.src[1:]) or self._fallback(node)
        if op is Op.ARG:
            return self._strongest(self._carried[node][:1])
        return self._home_of_result(node) if op is Op.RESULT else None

    def _home_of_result(self, result: UOp) -> Home | None:
        whole = result.src[0]
        if whole.op in Group.LOOP:
            arg = whole.body.args[result.arg + (whole.op is Op.FOR)]
            return self._strongest((arg, self._carried[arg][1]))
        if whole.op is Op.IF:
            choices = [region.results[result.arg] for region in whole.regions]
            return self._strongest(choices) or self._fallback(result)
        if not whole.src:
            return None
        home = self._strongest(outside_combiners(whole)) or self._fallback(whole.src[0])
        if whole.op is not Op.REDUCE:
            return home
        return home._replace(layout=reduced(home.layout, whole.src[0].shape, whole.arg.axis))

    def joint(self, nodes: Iterable[UOp]) -> Layout:
        """One layout for blocks of one shape."""
        first, *rest = nodes
        return (self._strongest((first, *rest)) or self._fallback(first)).layout

    def _tile(self, dot: UOp) -> MmaLayouts:
        if dot.op is AsyncOp.ASYNC_DOT:
            tiling = wgmma_layouts(dot, self.context)
        else:
            left = self._homes.get(dot.src[0])
            held = left.layout if left and left.weight is Weight.DOT else None
            tiling = mma_layouts(dot, self.context, by_rows=dot in self._chained, held=held)
        self.tilings[dot] = tiling
        return tiling

    def fill_of(self, ring: UOp) -> UOp:
        return self._fills[ring]


def _moved(node: UOp, layout: Layout) -> Layout:
    """The layout of a view or a STACK in which it holds what its source holds in `layout`."""
    if node.op is not Op.STACK:
        return pushed_forward(node, layout)
    doubled = layout.map(lambda index: index << 1)
    return doubled.with_registers((1, *doubled.registers))


def reduced(layout: Layout, shape: Shape, axis: int) -> Layout:
    """What `layout` becomes when an axis is reduced away."""
    dropped = axis_bases(shape, axis)
    kept = [bit for bit in bits(log2(math.prod(shape))) if bit not in dropped]
    return layout.without(dropped).map(selecting(kept))

"""Estimates how many registers a thread needs at each point of a region of thread UOps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.layouts.shared import WORD
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import Region, UOp

# The registers that a thread needs besides those of its blocks of data: at least, and at most.
FEWEST_SPARE_WORDS, SPARE_WORDS = 24, 48
_DATA = (ThreadOp.WGMMA, ThreadOp.WGMMA_WAIT, ThreadOp.LOAD, ThreadOp.PURE_SHARED_LOAD, Op.ARG)


def words_of(node: UOp) -> int:
    """Return the registers of an array of data. Indices and masks count among the spare ones."""
    is_data = node.op in _DATA or node.dtype.is_floating()
    if not node.shape or not is_data or node.op in (Op.CONST, Op.EXPAND):
        return 0
    count = len(set(node.arg)) if node.op is ThreadOp.SHUFFLE_VECTOR else node.numel
    return count * node.dtype.itemsize // WORD


class RegisterPressure:
    """The live words after each of `nodes`, and two limits on them."""

    def __init__(
        self,
        region: Region,
        nodes: Sequence[UOp],
        sources: Mapping[UOp, Sequence[UOp]],
        context: Context,
    ) -> None:
        self.position = {node: at for at, node in enumerate(nodes)}
        outer = {x for node in nodes for x in node.src if x not in self.position}
        live = {*region.results, *outer.difference(region.args)}
        words = sum(map(words_of, live))
        self.live = [0] * len(nodes)
        for at in reversed(range(len(nodes))):
            self.live[at] = words
            born = {x for x in sources[nodes[at]] if x not in live}
            words += sum(map(words_of, born)) - words_of(nodes[at]) * (nodes[at] in live)
            live |= born
        peak, threads = max(self.live, default=0), context.threads
        programs = max(1, context.chip.program_registers // (threads * (peak + FEWEST_SPARE_WORDS)))
        most = min(context.chip.program_registers // (threads * programs), context.registers)
        self.without_spills = max(peak, context.registers - SPARE_WORDS)
        self.same_occupancy = max(peak, most - SPARE_WORDS)

    def hold(self, words: int, first: UOp | None, last: UOp, limit: int) -> bool:
        """Keep `words` more registers from `first`, or the start, up to `last`, if they fit."""
        span = range(self.position[first] if first else 0, self.position[last])
        if any(self.live[at] + words > limit for at in span):
            return False
        for at in span:
            self.live[at] += words
        return True

"""Places the wait of each wgmma where its result is needed, and starts other work before it.

Thread UOps come in, in which each WGMMA has a wait for all that are in flight. Each region's
effects go out in the same order, but for these changes:

- A wait stands before the first effect that needs its result, or else at the region's end.
- Before a wait come the later WGMMAs that need none, and the work on results that are at hand.
- A WGMMA that adds to another's result does so in place, with no wait between them.
- A result that a loop only carries stays in flight into the next iteration, which waits for it
  when it needs it, or at the RELEASE that lets its operands be overwritten.

WGMMAs complete in order, so a wait counts those that started after its own.
"""

from __future__ import annotations

import collections

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.pipeline.dot_graph import DotGraph
from blockdsl.gpu.pipeline.dot_order import DotOrder, Wait, order_dots
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import Schedule, all_effects, outside_combiners, toposort
from blockdsl.ir.uop import Program, Region, UOp, located, location_of, region, results_of


def place_dot_waits(program: Program, context: Context) -> Program:
    """Move each wgmma's wait down, as far as its result, its operands and the registers allow."""
    if all(effect.op is not ThreadOp.WGMMA for effect in all_effects(program.body)):
        return program
    return program.with_body(_Rewriter(program, context).region(program.body, in_loop=False)[0])


class _Rewriter:
    """Remakes each region, with its effects in the order that dot_order.py chooses."""

    def __init__(self, program: Program, context: Context) -> None:
        self.context, self.schedule = context, Schedule(program.body)
        self.uses = collections.Counter(
            source
            for node in toposort([program.body], outside_combiners)
            for source in (node.results if isinstance(node, Region) else node.src)
        )
        self.new: dict[UOp, UOp] = {}

    def value(self, root: UOp) -> UOp:
        new = self.new
        for node in located(toposort([root], lambda x: () if x in new else outside_combiners(x))):
            if node not in new:
                src = tuple([new.get(source, source) for source in node.src])
                new[node] = node if src == node.src else node.with_src(src)
        return new[root]

    def region(self, old: Region, in_loop: bool) -> tuple[Region, dict[int, list[UOp]]]:
        """Return the new region, and the buffers of each result that it leaves in flight."""
        order = order_dots(DotGraph(old, self.schedule, self.uses), in_loop, self.context)
        new, effects = self.new, list[UOp]()
        new.update((arg, arg) for arg in old.args)
        for item in order.items:
            if isinstance(item, Wait):
                effects.append(self._wait(item, order))
            elif item.op in Group.CONTROL:
                effects += self._control(item)
            else:
                if skipped := order.in_place.get(item):
                    new[skipped] = self.value(skipped.src[0]) if skipped.src else skipped
                arg = item.arg._replace(in_place=True) if skipped else item.arg
                new[item] = item.replace(src=map(self.value, item.src), arg=arg)
                effects.append(new[item])
        for wait in order.carried.values():
            new[wait] = self.value(wait.operand("acc"))
        flying = {old.args.index(x) - 1: order.buffers[x] for x in order.carried}
        return region(old.args, effects, [self.value(result) for result in old.results]), flying

    def _wait(self, wait: Wait, order: DotOrder) -> UOp:
        old = wait.value
        awaited = self.value(old.operand("acc")) if old.src else old
        src = (awaited, *map(self.value, order.buffers[old]))
        with location_of(order.carried.get(old, old)):
            self.new[old] = UOp(ThreadOp.WGMMA_WAIT, old.type, src, wait.pending)
        return self.new[old]

    def _control(self, old: UOp) -> list[UOp]:
        """Return a loop or a branch, and the waits for what it leaves in flight."""
        flying: dict[int, list[UOp]] = {}
        for inner in old.regions:
            self.new[inner], flying = self.region(inner, in_loop=old.op is Op.FOR)
        new = self.new[old] = old.with_src(map(self.value, old.src))
        effects = [new]
        for at, buffers in flying.items():
            src = (results_of(new)[at], *map(self.value, buffers))
            wait = UOp(ThreadOp.WGMMA_WAIT, src[0].type, src, 0, old.loc)
            effects.append(self.new.setdefault(results_of(old)[at], wait))
        return effects

"""Says why a load cannot be issued before the iterations that precede its own have finished."""

from __future__ import annotations

from collections.abc import Iterable

from blockdsl.analysis.aliasing import may_alias, written_through
from blockdsl.gpu.ir.async_ops import DOTS
from blockdsl.gpu.pipeline.loop_body import LoopBody
from blockdsl.gpu.tma.ordering import orders_memory
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import Program, Region, UOp


def _written(effects: Iterable[UOp]) -> list[UOp]:
    return [pointer for effect in effects for pointer in written_through(effect)]


def _used_atomics(loop: UOp, effects: Iterable[UOp]) -> set[UOp]:
    """Return the atomics among a loop's `effects` whose old values it uses."""
    atomics = {effect for effect in effects if effect.op is Op.ATOMIC}
    nodes = toposort([loop.body]) if atomics else []
    return atomics & {x for n in nodes for x in (n.results if isinstance(n, Region) else n.src)}


class Hazards:
    """The writes and the synchronisation in `loop`, a loop of `program` as the user wrote it.

    A barrier or an acquiring atomic may make another thread's writes visible. That matters to
    every load if the loop can see what the others have done, as a loop that polls a flag can. If it
    cannot, it matters only to the loads of arrays that the kernel writes.
    """

    def __init__(self, loop: UOp, program: Program) -> None:
        effects = list(all_effects(loop.body))
        self._written = _written(effects)
        ordering = list(filter(orders_memory, effects))
        self._published = _written(all_effects(program.body)) if ordering else []
        seen = _used_atomics(loop, effects)
        spins = any(effect.op is Op.WHILE for effect in effects)
        volatile = any(effect.op not in (Op.BARRIER, Op.ATOMIC) for effect in ordering)
        self._polls = volatile or bool(ordering and (seen or spins)) or bool(seen and spins)

    def obstacle(self, load: UOp, body: LoopBody) -> str:
        """Return why `load` cannot start early, or "" if it can."""
        if self._polls:
            return "its loop may wait for others, with a volatile or `.cv` load or an atomic"
        nodes = body.slice([load])
        if any(x.op in DOTS or (x.is_effect and x.op is not Op.LOAD) for x in nodes):
            return "its address depends on a branch, an atomic or a dot in the loop"
        read = [node.operand("pointer") for node in nodes if node.op is Op.LOAD]
        if any(may_alias(a, b) for a in read for b in self._written):
            return "the loop may write what it reads"
        if any(may_alias(a, b) for a in read for b in self._published):
            return "its loop has a barrier or an atomic, and the kernel may write what it reads"
        return ""

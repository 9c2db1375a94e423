"""Emits polls: the calls by which a program lets the pool handle Ctrl-C, or reports a spin wait.

Polls are spaced by estimated work. A loop polls every so many iterations, by the cost of its own
loop nests. An inner loop may end before it reaches its own poll, so it also adds its work to a
running total as it ends. A long stretch of loop nests has polls between them.

A `while` may be a spin wait if its condition depends on memory that another program can write. It
is idle from one of its polls to the next if it carries the same values, and has changed nothing
that such a loop reads. Left alone, it would then never end. runtime/stalls.py acts on those
reports.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

from blockdsl.analysis.aliasing import may_alias
from blockdsl.backends.cpu.codegen.vectorize import Codegen
from blockdsl.backends.cpu.fusion.plan import FusionPlan, LoopNest, yield_targets
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.runtime import abi
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.declaration import GLOBAL
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.shapes import log2
from blockdsl.ir.traverse import all_effects, outside_combiners, toposort
from blockdsl.ir.uop import Region, UOp
from blockdsl.passes.control import carried

# The estimated cycles from one poll to the next. Cache misses may make the estimate 500 times too
# low.
_POLL_CYCLES = 1 << 17
_IN_LINE_CYCLES = 1 << 22  # The same for straight-line code, where each poll makes the code longer.
_ATOMIC_CYCLES = 16  # for each element
# Iterations from one report of a waiting loop to the next, without and with loops inside it.
_WAIT_PERIOD, _OUTER_WAIT_PERIOD = 256, 32
_HASH_FACTOR = 0x9E3779B97F4A7C15


class Polls:
    """Writes the polls of one program."""

    def __init__(self, codegen: Codegen) -> None:
        self.codegen, self.plan = codegen, codegen.plan
        self.waits = {
            x: reads for x in self.plan.entry_copies if (reads := _watched_reads(self.plan, x))
        }
        codegen.observed = _observed_writes(self.plan, self.waits)
        self._unpolled = codegen.f.variable(codegen.f.integer(0))  # cycles of inner loops
        self._in_line = 0  # cycles of the nests written since `after_nest` last polled
        self._costs: dict[Region, int] = {}
        self._depth = 0

    def enter_program_loop(self) -> None:
        """Note that the function runs many programs, so that their loops' work adds up."""
        self._depth += 1

    def after_nest(self, nest: LoopNest) -> None:
        if nest.node.op is not CpuOp.FAULT:  # A FAULT is mostly under a branch that is not taken.
            self._in_line += self._nest_cycles(nest)
        if self._in_line > _IN_LINE_CYCLES:
            self._in_line = 0
            self.codegen.poll(waiting=False)

    @contextlib.contextmanager
    def loop(
        self, loop: UOp, scalars: Mapping[int, Variable], trip_count: Callable[[], Value]
    ) -> Iterator[Callable[[Value], None]]:
        """Enclose a loop, and yield a function to call with the counter at the end of its body.

        `scalars` are the variables that the loop carries. `trip_count` is called after the loop has
        ended.
        """
        codegen, f, cost = self.codegen, self.codegen.f, self._cycles(loop.body)
        is_short = self._short_cycles(loop) is not None
        spin = _Spin(codegen, loop, scalars, self.waits[loop]) if loop in self.waits else None
        period = max(1, _POLL_CYCLES >> log2(cost))

        def end_iteration(counter: Value) -> None:
            if spin:
                with codegen.every(spin.period, counter):
                    spin.report()
            if not is_short and not (spin and spin.period <= period):
                with codegen.every(period, counter):
                    codegen.poll(waiting=False)

        outer_flags = codegen.change_flags
        codegen.change_flags = [*outer_flags, spin.changed] if spin else outer_flags
        self._depth += 1
        yield end_iteration
        self._depth -= 1
        codegen.change_flags = outer_flags
        if self._depth and not is_short:
            total = self._unpolled.get() + trip_count().convert("zext", "i64") * cost
            self._unpolled.set(total)
            with f.if_then(total.compare("ugt", _POLL_CYCLES), likely=False):
                self._unpolled.set(f.integer(0))
                codegen.poll(waiting=False)

    def _nest_cycles(self, nest: LoopNest) -> int:
        rate = _ATOMIC_CYCLES if nest.node.op is Op.ATOMIC else 1 / self.codegen.cpu.lanes()
        return int(max(nest.cost, nest.work * rate))

    def _cycles(self, region: Region) -> int:
        """Estimate a region's time, less that of the loops in it that poll for themselves."""
        if region not in self._costs:
            total = 1 + sum(map(self._nest_cycles, self.plan.exit_copies[region]))
            for node in self.plan.schedule[region]:
                total += self._nest_cycles(self.plan.nests[node]) if node in self.plan.nests else 1
                if node.op is Op.IF:
                    total += max(map(self._cycles, node.regions))
                elif node.op in Group.LOOP:
                    total += sum(map(self._nest_cycles, self.plan.entry_copies[node]))
                    total += self._short_cycles(node) or 0
            self._costs[region] = total
        return self._costs[region]

    def _short_cycles(self, loop: UOp) -> int | None:
        """Return the time of a loop that is known to be too short to need a poll."""
        if loop.op is not Op.FOR or loop.operand("trip_count").op is not Op.CONST:
            return None
        total: int = loop.operand("trip_count").arg * self._cycles(loop.body)
        return total if 0 <= total <= _POLL_CYCLES else None


class _Spin:
    """Emits the reports of a loop that may be a spin wait. Make it just before the loop."""

    def __init__(
        self, codegen: Codegen, loop: UOp, scalars: Mapping[int, Variable], watched: list[UOp]
    ) -> None:
        self.codegen, self.loop, self.scalars = codegen, loop, scalars
        effects = list(all_effects(loop.body))
        self.effects = [e for e in effects if not _writes(e) or e in codegen.observed]
        has_loops = any(effect.op in Group.LOOP for effect in effects)
        self.period = _OUTER_WAIT_PERIOD if has_loops else _WAIT_PERIOD
        # A loop whose writes no program sees may be at work for the host, until that stops it.
        is_open = len(self.effects) < len(effects)
        is_open |= any(map(codegen.plan.aliasing.reaches_other_processes, watched))
        self.idleness = abi.Activity.LISTENING if is_open else abi.Activity.IDLE
        self.changed = codegen.f.variable(codegen.f.integer(1, "i1"))
        self.last_hash = codegen.f.variable(codegen.f.integer(0))

    def report(self) -> None:
        codegen, f = self.codegen, self.codegen.f
        activity = f.variable(f.integer(abi.Activity.BUSY))
        with f.if_then(~self.changed.get()):
            state = self._hash()
            with f.if_then(state.compare("eq", self.last_hash.get())):
                activity.set(f.integer(self.idleness))
            self.last_hash.set(state)
        self.changed.set(f.integer(0, "i1"))
        abi.put(codegen.thread, abi.Thread.SITE, len(codegen.sites))
        codegen.sites.append(abi.Site("wait", location=self.loop.loc))
        wait = abi.get(codegen.thread, abi.Thread.WAIT, "ptr")
        outcome = f.call(wait, "i32", [codegen.thread, activity.get()])
        with f.if_then(outcome.compare("ne", abi.Outcome.DONE)):
            f.ret(outcome)

    def _hash(self) -> Value:
        """Hash the carried values that decide the condition or effects, but not a spin count."""
        f, needed = self.codegen.f, _backward_slice(self.codegen.plan, self.loop, self.effects)
        state = f.variable(f.integer(0))

        def mix(word: Value) -> None:
            product = (state.get() ^ word.convert("zext", "i64")) * _HASH_FACTOR
            state.set(product ^ (product >> 32))

        for position, value in enumerate(yield_targets(self.loop)):
            if value not in needed:
                continue
            if value.shape:
                size = value.numel * value.dtype.itemsize
                word = f"i{8 * min(size, 8)}"
                with f.for_range(max(size // 8, 1)) as number:
                    mix(self.codegen.address(value).gep(number, word).load(word))
            else:
                scalar = self.scalars[position].get()
                cast = "ptrtoint" if value.dtype.is_ptr() else "bitcast"
                mix(scalar.convert(cast, f"i{value.dtype.bits}"))
        return state.get()


def _watched_reads(plan: FusionPlan, loop: UOp) -> list[UOp]:
    """Return the reads of changeable memory on which the condition of a `while` depends."""
    if loop.op is not Op.WHILE:
        return []
    return [
        node
        for node in _backward_slice(plan, loop, ())
        if node.op is Op.ATOMIC
        or (node.op is Op.LOAD and (node.arg.fetches_anew or not plan.aliasing.is_constant(node)))
    ]


def _writes(effect: UOp) -> bool:
    return GLOBAL in effect.op.writes


def _observed_writes(plan: FusionPlan, loops: Iterable[UOp]) -> set[UOp]:
    """Return the writes in waiting loops that may meet a read whose value such a loop uses."""
    inside = {loop: list(all_effects(loop.body)) for loop in loops}
    used = [x for loop, effects in inside.items() for x in _backward_slice(plan, loop, effects)]
    read = [node.operand("pointer") for node in used if node.op in Group.MEMORY]
    writes = (effect for effects in inside.values() for effect in effects if _writes(effect))
    return {write for write in writes if any(may_alias(write.operand("pointer"), x) for x in read)}


def _operands(effect: UOp) -> Iterable[UOp]:
    """Return what decides an effect. For a loop or branch, that is its condition or trip count."""
    if effect.op in Group.CONTROL:
        return effect.body.results[-1:] if effect.op is Op.WHILE else effect.src[:1]
    return effect.src


def _backward_slice(plan: FusionPlan, loop: UOp, effects: Iterable[UOp]) -> set[UOp]:
    """Return the nodes in `loop` that decide its condition or `effects`, in any iteration."""
    schedule = plan.schedule

    def inside(nodes: Iterable[UOp]) -> list[UOp]:
        return [node for node in nodes if schedule.encloses(loop.body, schedule.region_of[node])]

    def inputs(node: UOp) -> Iterable[UOp]:
        if node.op is Op.ARG:
            owner = schedule.owner[schedule.region_of[node]]
            return [x for each in carried(owner) if each[1] is node for x in each]
        if node.op is not Op.RESULT or (control := node.src[0]).op not in Group.CONTROL:
            return outside_combiners(node)
        if control.op is Op.IF:
            return [
                control.operand("condition"),
                *(side.results[node.arg] for side in control.regions),
            ]
        return [*_operands(control), yield_targets(control)[node.arg]]

    roots = [x for effect in (loop, *effects) for x in _operands(effect)]
    return set(toposort(inside(roots), lambda node: inside(inputs(node))))

"""Software pipelining: a loop loads the tiles of later iterations while it multiplies this one's.

Block UOps come in. They go out with each pipelined load replaced by an async copy (cp.async or
TMA) into a multibuffer in shared memory, with one slot per stage, and a local load from there:

    for i in range(stages - 1): async_copy(i)       # the prologue
    for i in range(trip_count):
        wait for copy i; barrier        # which also shows that no thread still reads slot i - 1
        async_copy(i + stages - 1)      # into that slot; masked off past the end
        acc = dot(local_load(i), ...)
    wait for all copies                             # the epilogue

Async dots (wgmma) allow two other schedules. If they only accumulate, they stay in flight into the
next iteration, and the copy moves after a wait for the previous iteration's dots. If one feeds
another, as in attention, the first starts an iteration early and overlaps the work between them.

A chip that has no async copy prefetches the next iteration's tiles into registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.registers import INT, do
from blockdsl.gpu.layouts.coalescing import access_pattern
from blockdsl.gpu.layouts.shared import WORD
from blockdsl.gpu.pipeline.backward_slice import BackwardSlice, LoopBody
from blockdsl.gpu.pipeline.multibuffer import Multibuffers
from blockdsl.gpu.tma.accesses import TmaAccess, match_tma_access
from blockdsl.gpu.tma.tiles import fills_with_zeros
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import sequence, substitute, transform
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import Program, Region, UOp, const, region, results_of
from blockdsl.passes.dce import remove_dead_code

PREFETCH_WORDS = 64  # the most registers of a thread that may hold prefetched tiles
SPARE_WORDS = 64  # the registers that a thread needs besides those of its dots


def pipeline_loops(program: Program, context: Context) -> Program:
    """Pipeline each FOR loop that has more than one stage and a load that can start early."""
    loops = any(effect.op is Op.FOR for effect in all_effects(program.body))
    if not context.options.async_copy or not loops:
        return program
    changed = False

    def pipelined(old: UOp, loop: UOp) -> UOp | None:
        nonlocal changed
        if loop.op is not Op.FOR or loop.operand("trip_count").is_const(1):
            return None
        asked = context.options.num_stages if loop.arg.num_stages is None else loop.arg.num_stages
        body = LoopBody(loop)
        stages = asked - context.fewer_stages
        if asked > 2 and not body.async_dots:  # as in Triton, registers count as one stage
            stages = asked - 1
        loads = _pipelined_loads(body, context) if stages > 1 else {}
        if not loads:
            return None
        changed = True
        if context.chip.async_copy:
            return _Pipeline(Multibuffers(body, loads, stages, context)).build()
        return _prefetch_in_registers(body, list(loads))

    program = program.with_body(transform(program.body, pipelined))
    return remove_dead_code(program) if changed else program


def _pipelined_loads(body: LoopBody, context: Context) -> dict[UOp, TmaAccess | None]:
    """Return the loads to pipeline, each with its TMA form or None. Note why others are not."""
    loads: dict[UOp, TmaAccess | None] = {}
    room = PREFETCH_WORDS * WORD * context.threads
    for load, obstacle in body.obstacles().items():
        pattern, zeros = access_pattern(load, context), fills_with_zeros(load)
        size = load.numel * pattern.itemsize
        if size < context.chip.wave_size * WORD or load.dtype is dtypes.u1:
            continue
        tma = match_tma_access(load, context, body.loop) if zeros and not obstacle else None
        width = pattern.itemsize << pattern.vector
        narrow = width < context.chip.vector_bytes
        if width < WORD and not tma:
            obstacle = obstacle or f"it moves less than {WORD} bytes at a time"
        elif context.chip.async_copy and not zeros:
            obstacle = obstacle or "its `other` is not 0"
        elif context.chip.async_copy and load.arg.cache == ".cg" and narrow and not tma:
            obstacle = obstacle or "cp.async obeys `.cg` only if it moves 16 bytes at a time"
        elif not context.chip.async_copy and size > room:
            obstacle = obstacle or "its block would take too many registers"
        if obstacle:
            context.note(load.loc, f"This load is not pipelined: {obstacle}.")
        else:
            loads[load] = tma
            room -= size
    return loads


def _prefetch_in_registers(body: LoopBody, loads: list[UOp]) -> UOp:
    """Return a loop that loads each tile one iteration early, and carries it in registers."""
    ahead, zero, counter = BackwardSlice(body, loads), body.counter.const_like(0), body.counter
    prologue, first, first_state = ahead.clone(zero, body.has_iteration(zero, 0), ahead.initial)
    state, tiles = ahead.arguments(), [UOp(Op.ARG, load.type) for load in loads]
    prefetches, following, next_state = ahead.clone(
        counter + 1, body.has_iteration(counter, 1), state
    )
    old = body.replaced({load: sequence([], tile) for load, tile in zip(loads, tiles)})
    results = [*old.results, *next_state, *(following[load] for load in loads)]
    loop = body.carrying(
        [*first_state, *(first[load] for load in loads)],
        region([*old.args, *state, *tiles], [*prefetches, *old.effects], results),
    )
    return sequence([*prologue, loop], results_of(loop)[: len(body.carried)])


class _Pipeline:
    """The parts of a pipelined loop. `build` puts them around the old body in some order."""

    def __init__(self, buffers: Multibuffers) -> None:
        self.buffers, self.body, self.stages = buffers, buffers.body, buffers.stages
        self.prologue, first_state = buffers.prologue()
        self.slot, self.phase = UOp(Op.ARG, INT), UOp(Op.ARG, INT)
        wraps, last = self.slot.eq(self.stages - 1), self.stages - 1
        self.next_slot = wraps.where(0, self.slot + 1)
        self.next_phase = wraps.where(self.phase ^ 1, self.phase)
        state, counter = buffers.address_slice.arguments(), self.body.counter
        vacant = self.slot.eq(0).where(last, self.slot - 1)
        self.refill, next_state = buffers.start_copies(
            counter + last, self.body.has_iteration(counter, last), vacant, state
        )
        zero = const(0, dtypes.i32)
        # The initial value, the argument and the next value of each new loop-carried value.
        self.carried = [(zero, self.slot, self.next_slot), (zero, self.phase, self.next_phase)]
        self.carried += zip(first_state, state, next_state)
        self.tiles = buffers.local_loads(self.slot)
        self.replacements = {load: sequence([], tile) for load, tile in self.tiles.items()}

    def _wait_tma(self, ahead: int) -> list[UOp]:
        """Return effects that wait for this iteration's TMA loads, or the next's if `ahead`."""
        if not ahead:
            return self.buffers.wait_tma(const(True, dtypes.u1), self.slot, self.phase)
        exists = self.body.has_iteration(self.body.counter, 1)
        return self.buffers.wait_tma(exists, self.next_slot, self.next_phase)

    def build(self) -> UOp:
        """Choose a schedule, and return what replaces the old loop."""
        buffers = self.buffers
        copied = [*buffers.wait_cp_async(self.stages - 2), do(Op.BARRIER)]
        if self._only_accumulates():
            arrived = self._wait_tma(0)
            head = [*(copied if buffers.cp_async_loads else ()), *arrived]
            effects, results = _left_in_flight(self.body.replaced(self.replacements))
            tail = [do(Op.BARRIER), *self.refill]
            return self._loop([*head, *self.tiles.values(), *effects, *tail], results)
        if leading := self._leading_dot():
            self.prologue += copied
            return self._overlapped(leading)
        old = self.body.replaced(self.replacements)
        arrived = self._wait_tma(0)
        head = [*copied, *self.refill, *arrived, *self.tiles.values()]
        return self._loop([*head, *old.effects], old.results)

    def _loop(self, effects: Sequence[UOp], results: Sequence[UOp]) -> UOp:
        """Return the prologue, a loop with this body, and the epilogue, as one sequence."""
        initial, args, following = zip(*self.carried)
        body = region([*self.body.region.args, *args], effects, [*results, *following])
        loop = self.body.carrying(initial, body)
        values = list(results_of(loop)[: len(results)])
        for at, last in enumerate(results):
            if _stays_in_flight(last):
                values[at] = last.replace(src=[values[at]], arg=0)
        waits = [value for value in values if value.is_effect]
        return sequence([*self.prologue, loop, *waits, *self.buffers.epilogue()], values)

    def _only_accumulates(self) -> bool:
        """Return whether each dot only updates an accumulator, from operands in shared memory."""
        body = self.body
        for dot in body.async_dots:
            acc = dot.operand("acc")
            wait = body.next_values.get(acc)
            if wait is None or wait.op is not AsyncOp.DOT_WAIT or wait.operand("acc") is not dot:
                return False
            alone = len(body.users[wait]) == len(body.users[acc]) == 1
            if not alone or not self.buffers.holds_operands(dot):
                return False
        return bool(body.async_dots)

    def _leading_dot(self) -> UOp | None:
        """Return the first dot, if it feeds the second and has registers to start early."""
        body, context = self.body, self.buffers.context
        if not context.options.overlap or self.stages < 3 or len(body.async_dots) != 2:
            return None
        first, second = body.async_dots
        # The first result is live for two iterations, and in 16 bits as the second's operand.
        words = (first.numel * 5 // 2 + second.numel) // context.threads + SPARE_WORDS
        suits = (
            {first, second} <= set(body.region.effects)
            and first.operand("acc") not in body.varying
            and self.buffers.holds_operands(first)
            and first in toposort([second], lambda node: node.src if node in body.varying else ())
            and words <= context.registers
        )
        return first if suits else None

    def _overlapped(self, leading: UOp) -> UOp:
        """Return a loop that starts the `leading` dot one iteration early, and carries its result.

        The result must be copied before the next such dot overwrites its registers. If its only
        use is to be scaled, the scaled value is carried, and serves as that copy.
        """
        body, buffers, zero = self.body, self.buffers, const(0, dtypes.i32)
        [wait] = body.users[leading]
        value, (user, *others) = wait, body.users[wait]
        if not others and user.op in Group.ALU and set(user.src) & body.varying.keys() == {wait}:
            value = user

        def started(slot: UOp, pending: int) -> tuple[list[UOp], UOp, UOp]:
            tiles = buffers.local_loads(slot)
            dot = leading.with_src(substitute(leading.src, tiles))
            done = _dot_wait(dot, pending)
            return [*tiles.values(), dot], done, substitute([value], {wait: done})[0]

        start, done, first = started(zero, 0)
        arrived = buffers.wait_tma(body.has_iteration(body.counter.const_like(0), 0), zero, zero)
        self.prologue += [*arrived, *start, done]
        start, done, following = started(self.next_slot, 1)
        early = UOp(Op.ARG, value.type)
        self.carried.append((first, early, following))
        self.replacements |= {leading: sequence([]), wait: sequence([], early)}
        if value is not wait:
            self.replacements[value] = early
        old = self.body.replaced(self.replacements)
        second = next(at for at, effect in enumerate(old.effects) if effect.op is AsyncOp.DOT_WAIT)
        head = [*buffers.wait_cp_async(self.stages - 3), do(Op.BARRIER), *self._wait_tma(1)]
        head += [*start, *self.refill, *self.tiles.values()]
        return self._loop([*head, *old.effects[:second], done, *old.effects[second:]], old.results)


def _dot_wait(dot: UOp, pending: int) -> UOp:
    """Return a wait for `dot`, which lets the `pending` newest dots stay in flight."""
    return dot.replace(op=AsyncOp.DOT_WAIT, src=[dot], arg=pending)


def _stays_in_flight(result: UOp) -> bool:
    """Return whether this result of the body is a dot that `_left_in_flight` left running."""
    return result.op is AsyncOp.DOT_WAIT and bool(result.operand("acc").arg.in_place)


def _left_in_flight(body: Region) -> tuple[tuple[UOp, ...], tuple[UOp, ...]]:
    """Return the body's effects and results, waiting only for the previous iteration's dots."""
    waits = [effect for effect in body.effects if effect.op is AsyncOp.DOT_WAIT]
    dots = [wait.operand("acc") for wait in waits]
    new = {dot: dot.replace(arg=dot.arg._replace(in_place=True)) for dot in dots}
    late = {wait: _dot_wait(new[dot], len(waits)) for wait, dot in zip(waits, dots)}
    effects = [new.get(effect, effect) for effect in body.effects if effect not in late]
    return (*effects, *late.values()), tuple(late.get(result, result) for result in body.results)

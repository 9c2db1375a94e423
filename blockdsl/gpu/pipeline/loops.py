"""Software pipelining: a loop's tiles are on their way while it multiplies earlier ones.

With asynchronous copies, each tile gets a ring of `num_stages` slots in shared memory:

    for trip in range(stages - 1): fill(trip)
    for trip in range(trips):
        wait for trip; barrier          # which also shows that all have left the last slot
        fill(trip + stages - 1)         # into that slot; masked off past the end
        acc = dot(fetch(trip), ...)

Products that groups run in the background allow two changes. If they only accumulate, they stay in
flight into the next trip, and the fill moves behind a wait for the previous trip's. If one feeds
another, as in attention, the first runs a trip early, under the work that lies between them.

Without asynchronous copies, the next trip's tiles are loaded into registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.registers import INT, do
from blockdsl.gpu.layouts.coalescing import access_pattern
from blockdsl.gpu.layouts.shared import WORD
from blockdsl.gpu.pipeline.backward_slice import LoopBody, Runner
from blockdsl.gpu.pipeline.multibuffer import Rings
from blockdsl.gpu.tma.transfers import Transfer, fills_with_zeros, find_transfer
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import sequence, substitute, transform
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import Program, Region, UOp, const, region, results_of
from blockdsl.passes.dce import remove_dead_code

PREFETCH_WORDS = 64  # the most registers of a thread that may hold the next trip's tiles
SPARE_WORDS = 64  # the registers that a thread needs besides those of its products


def pipeline_loops(program: Program, context: Context) -> Program:
    loops = any(effect.op is Op.FOR for effect in all_effects(program.body))
    if not context.options.async_copy or not loops:
        return program
    changed = False

    def pipelined(old: UOp, loop: UOp) -> UOp | None:
        nonlocal changed
        if loop.op is not Op.FOR or loop.src[0].is_const(1):
            return None
        asked = context.options.num_stages if loop.arg.num_stages is None else loop.arg.num_stages
        body = LoopBody(loop)
        stages = asked - context.fewer_stages
        if asked > 2 and not body.products:  # as in Triton, registers count as one stage
            stages = asked - 1
        loads = _early_loads(body, context) if stages > 1 else {}
        if not loads:
            return None
        changed = True
        if context.chip.async_copy:
            return _Pipeline(Rings(body, loads, stages, context)).build()
        return _prefetched(body, list(loads))

    program = program.with_body(transform(program.body, pipelined))
    return remove_dead_code(program) if changed else program


def _early_loads(body: LoopBody, context: Context) -> dict[UOp, Transfer | None]:
    """The loads to start early, each with its bulk copy if it can be one."""
    loads: dict[UOp, Transfer | None] = {}
    room = PREFETCH_WORDS * WORD * context.threads
    for load, obstacle in body.obstacles().items():
        pattern, zeros = access_pattern(load, context), fills_with_zeros(load)
        size = load.numel * pattern.itemsize
        if size < context.chip.wave_size * WORD or load.dtype is dtypes.u1:
            continue
        transfer = find_transfer(load, context) if zeros and not obstacle else None
        width = pattern.itemsize << pattern.vector
        narrow = width < context.chip.vector_bytes
        if width < WORD and not transfer:
            obstacle = obstacle or f"it moves less than {WORD} bytes at a time"
        elif context.chip.async_copy and not zeros:
            obstacle = obstacle or "its `other` is not 0"
        elif context.chip.async_copy and load.arg.cache == ".cg" and narrow and not transfer:
            obstacle = obstacle or "only a copy of 16 bytes can obey `.cg`"
        elif not context.chip.async_copy and size > room:
            obstacle = obstacle or "its block would take too many registers"
        if obstacle:
            context.note(load.loc, f"This load is not pipelined: {obstacle}.")
        else:
            loads[load] = transfer
            room -= size
    return loads


def _prefetched(body: LoopBody, loads: list[UOp]) -> UOp:
    """Carry each tile from the trip before."""
    runner, zero = Runner(body, loads), body.counter.const_like(0)
    before, first, state = runner.run(zero, body.has_iteration(zero, 0), runner.initial)
    args, tiles = runner.arguments(), [UOp(Op.ARG, load.type) for load in loads]
    ahead, following, later = runner.run(
        body.counter + 1, body.has_iteration(body.counter, 1), args
    )
    old = body.replaced({load: sequence([], tile) for load, tile in zip(loads, tiles)})
    results = [*old.results, *later, *(following[load] for load in loads)]
    new = region([*old.args, *args, *tiles], [*ahead, *old.effects], results)
    loop = body.loop.with_src((*body.loop.src[:-1], *state, *(first[load] for load in loads), new))
    return sequence([*before, loop], results_of(loop)[: len(body.carried)])


class _Pipeline:
    """The parts of a new loop, which `build` puts around the old body in one of three orders."""

    def __init__(self, rings: Rings) -> None:
        self.rings, self.body, self.stages = rings, rings.body, rings.stages
        self.before, first_state = rings.open()
        self.slot, self.phase = UOp(Op.ARG, INT), UOp(Op.ARG, INT)
        wraps, last = self.slot.eq(self.stages - 1), self.stages - 1
        self.next_slot = wraps.where(0, self.slot + 1)
        self.next_phase = wraps.where(self.phase ^ 1, self.phase)
        state, counter = rings.runner.arguments(), self.body.counter
        vacant = self.slot.eq(0).where(last, self.slot - 1)
        self.refill, next_state = rings.fill(
            counter + last, self.body.has_iteration(counter, last), vacant, state
        )
        zero = const(0, dtypes.i32)
        # Each new carried value: its first value, its argument and its next value.
        self.carried = [(zero, self.slot, self.next_slot), (zero, self.phase, self.next_phase)]
        self.carried += zip(first_state, state, next_state)
        self.tiles = rings.fetch(self.slot)
        self.replacements = {load: sequence([], tile) for load, tile in self.tiles.items()}

    def _arrival(self, ahead: int, first_state: Sequence[UOp]) -> list[UOp]:
        """Wait for the bulk copies of this trip, or with `ahead` of 1 for those of the next."""
        body, state = self.body, self.rings.late_runner.arguments()
        trip, exists, place = body.counter, const(True, dtypes.u1), (self.slot, self.phase)
        if ahead:
            trip, exists = trip + 1, body.has_iteration(trip, 1)
            place = self.next_slot, self.next_phase
        effects, following = self.rings.await_transfers(trip, exists, *place, state)
        self.carried += zip(first_state, state, following)
        return effects

    def build(self) -> UOp:
        rings = self.rings
        copied = [*rings.await_copies(self.stages - 2), do(Op.BARRIER)]
        if self._only_accumulates():
            head = [*(copied if rings.copied else ()), *self._arrival(0, rings.late_runner.initial)]
            effects, results = _left_in_flight(self.body.replaced(self.replacements))
            tail = [do(Op.BARRIER), *self.refill]
            return self._loop([*head, *self.tiles.values(), *effects, *tail], results)
        if leading := self._leading_product():
            self.before += copied
            return self._overlapped(leading)
        old = self.body.replaced(self.replacements)
        arrived = self._arrival(0, rings.late_runner.initial)
        head = [*copied, *self.refill, *arrived, *self.tiles.values()]
        return self._loop([*head, *old.effects], old.results)

    def _loop(self, effects: Sequence[UOp], results: Sequence[UOp]) -> UOp:
        """What stands for the old loop, given the new body."""
        old, (initial, args, following) = self.body.loop, zip(*self.carried)
        body = region([*old.body.args, *args], effects, [*results, *following])
        loop = old.with_src((*old.src[:-1], *initial, body))
        values = [
            _awaited(value, 0) if _stays_in_flight(last) else value
            for value, last in zip(results_of(loop), results)
        ]
        waits = [value for value in values if value.is_effect]
        return sequence([*self.before, loop, *waits, *self.rings.close()], values)

    def _only_accumulates(self) -> bool:
        """Whether each product just adds to a carried sum, from operands that stay in place."""
        body = self.body
        for product in body.products:
            total = body.following.get(product.src[2])
            if total is None or total.op is not AsyncOp.DOT_WAIT or total.src[0] is not product:
                return False
            alone = len(body.users[total]) == len(body.users[product.src[2]]) == 1
            if not alone or not self.rings.hold_operands(product):
                return False
        return bool(body.products)

    def _leading_product(self) -> UOp | None:
        """The first product, if it feeds the next and there is room to run it a trip early."""
        body, context = self.body, self.rings.context
        if not context.options.overlap or self.stages < 3 or len(body.products) != 2:
            return None
        first, second = body.products
        # The first result is held for two trips, and once more in halves as the second's operand.
        words = (first.numel * 5 // 2 + second.numel) // context.threads + SPARE_WORDS
        suits = (
            {first, second} <= set(body.region.effects)
            and first.src[2] not in body.varying
            and self.rings.hold_operands(first)
            and first in toposort([second], lambda node: node.src if node in body.varying else ())
            and words <= context.registers
        )
        return first if suits else None

    def _overlapped(self, leading: UOp) -> UOp:
        """Carry the leading product from the trip before.

        It must be copied out of the way of the next one. If it is first scaled, that is the copy.
        """
        body, rings, zero = self.body, self.rings, const(0, dtypes.i32)
        [wait] = body.users[leading]
        value, (user, *others) = wait, body.users[wait]
        if not others and user.op in Group.ALU and set(user.src) & body.varying.keys() == {wait}:
            value = user

        def started(slot: UOp, pending: int) -> tuple[list[UOp], UOp, UOp]:
            tiles = rings.fetch(slot)
            product = leading.with_src(substitute(leading.src, tiles))
            done = _awaited(product, pending)
            return [*tiles.values(), product], done, substitute([value], {wait: done})[0]

        start, done, first = started(zero, 0)
        trip, state = body.counter.const_like(0), rings.late_runner.initial
        arrived, state = rings.await_transfers(trip, body.has_iteration(trip, 0), zero, zero, state)
        self.before += [*arrived, *start, done]
        start, done, following = started(self.next_slot, 1)
        early = UOp(Op.ARG, value.type)
        self.carried.append((first, early, following))
        self.replacements |= {leading: sequence([]), wait: sequence([], early)}
        if value is not wait:
            self.replacements[value] = early
        old = self.body.replaced(self.replacements)
        second = next(at for at, effect in enumerate(old.effects) if effect.op is AsyncOp.DOT_WAIT)
        head = [*rings.await_copies(self.stages - 3), do(Op.BARRIER), *self._arrival(1, state)]
        head += [*start, *self.refill, *self.tiles.values()]
        return self._loop([*head, *old.effects[:second], done, *old.effects[second:]], old.results)


def _awaited(product: UOp, pending: int) -> UOp:
    return UOp(AsyncOp.DOT_WAIT, product.type, (product,), pending)


def _stays_in_flight(result: UOp) -> bool:
    """Whether a trip's result is one that `_left_in_flight` has made."""
    return result.op is AsyncOp.DOT_WAIT and bool(result.src[0].arg.in_place)


def _left_in_flight(body: Region) -> tuple[tuple[UOp, ...], tuple[UOp, ...]]:
    """Effects and results that wait only for the previous trip's products."""
    waits = [effect for effect in body.effects if effect.op is AsyncOp.DOT_WAIT]
    products = [wait.src[0] for wait in waits]
    new = {x: UOp(x.op, x.type, x.src, x.arg._replace(in_place=True)) for x in products}
    late = {wait: _awaited(new[wait.src[0]], len(waits)) for wait in waits}
    effects = [new.get(effect, effect) for effect in body.effects if effect not in late]
    return (*effects, *late.values()), tuple(late.get(result, result) for result in body.results)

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

import collections
import math

from blockdsl.ir import dtypes
from blockdsl.ir.ops import Loop, Op
from blockdsl.ir.rewrite import sequence, substitute, transform
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import (
    VOID,
    Program,
    Region,
    Type,
    UOp,
    const,
    current_graph,
    region,
    results_of,
)
from blockdsl.passes.dead import remove_dead_code
from blockdsl.simt.access import access_pattern
from blockdsl.simt.bulk import Transfer, find_transfer, is_alone, orders_memory
from blockdsl.simt.context import Context
from blockdsl.simt.groups import FEWEST_COLUMNS, K_BYTES, Operand
from blockdsl.simt.lookahead import Body, Runner
from blockdsl.simt.ops import Space, ThreadOp
from blockdsl.simt.registers import thread_index
from blockdsl.simt.tile_ops import Ring, TileOp
from blockdsl.simt.tiles import WORD

INT = Type(dtypes.i32)
SIGNAL_BYTES = 8
PREFETCH_WORDS = 64  # the most registers of a thread that may hold the next trip's tiles
PROGRAM_WORDS, THREAD_WORDS, SPARE_WORDS = 1 << 16, 255, 64  # registers


def pipeline_loops(program: Program, context: Context) -> Program:
    effects = list(all_effects(program.body))
    if not context.options.async_copy or not any(effect.op is Op.FOR for effect in effects):
        return program
    changed = False

    def pipelined(old: UOp, loop: UOp) -> UOp | None:
        nonlocal changed
        if loop.op is not Op.FOR or loop.src[0].is_const(1):
            return None
        asked = context.options.num_stages if loop.arg.num_stages is None else loop.arg.num_stages
        stages, body = asked - context.fewer_stages, Body(loop)
        loads = [load for load in body.early_loads() if _moves_words(load, context)]
        if context.chip.async_copy:
            loads = [load for load in loads if _fills_with_zeros(load)]
        else:
            loads = _fitting_in_registers(loads, context)
        if stages < 2 or not loads:
            return None
        changed = True
        if context.chip.async_copy:
            return _Pipeline(body, loads, stages, context, effects).build()
        return _prefetched(body, loads)

    program = program.with_body(transform(program.body, pipelined))
    return remove_dead_code(program) if changed else program


def _moves_words(load: UOp, context: Context) -> bool:
    """Neither a copy nor a register in flight can hold less than a word."""
    pattern = access_pattern(load, context)
    enough = load.numel * pattern.itemsize >= context.chip.wave_size * WORD
    return enough and pattern.itemsize << pattern.vector >= WORD and load.dtype is not dtypes.u1


def _fills_with_zeros(load: UOp) -> bool:
    _, mask, other = load.src
    return mask.is_const(True) or (other.is_const(0) and math.copysign(1, other.arg) > 0)


def _fitting_in_registers(loads: list[UOp], context: Context) -> list[UOp]:
    room = PREFETCH_WORDS * WORD * context.threads
    return [load for load in loads if (room := room - load.numel * load.dtype.itemsize) >= 0]


def _prefetched(body: Body, loads: list[UOp]) -> UOp:
    """Carry each tile from the trip before."""
    runner, zero = Runner(body, loads), body.counter.const_like(0)
    before, first, state = runner.run(zero, body.has_trip(zero, 0), runner.initial)
    args, tiles = runner.arguments(), [UOp(Op.ARG, load.type) for load in loads]
    ahead, following, later = runner.run(body.counter + 1, body.has_trip(body.counter, 1), args)
    [old] = substitute(
        [body.region], {load: sequence([], tile) for load, tile in zip(loads, tiles)}
    )
    assert isinstance(old, Region)
    results = [*old.results, *later, *(following[load] for load in loads)]
    new = region([*old.args, *args, *tiles], [*ahead, *old.effects], results)
    loop = body.loop.with_src((*body.loop.src[:-1], *state, *(first[load] for load in loads), new))
    return sequence([*before, loop], results_of(loop)[: len(body.carried)])


def _do(op: ThreadOp | TileOp | Op, *src: UOp, arg: object = None) -> UOp:
    return UOp(op, VOID, src, arg)


class _Pipeline:
    def __init__(
        self, body: Body, loads: list[UOp], stages: int, context: Context, effects: list[UOp]
    ) -> None:
        self.body, self.stages, self.context = body, stages, context
        self.products = [effect for effect in body.effects if effect.op is TileOp.PRODUCT]
        self.transfers: dict[UOp, Transfer] = {}
        self.rings: dict[UOp, UOp] = {}
        for load in loads:
            unordered = is_alone(load, effects) and not any(map(orders_memory, effects))
            if unordered and (transfer := find_transfer(load, context)):
                self.transfers[load] = transfer
            current_graph().location = load.loc
            self.rings[load] = UOp(
                TileOp.RING, INT, (), Ring(load.type, stages, self._inner_axis(load))
            )
        self.copied = [load for load in loads if load not in self.transfers]
        roots = [source for load in self.copied for source in load.src[:2]]
        roots += [x for each in self.transfers.values() for x in (each.wanted, *each.coordinates)]
        self.runner = Runner(body, roots)
        current_graph().location = body.loop.loc
        space = Space(SIGNAL_BYTES * stages, SIGNAL_BYTES, "signals", managed=True)
        self.signals = UOp(ThreadOp.BUFFER, INT, (), space)

    def _inner_axis(self, load: UOp) -> int | None:
        """Of a tile that must be a standard one."""
        if load in self.transfers:
            return self.transfers[load].window.inner
        operands = [Operand.of(x, 0).block for product in self.products for x in product.src[:2]]
        first = access_pattern(load, self.context).order[0]
        inner = next(
            a
            for a, size in enumerate(load.shape)
            if size > 1 and math.prod(load.shape[a + 1 :]) == first
        )
        wide = (
            load.shape[inner] * load.dtype.itemsize >= K_BYTES
            and load.numel // load.shape[inner] >= FEWEST_COLUMNS // 2
        )
        return inner if load in operands and wide else None

    def fill(
        self, trip: UOp, exists: UOp, slot: UOp, state: list[UOp]
    ) -> tuple[list[UOp], list[UOp]]:
        effects, copies, following = self.runner.run(trip, exists, state)
        graph, signal = current_graph(), self.signals + slot * SIGNAL_BYTES
        sends = exists & thread_index().eq(0)
        if self.transfers:
            size = sum(load.numel * load.dtype.itemsize for load in self.transfers)
            effects.append(_do(ThreadOp.SIGNAL_EXPECT, sends, signal, arg=size))
        for load, (window, wanted, coordinates) in self.transfers.items():
            graph.location = load.loc
            wanted, column, row, step = (copies.get(x, x) for x in (wanted, *coordinates))
            step = step if wanted.is_const(True) else wanted.where(step, -1)
            src = (self.rings[load], slot, sends, signal, column, row, step)
            effects.append(_do(TileOp.BULK_FILL, *src, arg=window))
        for load in self.copied:
            graph.location = load.loc
            pointer, mask = (copies.get(source, source) for source in load.src[:2])
            src = (self.rings[load], slot, pointer, mask & exists)
            effects.append(_do(TileOp.FILL, *src, arg=access_pattern(load, self.context)))
        graph.location = self.body.loop.loc
        return [*effects, _do(ThreadOp.COPY_COMMIT)] if self.copied else effects, following

    def copies_landed(self, newer: int) -> list[UOp]:
        """With a barrier after, this shows everyone all but the `newer` last trips' copies."""
        if not self.copied:
            return []
        wait = _do(ThreadOp.COPY_WAIT, *(self.rings[load] for load in self.copied), arg=newer)
        return [wait, _do(ThreadOp.PROXY_FENCE)] if self.products else [wait]

    def transfers_landed(self, exists: UOp, slot: UOp, phase: UOp) -> list[UOp]:
        signal = self.signals + slot * SIGNAL_BYTES
        return [_do(ThreadOp.SIGNAL_WAIT, exists, signal, phase)] if self.transfers else []

    def each_signal(self, op: ThreadOp) -> UOp:
        return _do(op, thread_index().lt(self.stages), self.signals + thread_index() * SIGNAL_BYTES)

    def fetch(self, slot: UOp) -> dict[UOp, UOp]:
        return {
            load: UOp(TileOp.FETCH, load.type, (ring, slot)) for load, ring in self.rings.items()
        }

    def reads_memory_only(self, product: UOp) -> bool:
        """Whether both operands stay in shared memory, untouched, beyond the end of the trip."""
        for operand in (Operand.of(product.src[0], 1), Operand.of(product.src[1], 0)):
            ring = self.rings.get(operand.block)
            if operand.block in self.body.varying and not (ring and operand.reads(ring.arg.inner)):
                return False
        return True

    def only_accumulates(self) -> bool:
        body = self.body
        uses = collections.Counter(source for node in body.varying for source in node.src)
        uses.update(body.region.results)
        for product in self.products:
            total = body.following.get(product.src[2])
            if total is None or total.op is not TileOp.AWAIT or total.src[0] is not product:
                return False
            if uses[total] != 1 or uses[product.src[2]] != 1 or not self.reads_memory_only(product):
                return False
        return bool(self.products)

    def leading_product(self) -> UOp | None:
        """The first product, if it feeds the next and there is room to run it a trip early."""
        if not self.context.options.overlap or self.stages < 3 or len(self.products) != 2:
            return None
        first, second = self.products
        threads = self.context.threads
        words = (first.numel * 5 // 2 + second.numel) // threads + SPARE_WORDS
        suits = (
            {first, second} <= set(self.body.region.effects)
            and first.src[2] not in self.body.varying
            and self.reads_memory_only(first)
            and first in toposort([second], lambda n: n.src if n in self.body.varying else ())
        )
        return first if suits and words <= min(THREAD_WORDS, PROGRAM_WORDS // threads) else None

    def started(self, product: UOp, slot: UOp) -> tuple[list[UOp], UOp]:
        """The effects that start `product` on a slot's tiles, and its wait."""
        tiles = self.fetch(slot)
        copy = product.with_src(substitute(product.src, tiles))
        return [*tiles.values(), copy], UOp(TileOp.AWAIT, copy.type, (copy,), 0)

    def prologue(self) -> tuple[list[UOp], list[UOp]]:
        """Fill every slot but the last."""
        effects = list(self.rings.values())
        if self.transfers:
            ready = [
                self.each_signal(ThreadOp.SIGNAL_INIT),
                _do(ThreadOp.PROXY_FENCE),
                _do(Op.BARRIER),
            ]
            effects += [self.signals, *ready]
        trip, state = UOp(Op.ARG, self.body.trips.type), self.runner.arguments()
        unsigned = dtypes.integer(trip.dtype.bits, signed=False)
        exists = trip.bitcast(unsigned).lt(self.body.trips.bitcast(unsigned))
        fills, following = self.fill(trip, exists, trip.cast(dtypes.i32), state)
        src = (trip.const_like(self.stages - 1), *self.runner.initial)
        loop = UOp(Op.FOR, VOID, (*src, region([trip, *state], fills, following)), Loop())
        return [*effects, loop], list(results_of(loop))

    def build(self) -> UOp:
        body, stages, counter = self.body, self.stages, self.body.counter
        before, first_state = self.prologue()
        zero, always = const(0, dtypes.i32), const(True, dtypes.u1)
        slot, phase, state = UOp(Op.ARG, INT), UOp(Op.ARG, INT), self.runner.arguments()
        wraps = slot.eq(stages - 1)
        next_slot, next_phase = wraps.where(0, slot + 1), wraps.where(phase ^ 1, phase)
        last_slot = slot.eq(0).where(stages - 1, slot - 1)
        refill, next_state = self.fill(
            counter + (stages - 1), body.has_trip(counter, stages - 1), last_slot, state
        )
        carried = [
            (zero, slot, next_slot),
            (zero, phase, next_phase),
            *zip(first_state, state, next_state),
        ]
        tiles = self.fetch(slot)
        replaced = {load: sequence([], tile) for load, tile in tiles.items()}
        head, tail = [*self.copies_landed(stages - 2), _do(Op.BARRIER)], []
        in_flight = self.only_accumulates()
        if in_flight:
            head = [*(head if self.copied else []), *self.transfers_landed(always, slot, phase)]
            tail = [_do(Op.BARRIER), *refill]
        elif leading := self.leading_product():
            start, first = self.started(leading, zero)
            before += [
                *head,
                *self.transfers_landed(body.has_trip(counter.const_like(0), 0), zero, zero),
                *start,
                first,
            ]
            start, following = self.started(leading, next_slot)
            head = [*self.copies_landed(stages - 3), _do(Op.BARRIER), *refill]
            head += [
                *self.transfers_landed(body.has_trip(counter, 1), next_slot, next_phase),
                *start,
            ]
            tail, early = [following], UOp(Op.ARG, leading.type)
            carried.append((first, early, following))
            [wait] = (e for e in body.effects if e.op is TileOp.AWAIT and e.src[0] is leading)
            replaced |= {leading: sequence([]), wait: sequence([], early)}
        else:
            head += [*refill, *self.transfers_landed(always, slot, phase)]
        [old] = substitute([body.region], replaced)
        assert isinstance(old, Region)
        effects, results = _left_in_flight(old) if in_flight else (old.effects, old.results)
        initial, args, following_values = zip(*carried)
        new = region(
            [*old.args, *args],
            [*head, *tiles.values(), *effects, *tail],
            [*results, *following_values],
        )
        loop = body.loop.with_src((*body.loop.src[:-1], *initial, new))
        values = [
            UOp(TileOp.AWAIT, value.type, (value,), 0)
            if in_flight and last.op is TileOp.AWAIT
            else value
            for value, last in zip(results_of(loop), results)
        ]
        after = [value for value in values if value.is_effect]
        if self.copied:
            after.append(self.copies_landed(0)[0])
        if self.transfers:
            after += [_do(Op.BARRIER), self.each_signal(ThreadOp.SIGNAL_DROP)]
        return sequence([*before, loop, *after], values)


def _left_in_flight(body: Region) -> tuple[tuple[UOp, ...], tuple[UOp, ...]]:
    """Effects and results that wait only for the previous trip's products."""
    waits = [effect for effect in body.effects if effect.op is TileOp.AWAIT]
    new = {wait.src[0]: UOp(TileOp.PRODUCT, wait.type, wait.src[0].src, True) for wait in waits}
    late = {wait: UOp(TileOp.AWAIT, wait.type, (new[wait.src[0]],), len(waits)) for wait in waits}
    effects = [new.get(effect, effect) for effect in body.effects if effect not in late]
    return (*effects, *late.values()), tuple(late.get(result, result) for result in body.results)

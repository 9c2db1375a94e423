"""Restructures the loops that accumulate dots, whose tiles were most likely chosen for a GPU.

Such a loop takes a step of 32 or 64 along k, and each of its programs loads operands that its
neighbours have just loaded. The pass splits it into *chunks* of a few hundred values of k:

    for t in range(trips):                 left, right = PANELS(key of a), PANELS(key of b)
        acc = dot(a(t), b(t), acc)    ->   for each chunk:
                                               for t in the chunk:
                                                   the checks, and all else that the loop does
                                                   if left is new: PACK(a(t), left)
                                                   if right is new: PACK(b(t), right)
                                               acc = MATMUL(left, right, acc)

So the sums stay in registers for a whole chunk, and are still added in the order of k. The panels
outlive the program, and a later one with the same key finds them packed (codegen/panels.py).

A thin dot packs only `a`. If its `b` lies along k, each chunk gets a second loop that only streams
`b`, which code generation runs for a few columns at a time. If only the run can tell whether a dot
is thin, the loop gets both versions.

A dot that is not just accumulated, as in attention, stays in its iteration. Its operands are still
kept for later programs.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from blockdsl.analysis.ranges import LoopFacts, Range, range_of
from blockdsl.backends.cpu.ops import SHORT_STRIP, CpuOp, Streaming
from blockdsl.backends.cpu.passes import dot as dots
from blockdsl.backends.cpu.passes.loop_slices import LoopSlices, changeable_memory
from blockdsl.backends.cpu.passes.panels import (
    Chunking,
    Packer,
    Panel,
    is_gather,
    largest_block,
    without_prefetches,
)
from blockdsl.backends.cpu.runtime.abi import CACHE_LINE
from blockdsl.backends.cpu.target import Cpu
from blockdsl.ir.dtypes import i32, i64, integer
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import inline, sequence, transform
from blockdsl.ir.shapes import log2, next_power_of_2
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import VOID, Program, UOp, const, located, location_of, region, results_of
from blockdsl.passes.control import carried
from blockdsl.passes.dce import remove_dead_code

_CHUNK_ROW_BYTES = 1024  # of a packed row of `a`; a strip of those stays in the first-level cache
_CHUNK_BYTES = 256 << 10  # of a chunk of `b`, which stays in the second-level cache
_STREAMED_BYTES = 16 << 10  # of a row of `a`, which a thin product reads again for each column
_KEPT_BYTES = 16 << 20  # of all the panels that a thread keeps for one version of each loop
_MOST_DOTS = 16  # in a kernel that keeps panels; each of up to 3 caches for a dot takes a bit
_ENOUGH_STREAMS = 8  # for the hardware prefetcher alone to keep memory busy
_LEAST_DEPTH = 512  # A shorter sum gains too little from a second version, or from a lookup.

_Replacement = tuple[list[UOp], Sequence[UOp]]  # the effects in a loop's place, and its results


def restructure_dot_loops(program: Program, cpu: Cpu, may_reorder: bool) -> Program:
    if not any(effect.op is Op.FOR for effect in all_effects(program.body)):
        return program
    if not (count := sum(node.op is CpuOp.PARTIAL_DOT for node in toposort([program.body]))):
        return program
    capacity = _KEPT_BYTES // (2 * next_power_of_2(count)) if count <= _MOST_DOTS else 0
    slices = functools.partial(LoopSlices, changeable=changeable_memory(program))

    def chunked(loop: UOp) -> _Replacement:
        return _Chunks(loop, cpu, slices(loop), capacity).build()

    def change(old: UOp, loop: UOp) -> UOp | None:
        if loop.op is not Op.FOR:
            return None
        if not (sums := _accumulations(loop)):
            return _with_kept_operands(loop, cpu, slices(loop), capacity)
        turned = [position for position, dot in sums.items() if dots.has_few_columns(dot)]
        effects, results = _versioned(_with_transposed_sums(loop, turned), chunked, may_reorder)
        values = [x.permute((1, 0)) if n in turned else x for n, x in enumerate(results)]
        return sequence(effects, values)

    # The loads that only the operands used have been copied to where those are packed.
    return remove_dead_code(program.with_body(transform(program.body, change)))


def _accumulations(loop: UOp) -> dict[int, UOp]:
    """Return the dots that only add to what the loop carries, by their positions among those."""
    candidates = {
        position: dot
        for position, (_, arg, dot) in enumerate(carried(loop))
        if dot.op is CpuOp.PARTIAL_DOT and dot.operand("acc") is arg and len(dot.shape) == 2
    }
    if not candidates:
        return {}
    uses = Counter(source for node in toposort([loop.body]) for source in node.src)
    # The region is one user of its argument.
    return {n: x for n, x in candidates.items() if (uses[x], uses[x.operand("acc")]) == (1, 2)}


def _with_transposed_sums(loop: UOp, positions: list[int]) -> UOp:
    """Return the loop with the sums at `positions` carried as their transposes."""
    values = carried(loop)
    for position in positions:
        initial, _, dot = values[position]
        initial = dots.transposed(initial)
        arg = UOp(Op.ARG, initial.type)
        values[position] = initial, arg, dots.transposed_dot(dot, arg)
    return _loop(loop, loop.operand("trip_count"), loop.body.args[0], loop.body.effects, values)


def _loop(
    like: UOp,
    trip_count: UOp,
    counter: UOp,
    effects: Sequence[UOp],
    values: Sequence[tuple[UOp, UOp, UOp]],
) -> UOp:
    """Return a FOR that carries `values`: for each, the initial one, the argument and the next."""
    body = region([counter, *(x[1] for x in values)], effects, [x[2] for x in values])
    return like.with_src([trip_count, *(x[0] for x in values), body])


def _most_trips(loop: UOp) -> int:
    counts = range_of(trip_count := loop.operand("trip_count"))
    return counts.high if counts.low >= 0 else (1 << trip_count.dtype.bits) - 1


def _is_long(loop: UOp, dot: UOp) -> bool:
    return _most_trips(loop) * dot.operand("a").shape[-1] >= _LEAST_DEPTH


def _versioned(loop: UOp, lower: Callable[[UOp], _Replacement], may_reorder: bool) -> _Replacement:
    """Lower a loop whose dots may have only a few rows: in two versions, if only the run can tell.

    Adding in the order of k would halve the speed of such a dot if its b lies along k. So with
    `may_reorder`, this is the one place where a mask changes the order of a sum.
    """
    sums = _accumulations(loop)
    (rows, alone), *others = dict.fromkeys(dot.operands("rows", "alone") for dot in sums.values())
    if (
        others
        or alone.is_const(False)
        or any(dot.shape[0] <= dots.THIN_ROWS or not _is_long(loop, dot) for dot in sums.values())
        or any(effect.op in Group.LOOP for effect in all_effects(loop.body))
    ):
        return lower(loop)
    usual = max(dot.arg.rows for dot in sums.values())
    is_thin = usual <= dots.THIN_ROWS
    if rows.op is Op.CONST and not is_thin:
        return lower(loop)
    (copy,), _ = inline(region((), [loop]), ())
    advice = {"rows": usual if is_thin else SHORT_STRIP, "any_order": may_reorder}
    values = [
        (initial, arg, x.replace(arg=x.arg._replace(**advice)) if n in sums else x)
        for n, (initial, arg, x) in enumerate(carried(copy))
    ]
    thin = _loop(copy, copy.operand("trip_count"), copy.body.args[0], copy.body.effects, values)
    if is_thin:
        return lower(thin)
    arms = (region((), *lower(version)) for version in (thin, loop))
    branch = UOp(Op.IF, VOID, (alone & rows.le(dots.THIN_ROWS), *arms))
    return [branch], results_of(branch)


def _trips(loop: UOp) -> UOp:
    trip_count = loop.operand("trip_count")
    return trip_count.cast(integer(trip_count.dtype.bits, signed=False))


def _rows_of_panels(packed: dots.Packed) -> list[tuple[UOp, UOp]]:
    """Return each operand as the rows that PACK writes, with how many of them are needed."""
    width, panel = packed.packing.width, packed.packing.panel
    b = packed.b.reshape((packed.b.numel // panel, panel))
    return [(packed.a, packed.rows), (b, packed.columns >> log2(width))]


def _with_kept_operands(loop: UOp, cpu: Cpu, slices: LoopSlices, capacity: int) -> UOp | None:
    """Return a loop whose dots take from panels each operand that is worth keeping, if any is."""
    body, trips = loop.body, _trips(loop)
    packer = Packer(slices, Chunking(trips, trips, 1, slices.counter, const(0, i32)), capacity)
    effects, products = list(body.effects), {}
    following: dict[UOp, list[UOp]] = {}  # the effects to put after a load

    def in_body(node: UOp) -> Iterable[UOp]:
        return () if node.op is Op.REGION or (node.is_effect and node not in effects) else node.src

    for dot in located(toposort(body.src, in_body)):
        if dot.op is not CpuOp.PARTIAL_DOT or len(dot.shape) > 2 or not _is_long(loop, dot):
            continue
        if dots.has_few_columns(dot) or dots.streaming_of(dot, cpu) is not None:
            continue
        panels: list[UOp | None] = []
        for block, count in _rows_of_panels(dots.pack(dot, cpu)):
            is_plain = (block.src[0] if block.op is Op.RESHAPE else block).op is Op.LOAD
            if is_plain or slices.loads(count) != [] or not packer.can_keep(block, count):
                panels.append(None)
                continue
            prefetches = len(packer.prefetches)
            panel = packer.pack(block, count, block.shape[1])
            if len(packer.prefetches) > prefetches:
                effects = without_prefetches(effects, panel.loads)
            last = max(panel.loads, key=effects.index)
            following.setdefault(last, []).extend((panel.pack, panel.packed))
            panels.append(panel.packed)
        if any(panels):
            products[dot] = panels
    if not products:
        return None
    now: dict[UOp, UOp] = {}

    def multiply(old: UOp, new: UOp) -> UOp:
        if old in products:
            packed, (a, b) = dots.pack(new, cpu), (x and now[x] for x in products[old])
            depth = const(packed.packing.depth, i32)
            new = packed.matmul(a or packed.a, b or packed.b, new.operand("acc"), depth)
        now[old] = new
        return new

    effects = [x for effect in effects for x in (effect, *following.get(effect, ()))]
    body = region(body.args, [*packer.prefetches, *effects], body.results)
    loop = loop.with_operands(body=transform(body, multiply))
    return sequence([*packer.lookups, loop], results_of(loop))


class _Chunks:
    """Builds the loop over chunks that replaces one loop."""

    def __init__(self, loop: UOp, cpu: Cpu, slices: LoopSlices, capacity: int) -> None:
        self.loop, self.cpu, self.slices = loop, cpu, slices
        self.effects = list(loop.body.effects)
        self.deferred: dict[int, tuple[UOp, Streaming | dots.Packed]] = {}
        lengths = [next_power_of_2(max(_most_trips(loop), 1))]
        for position, dot in _accumulations(loop).items():
            with location_of(dot):
                if (found := self._form(dot)) is not None:
                    self.deferred[position] = dot, found[0]
                    lengths.append(found[1])
        trips, length = _trips(loop), min(lengths)
        chunks = (trips >> log2(length)) + (trips & length - 1).minimum(1)
        chunk, step = self._counter(-(-_most_trips(loop) // length)), self._counter(length)
        self.chunking = Chunking(trips, chunks, length, chunk, step)
        self.count = (trips - (chunk * length).cast(trips.dtype)).minimum(length)  # of iterations
        self.packer = Packer(slices, self.chunking, capacity)
        self.panels: list[Panel] = []
        self.products: list[UOp] = []  # the effects at the end of each chunk

    def _form(self, dot: UOp) -> tuple[Streaming | dots.Packed, int] | None:
        """Return how to compute a dot once for each chunk, and the best length of a chunk."""
        (m, n), k = dot.shape, dot.operand("a").shape[-1]
        if (streaming := dots.streaming_of(dot, self.cpu)) is None:
            packed = dots.pack(dot, self.cpu)
            row = min(_CHUNK_ROW_BYTES, _CHUNK_BYTES // n)
            return packed, max(1, row // (k * packed.a.dtype.itemsize))
        left, right = map(self.slices.loads, dot.operands("a", "b"))
        self.effects = without_prefetches(self.effects, left or [], right)  # It is mostly masked.
        if right is None or any(is_gather(load) and load.numel >= k * n for load in right):
            return None
        row = min(_STREAMED_BYTES, _CHUNK_BYTES * 4 // m)
        length = row // (k * dot.dtype.itemsize)
        return (streaming, length) if streaming.along_k and length > 1 else None

    def _counter(self, limit: int) -> UOp:
        type = self.slices.counter.type
        known = Range(0, max(limit - 1, 0)) if limit <= type.dtype.max else None
        return UOp(Op.ARG, type, (), LoopFacts(known))

    def build(self) -> _Replacement:
        """Return the effects that replace the loop, and its results."""
        loop, counter, values = self.loop, self.slices.counter, carried(self.loop)
        if not self.deferred:
            loop = _loop(loop, loop.operand("trip_count"), counter, self.effects, values)
            return [loop], results_of(loop)
        outer = [UOp(Op.ARG, arg.type, (), arg.arg) for _, arg, _ in values]
        following = {}
        for position, (dot, form) in self.deferred.items():
            with location_of(dot):
                if isinstance(form, Streaming):
                    following[position] = self._streamed(dot, form, outer[position])
                else:
                    following[position] = self._packed(dot, form, outer[position])
        others = [n for n in range(len(values)) if n not in following]
        count, (_, chunks, _, chunk, step) = self.count, self.chunking
        if not others and self.slices.only_loads(x for panel in self.panels for x in panel.loads):
            any_new = functools.reduce(operator.or_, (panel.is_new for panel in self.panels))
            count = any_new.where(count, 0)  # An earlier program has passed the same checks.
        effects = self.effects + [panel.pack for panel in self.panels]
        inner = self._iterations(count, step, effects, [(outer[n], *values[n][1:]) for n in others])
        following.update(zip(others, results_of(inner)))
        values = [(values[n][0], outer[n], following[n]) for n in range(len(values))]
        effects = [*self.packer.prefetches, inner, *self.products]
        loop = _loop(loop, chunks.cast(counter.dtype), chunk, effects, values)
        return [*self.packer.lookups, loop], results_of(loop)

    def _iterations(
        self, count: UOp, step: UOp, effects: list[UOp], values: list[tuple[UOp, UOp, UOp]]
    ) -> UOp:
        """Return a loop over the chunk's iterations, with copies of the old loop's `effects`."""
        args = [arg for _, arg, _ in values]
        old = region([self.slices.counter, *args], effects, [last for _, _, last in values])
        effects, results = inline(old, [self.chunking.chunk * self.chunking.length + step, *args])
        values = [(initial, arg, last) for (initial, arg, _), last in zip(values, results)]
        return _loop(self.loop, count.cast(step.dtype), step, effects, values)

    def _pack(self, block: UOp, count: UOp, keep: bool) -> tuple[UOp, int]:
        """Pack an operand in each iteration. Return the chunk's panel, and its rows' pitch."""
        # The extra line keeps the rows out of each other's cache sets.
        pitch = block.shape[1] * self.chunking.length + CACHE_LINE // block.dtype.itemsize
        self.panels.append(panel := self.packer.pack(block, count, pitch, keep))
        self.effects = without_prefetches(self.effects, panel.loads)
        self.products.append(panel.packed)
        return panel.packed, pitch

    def _packed(self, dot: UOp, packed: dots.Packed, acc: UOp) -> UOp:
        """Pack both operands of a dot in each iteration, and multiply them once for the chunk."""
        keep, old = _is_long(self.loop, dot), packed.packing
        (a, pitch), (b, panel) = (self._pack(*rows, keep) for rows in _rows_of_panels(packed))
        packing = old._replace(depth=old.depth * self.chunking.length, pitch=pitch, panel=panel)
        return packed._replace(packing=packing).matmul(a, b, acc, self.count.cast(i32) * old.depth)

    def _streamed(self, dot: UOp, streaming: Streaming, acc: UOp) -> UOp:
        """Pack the left operand of a thin dot, and stream the right one in a loop of its own."""
        a, b = dots.streamed_operands(dot, streaming)
        start, pitch = self._pack(a, dots.streamed_rows(dot, streaming), _is_long(self.loop, dot))
        step, arg = self._counter(self.chunking.length), UOp(Op.ARG, acc.type)
        left = start.index(step.cast(i64) * a.shape[-1])
        product = dots.streamed(dot, streaming._replace(pitch=pitch), left, b, arg)
        effects = self.slices.loads(b) or []
        self.effects, block = without_prefetches(self.effects, effects), largest_block(effects)
        if streaming.copies < _ENOUGH_STREAMS and block and block.shape == b.shape:
            origin, row_stride, _ = block.src  # The next few columns are read next.
            ahead = block.with_operands(origin=origin.index(row_stride * streaming.copies))
            if self.slices.loads(ahead) == []:
                effects = [UOp(CpuOp.PREFETCH, VOID, (ahead,)), *effects]
        self.products.append(self._iterations(self.count, step, effects, [(acc, arg, product)]))
        return results_of(self.products[-1])[0]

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
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from blockdsl.analysis.aliasing import base_pointers
from blockdsl.analysis.ranges import LoopFacts, Range, range_of
from blockdsl.backends.cpu.ops import (
    SHORT_STRIP,
    CpuOp,
    Panels,
    PanelState,
    Placement,
    Streaming,
    has_contiguous_rows,
    has_scalar_origin,
)
from blockdsl.backends.cpu.passes import dot as dots
from blockdsl.backends.cpu.passes.loop_slices import LoopSlices, changeable_memory
from blockdsl.backends.cpu.runtime.abi import CACHE_LINE
from blockdsl.backends.cpu.target import Cpu
from blockdsl.ir.dtypes import PointerType, i32, i64, integer, pointee, u1, u64
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import inline, sequence, transform
from blockdsl.ir.shapes import log2, next_power_of_2
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import VOID, Program, Type, UOp, const, location_of, region, results_of
from blockdsl.passes.control import carried

_CHUNK_ROW_BYTES = 1024  # of a packed row of `a`; a strip of those stays in the first-level cache
_CHUNK_BYTES = 256 << 10  # of a chunk of `b`, which stays in the second-level cache
_STREAMED_BYTES = 16 << 10  # of the rows of `a` that a thin product reads again for each column
_KEPT_BYTES = 16 << 20  # of all the panels that a thread keeps
_MOST_KEPT = 32  # operands in one kernel
_ENOUGH_STREAMS = 8  # for the hardware prefetcher alone to keep memory busy
_LEAST_DEPTH = 512  # A shorter sum gains too little from a second version, or from a lookup.


def restructure_dot_loops(program: Program, cpu: Cpu) -> Program:
    loops = [effect for effect in all_effects(program.body) if effect.op is Op.FOR]
    count = sum(x.op is CpuOp.PARTIAL_DOT for loop in loops for x in loop.body.results)
    if not count:
        return program
    share = _KEPT_BYTES // (2 * next_power_of_2(count)) if 2 * count <= _MOST_KEPT else 0
    slices = functools.partial(LoopSlices, changeable=changeable_memory(program))

    def chunked(loop: UOp) -> tuple[list[UOp], Sequence[UOp]]:
        return _Chunks(loop, cpu, slices(loop), share).build()

    def change(old: UOp, loop: UOp) -> UOp | None:
        if loop.op is not Op.FOR or not (sums := _accumulations(loop)):
            return None
        turned = [position for position, dot in sums.items() if dots.has_few_columns(dot)]
        effects, results = _versioned(_with_transposed_sums(loop, turned), chunked)
        values = [x.permute((1, 0)) if n in turned else x for n, x in enumerate(results)]
        return sequence(effects, values)

    return program.with_body(transform(program.body, change))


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


def _versioned(
    loop: UOp, lower: Callable[[UOp], tuple[list[UOp], Sequence[UOp]]]
) -> tuple[list[UOp], Sequence[UOp]]:
    """Lower a loop, with a second version if its dots may turn out to have only a few rows."""
    sums = _accumulations(loop)
    (rows, alone), *others = dict.fromkeys(dot.operands("rows", "alone") for dot in sums.values())
    if (
        others
        or alone.is_const(False)
        or rows.op is Op.CONST
        or any(dot.arg.rows <= dots.THIN_ROWS or not _is_long(loop, dot) for dot in sums.values())
        or any(effect.op in Group.LOOP for effect in all_effects(loop.body))
    ):
        return lower(loop)
    (copy,), _ = inline(region((), [loop]), ())
    values = [
        (initial, arg, x.replace(arg=x.arg._replace(rows=SHORT_STRIP)) if n in sums else x)
        for n, (initial, arg, x) in enumerate(carried(copy))
    ]
    thin = _loop(copy, copy.operand("trip_count"), copy.body.args[0], copy.body.effects, values)
    arms = (region((), *lower(version)) for version in (thin, loop))
    branch = UOp(Op.IF, VOID, (alone & rows.le(dots.THIN_ROWS), *arms))
    return [branch], results_of(branch)


class _Panel(NamedTuple):
    """Where the current chunk of an operand is packed. `is_new` says that it is still to pack."""

    start: UOp
    is_new: UOp


class _Chunks:
    """Builds the loop over chunks that replaces one loop."""

    def __init__(self, loop: UOp, cpu: Cpu, slices: LoopSlices, share: int) -> None:
        self.loop, self.cpu, self.slices, self.share = loop, cpu, slices, share
        self.effects = list(loop.body.effects)
        self.deferred: dict[int, tuple[UOp, Streaming | dots.Packed]] = {}
        lengths = []
        for position, dot in _accumulations(loop).items():
            with location_of(dot):
                if (found := self._form(dot)) is not None:
                    self.deferred[position] = dot, found[0]
                    lengths.append(found[1])
        self.length = min([*lengths, next_power_of_2(max(_most_trips(loop), 1))])  # in iterations
        trip_count = loop.operand("trip_count")
        self.trips = trip_count.cast(integer(trip_count.dtype.bits, signed=False))
        self.chunks = (self.trips >> log2(self.length)) + (self.trips & self.length - 1).minimum(1)
        self.chunk = self._counter(-(-_most_trips(loop) // self.length))
        self.first = self.chunk * self.length
        self.count = (self.trips - self.first.cast(self.trips.dtype)).minimum(self.length)
        self.step = self._counter(self.length)  # the iteration within the chunk
        self.lookups: list[UOp] = []  # before the loop over chunks
        self.prefetches: list[UOp] = []  # at the start of each chunk
        self.packs: list[UOp] = []  # at the end of each iteration
        self.products: list[UOp] = []  # at the end of each chunk
        self.kept_loads: list[UOp] = []
        self.any_new = const(False, u1)

    def _form(self, dot: UOp) -> tuple[Streaming | dots.Packed, int] | None:
        """Return how to compute a dot once for each chunk, and the best length of a chunk."""
        (m, n), k = dot.shape, dot.operand("a").shape[-1]
        if (streaming := dots.streaming_of(dot, self.cpu)) is None:
            packed = dots.pack(dot, self.cpu)
            row = min(_CHUNK_ROW_BYTES, _CHUNK_BYTES // n)
            return packed, max(1, row // (k * packed.a.dtype.itemsize))
        self._drop_prefetches(dot.operand("a"), but=dot.operand("b"))  # Most of it is masked off.
        row = min(_STREAMED_BYTES // streaming.height, _CHUNK_BYTES * 4 // m)
        length = row // (k * dot.dtype.itemsize)
        loads = self.slices.loads(dot.operand("b"))
        if loads is None or any(_is_gather(load) and load.numel >= k * n for load in loads):
            return None
        return (streaming, length) if streaming.along_k and length > 1 else None

    def _drop_prefetches(self, operand: UOp, but: UOp | None = None) -> None:
        """Remove the loop's prefetches from the arrays that one operand reads, and not another."""
        left, right = (
            {base_pointers(load.operand("pointer")) for load in (x and self.slices.loads(x)) or ()}
            for x in (operand, but)
        )
        self.effects = [
            effect
            for effect in self.effects
            if effect.op is not CpuOp.PREFETCH or base_pointers(effect.src[0]) not in left - right
        ]

    def _counter(self, limit: int) -> UOp:
        type = self.slices.counter.type
        known = Range(0, max(limit - 1, 0)) if limit <= type.dtype.max else None
        return UOp(Op.ARG, type, (), LoopFacts(known))

    def build(self) -> tuple[list[UOp], Sequence[UOp]]:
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
        count = self.count
        if not others and self.slices.only_loads(self.kept_loads):
            count = self.any_new.where(count, 0)  # An earlier program has passed the same checks.
        kept = [(outer[n], *values[n][1:]) for n in others]
        inner = self._iterations(count, self.step, self.effects + self.packs, kept)
        following.update(zip(others, results_of(inner)))
        values = [(values[n][0], outer[n], following[n]) for n in range(len(values))]
        effects = [*self.prefetches, inner, *self.products]
        chunks = _loop(loop, self.chunks.cast(counter.dtype), self.chunk, effects, values)
        return [*self.lookups, chunks], results_of(chunks)

    def _iterations(
        self, count: UOp, step: UOp, effects: list[UOp], values: list[tuple[UOp, UOp, UOp]]
    ) -> UOp:
        """Return a loop over the chunk's iterations, with copies of the old loop's `effects`."""
        args = [arg for _, arg, _ in values]
        old = region([self.slices.counter, *args], effects, [last for _, _, last in values])
        effects, results = inline(old, [self.first + step, *args])
        values = [(initial, arg, last) for (initial, arg, _), last in zip(values, results)]
        return _loop(self.loop, count.cast(step.dtype), step, effects, values)

    def _packed(self, dot: UOp, packed: dots.Packed, acc: UOp) -> UOp:
        """Pack both operands of a dot in each iteration, and multiply them once for the chunk."""
        (m, n), k, old = dot.shape, packed.a.shape[-1], packed.packing
        # The extra line keeps the rows, and the panels, out of each other's cache sets.
        pitch = k * self.length + CACHE_LINE // packed.a.dtype.itemsize
        panel = old.panel * self.length + CACHE_LINE // packed.b.dtype.itemsize
        panels = packed.columns >> log2(old.width)
        keep = _is_long(self.loop, dot)
        a = self._pack(packed.a.reshape((m, k)), packed.rows, pitch, keep)
        b = self._pack(packed.b.reshape((n // old.width, old.panel)), panels, panel, keep)
        packing = old._replace(depth=old.depth * self.length, pitch=pitch, panel=panel)
        depth = self.count.cast(i32) * old.depth
        return packed._replace(packing=packing).matmul(a, b, acc, depth)

    def _streamed(self, dot: UOp, streaming: Streaming, acc: UOp) -> UOp:
        """Pack the left operand of a thin dot, and stream the right one in a loop of its own."""
        a, b = dots.streamed_operands(dot, streaming)
        pitch = a.shape[-1] * self.length + CACHE_LINE // a.dtype.itemsize
        start = self._pack(a, dots.streamed_rows(dot, streaming), pitch, keep=True)
        step, arg = self._counter(self.length), UOp(Op.ARG, acc.type)
        left = start.index(step.cast(i64) * a.shape[-1])
        product = dots.streamed(dot, streaming._replace(pitch=pitch), left, b, arg)
        effects = self.slices.loads(b) or []
        self._drop_prefetches(b)
        block = _largest_block(effects)
        if streaming.copies < _ENOUGH_STREAMS and block and block.shape == b.shape:
            origin, row_stride, _ = block.src  # The next few columns are read next.
            ahead = block.with_operands(origin=origin.index(row_stride * streaming.copies))
            if self.slices.loads(ahead) == []:
                effects = [UOp(CpuOp.PREFETCH, VOID, (ahead,)), *effects]
        self.products.append(self._iterations(self.count, step, effects, [(acc, arg, product)]))
        return results_of(self.products[-1])[0]

    def _pack(self, block: UOp, count: UOp, pitch: int, keep: bool) -> UOp:
        """Append the first `count` rows of `block` to those of a panel, in each iteration.

        Return the start of the panel, as it is once the chunk's iterations have run.
        """
        loads = self.slices.loads(block)
        key = self.slices.key(block, count) if keep and loads is not None else None
        panel = self._panel(block, block.shape[0] * pitch * block.dtype.itemsize, key)
        start = panel.start.index(self.step.cast(i64) * block.shape[1])
        pack = UOp(CpuOp.PACK, VOID, (block, start, count), Placement(pitch))
        if not panel.is_new.is_const(True):  # It gets loads of its own, which a hit skips.
            assert loads is not None
            own = [load for load in loads if not _is_gather(load)]
            effects, _ = inline(region((), [*own, pack]), ())
            pack = UOp(Op.IF, VOID, (panel.is_new, region((), effects), region((), [])))
            self.kept_loads += loads
        self.packs.append(pack)
        self.any_new |= panel.is_new
        self._drop_prefetches(block)
        self._prefetch(loads or [], panel.is_new)
        self.products.append(UOp(CpuOp.PACKED, panel.start.type, (panel.start,)))
        return self.products[-1]

    def _panel(self, block: UOp, size: int, key: list[UOp] | None) -> _Panel:
        """Look up the panel of an operand whose chunks have `size` bytes each."""
        size += -size % CACHE_LINE
        pointer = PointerType(block.dtype)
        if key is None or size > self.share:
            self.lookups.append(UOp(CpuOp.PANELS, Type(u64), (), Panels(size, 0)))
            return _Panel(self.lookups[-1].bitcast(pointer), const(True, u1))
        words = (self.trips.cast(u64), *map(_as_word, key))
        found = UOp(
            CpuOp.PANELS, Type(u64), (self.chunks.cast(u64), *words), Panels(size, self.share)
        )
        self.lookups.append(found)
        offset = (found & PanelState.KEPT).ne(0).where(self.chunk.cast(u64) * size, 0)
        start = ((found & -CACHE_LINE) + offset).bitcast(pointer)
        return _Panel(start, (found & PanelState.NEW).ne(0))

    def _prefetch(self, loads: list[UOp], is_new: UOp) -> None:
        """Prefetch what the next chunk will pack, while this one is multiplied."""
        if (block := _largest_block(loads)) is None:
            return
        origin, *strides = block.src
        ahead = [self.slices.at(origin, self.first + (self.length + n)) for n in (0, 1)]
        if None in ahead or any(self.slices.at(x, self.first) is not x for x in strides):
            return
        start, following = (x.bitcast(i64) for x in ahead if x is not None)
        stride = (following - start) >> log2(pointee(origin.dtype).itemsize)
        wanted = is_new & (self.chunk + 1).cast(self.chunks.dtype).lt(self.chunks)
        *outer, last = (*strides[:-1], stride, strides[-1])
        sources = (start.bitcast(origin.dtype), *(wanted.where(x, 0) for x in outer), last)
        shape = (*block.shape[:-1], self.length, block.shape[-1])
        chunk = UOp(CpuOp.STRIDED, Type(block.dtype, shape), sources)
        self.prefetches.append(UOp(CpuOp.PREFETCH, VOID, (chunk,)))


def _is_gather(load: UOp) -> bool:
    """Return whether a load checks each lane as it goes, so that a copy would repeat its work."""
    evenly = (CpuOp.STRIDED, CpuOp.GUARDED, CpuOp.RUNS)
    return bool(load.shape) and load.operand("pointer").op not in evenly


def _largest_block(loads: list[UOp]) -> UOp | None:
    """Return the usual pointers of the largest of `loads`, if they are evenly spaced rows."""
    pointers = [load.operand("pointer") for load in loads]
    block = max(pointers, key=lambda x: math.prod(x.shape), default=None)
    if block is not None and block.op is CpuOp.GUARDED:
        block = block.operand("usual")
    return block if block and has_scalar_origin(block) and has_contiguous_rows(block) else None


def _as_word(scalar: UOp) -> UOp:
    if scalar.dtype.is_ptr():
        return scalar.bitcast(u64)
    if scalar.dtype.is_floating():
        scalar = scalar.bitcast(integer(scalar.dtype.bits, signed=False))
    return scalar.cast(u64)

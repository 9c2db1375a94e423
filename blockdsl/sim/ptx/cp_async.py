"""`cp.async`: each thread's asynchronous copies from global to shared memory, and their groups."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.async_groups import AsyncGroups
from blockdsl.sim.batch import Batch, Unit
from blockdsl.sim.happens_before import Access
from blockdsl.sim.lanes import Array, Lanes, some
from blockdsl.sim.memory import check_alignment
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.datatypes import PRED, U32, integer_literal
from blockdsl.sim.ptx.instruction import Instruction, decodes
from blockdsl.sim.ptx.spaces import SHARED, resolve


class InFlightCopy:
    """An asynchronous copy into shared memory. It gets what its source holds when it completes."""

    def __init__(self, batch: Batch, access: Access, fetch: Callable[[], Array]) -> None:
        self.batch = batch
        self.access = access
        self.fetch = fetch
        self.version = batch.memory.version
        self.unfinished = np.arange(len(access.chunks))
        self.ticket = batch.shared.begin_write(access, fetch())

    def complete(self, done: Array | None = None, agent: int | None = None) -> None:
        """Complete the unfinished rows that `done` selects; by default, all of them."""
        rows = self.unfinished if done is None else self.unfinished[done]
        self.unfinished = rows[:0] if done is None else self.unfinished[~done]
        access = self.access if len(rows) == len(self.access.chunks) else self.access.select(rows)
        if agent is not None:
            access = access._replace(agents=np.full(len(rows), agent))
        if self.batch.memory.version != self.version:
            self.batch.shared.poke(access, self.fetch()[rows], None)
        self.batch.shared.finish_write(self.ticket, access)


class CpAsyncGroups(Unit):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.groups = AsyncGroups(batch.geometry.size)


@decodes("cp.async")
def _copy(instruction: Instruction) -> Step:
    """Decode `cp.async`. Its src-size or ignore-src operand limits the read; the rest is zeros."""
    sizes = (4, 8, 16) if instruction.need("ca", "cg") == "ca" else (16,)
    instruction.need(*SHARED)
    instruction.need("global")
    has_policy = instruction.flag("L2::cache_hint")
    instruction.ignore("L2::")
    texts = instruction.operands(3 + has_policy, 4 + has_policy)
    target, source = instruction.address(texts[0]), instruction.address(texts[1])
    size, limit = integer_literal(texts[2]), texts[3] if texts[-1] else texts[2]
    if size not in sizes:
        raise instruction.unknown(f"it cannot copy {size} bytes")
    declared = instruction.statement.scope.find(limit.lstrip("!"))
    is_predicate = declared is not None and declared[1].type is PRED
    slot = instruction.source(limit, PRED if is_predicate else U32)

    def step(batch: Batch, lanes: Lanes) -> None:
        lengths = batch.registers.defined(slot, lanes, "a copy's size")
        lengths = lanes.pick(~lengths * size if is_predicate else lengths)
        if some(lengths > size):
            raise KernelFault(f"a copy of {size} bytes cannot read {lengths.max()}")
        reading = lanes.where(lanes.spread(lengths != 0))
        starts = resolve(batch, reading, source, "global") if reading else np.zeros(0, np.int64)
        fetch = _fetcher(batch, lengths, size, lanes.index, source.slot, starts)
        addresses = resolve(batch, lanes, target, "shared")
        copy = InFlightCopy(batch, batch.shared_access("copy", addresses, size, lanes.index), fetch)
        batch.unit(CpAsyncGroups).groups.add(batch.site(), lanes.index, copy.complete)

    return step


def _fetcher(
    batch: Batch, lengths: Array, size: int, threads: Array, slot: int, addresses: Array
) -> Callable[[], Array]:
    """Return a function that reads `lengths` bytes for each thread.

    `addresses` covers only the threads whose length is not zero.
    """
    reading = lengths != 0
    if not len(addresses):
        return lambda: np.zeros((len(lengths), size), np.uint8)
    if not some(lengths[reading] != size):
        where = reading
        window = batch.global_access("load", addresses, size, threads[reading], slot)
    else:  # byte by byte, since the rest of a short copy may be out of bounds
        check_alignment(addresses, size, threads[reading], batch.geometry, "global load")
        batch.counters.note_access(batch.pc, "global load", addresses, size, threads[reading])
        where = np.arange(size) < lengths[:, None]
        each = (addresses[:, None] + np.arange(size))[where[reading]]
        origin, owners = batch.registers.origins.get(slot), threads.repeat(lengths)
        window = batch.memory.window("load", each, 1, origin, owners, batch.geometry)

    def fetch() -> Array:
        rows = np.zeros((len(lengths), size), np.uint8)
        rows[where] = window.read() if where.ndim == 1 else window.read()[:, 0]
        return rows

    return fetch


@decodes("cp.async.commit_group")
def _commit(instruction: Instruction) -> Step:
    return lambda batch, lanes: batch.unit(CpAsyncGroups).groups.commit(lanes)


@decodes("cp.async.wait_group")
def _wait(instruction: Instruction) -> Step:
    newest = integer_literal(instruction.operands(1)[0])
    return lambda batch, lanes: batch.unit(CpAsyncGroups).groups.wait(lanes, newest)


@decodes("cp.async.wait_all")
def _wait_for_all(instruction: Instruction) -> Step:
    instruction.earlier.append(lambda batch, lanes: batch.unit(CpAsyncGroups).groups.commit(lanes))
    return lambda batch, lanes: batch.unit(CpAsyncGroups).groups.wait(lanes, 0)

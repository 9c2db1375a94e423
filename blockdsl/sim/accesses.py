"""Loads, stores and atomics in each kind of memory, for every instruction set.

An instruction works out a `Request`. Data moves as bytes, a row for each thread, along with their
undefined bits, or None if there are none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Array, some, some_along

# From the rows that memory holds, and the operands' rows, to the rows that replace them.
Update = Callable[..., Array]


class Request(NamedTuple):
    """`size` bytes at an int64 address for each of `threads`."""

    memory: str  # "global", "shared" or "local"
    addresses: Array
    size: int
    threads: Array
    slot: int  # the register that knows which argument the addresses came from
    # None for an ordinary access. Any other is no race with others of its kind, and has this
    # ordering between blocks: "relaxed" if it is only volatile, or if its scope is one block.
    ordering: str | None = None


def load(batch: Batch, request: Request) -> tuple[Array, Array | None]:
    memory, addresses, size, threads, slot, ordering = request
    if memory == "local":
        return batch.private.load(addresses, size, threads)
    if memory == "shared":
        access = batch.shared_access("load", addresses, size, threads)
        return batch.shared.load(access, atomic=bool(ordering))
    return batch.global_access("load", addresses, size, threads, slot, ordering).read(), None


def store(batch: Batch, request: Request, rows: Array, undefined: Array | None) -> None:
    memory, addresses, size, threads, slot, ordering = request
    if memory == "local":
        batch.private.store(addresses, rows, undefined, threads)
    elif memory == "shared":
        access = batch.shared_access("store", addresses, size, threads)
        batch.shared.store(access, rows, undefined, atomic=bool(ordering))
    else:
        window = batch.global_access("store", addresses, size, threads, slot, ordering, rows)
        batch.registers.refuse_undefined(undefined, threads, "the value stored")
        window.write(rows)


def atomic(
    batch: Batch,
    request: Request,
    update: Update,
    operands: Sequence[tuple[Array, Array | None]],
    overwrites: bool = False,
) -> tuple[Array, Array | None]:
    """Give what each thread saw. `overwrites` says that `update` ignores what memory holds."""
    memory, addresses, size, threads, slot, ordering = request
    for _rows, undefined in operands:
        batch.registers.refuse_undefined(undefined, threads, "an atomic's operand")
    values = [rows for rows, _undefined in operands]
    if memory == "local":
        raise KernelFault("an atomic cannot work on local memory")
    if memory == "global":
        window = batch.global_access("atomic", addresses, size, threads, slot, ordering)
        current = window.read()
        seen, final = apply_in_order(update, addresses, current, values)
        if some(final != current):  # a failed attempt at a lock is no progress
            window.write(final)
        return seen, None
    access = batch.shared_access("atomic", addresses, size, threads)
    current, undefined = batch.shared.load(access, atomic=True)
    seen, final = apply_in_order(update, access.chunks, current, values)
    if undefined is not None:  # one undefined bit spoils its whole row
        undefined = some_along(undefined)[:, None] * np.full(size, 0xFF, np.uint8)
    batch.shared.store(access, final, None if overwrites else undefined, atomic=True)
    return seen, undefined


def on_bytes(function: Callable[..., Array], dtype: np.dtype[Any]) -> Update:
    """`function` of arrays of `dtype`, as one of rows of bytes."""
    return lambda *rows: function(*[row.view(dtype) for row in rows]).view(np.uint8)


def apply_in_order(
    update: Update, addresses: Array, current: Array, operands: Sequence[Array]
) -> tuple[Array, Array]:
    """Run atomics in the order of their rows; give what each saw, and what its address ends as.

    `current` is what memory held at each row's address. Rows go in turns, each of which takes the
    next row of every address.
    """
    order = addresses.argsort(kind="stable")
    starts = np.ones(len(order), bool)
    starts[1:] = addresses[order[1:]] != addresses[order[:-1]]
    if starts.all():
        return current, update(current, *operands)
    heads, cell = starts.nonzero()[0], starts.cumsum() - 1
    turn = np.arange(len(order)) - heads[cell]
    by_turn = turn.argsort(kind="stable")
    cells, seen, final = current[order[heads]], np.empty_like(current), np.empty_like(current)
    for taking in np.split(by_turn, np.bincount(turn).cumsum()[:-1]):
        rows, where = order[taking], cell[taking]
        seen[rows] = old = cells[where]
        cells[where] = update(old, *[values[rows] for values in operands])
    final[order] = cells[cell]
    return seen, final

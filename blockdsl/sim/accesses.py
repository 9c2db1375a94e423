"""Loads, stores and atomics in global, shared and local memory, for every instruction set.

An instruction builds a `Request`. Data moves as bytes, with a row for each thread. Beside it goes a
mask of its undefined bits, or None if there are none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Array, some, some_along

# An atomic's operation: it takes the old rows of memory and the operands, and returns the new rows.
Update = Callable[..., Array]


class Request(NamedTuple):
    """An access of `size` bytes, at an int64 address for each of `threads`."""

    memory: str  # "global", "shared" or "local"
    addresses: Array
    size: int
    threads: Array
    slot: int  # the address register, whose origin is the argument that it points into
    # None for an ordinary access. Otherwise the access is atomic or volatile, does not race with
    # others like it, and has this memory ordering between blocks. That is "relaxed" if it is only
    # volatile, or if its scope is one block.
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
    """Run an atomic, and return the old value that each thread saw, with its undefined bits.

    `overwrites` says that `update` ignores the old value.
    """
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
        if some(final != current):  # a failed attempt at a lock must not count as progress
            window.write(final)
        return seen, None
    access = batch.shared_access("atomic", addresses, size, threads)
    current, undefined = batch.shared.load(access, atomic=True)
    seen, final = apply_in_order(update, access.chunks, current, values)
    if undefined is not None:  # one undefined bit makes its whole row undefined
        undefined = some_along(undefined)[:, None] * np.full(size, 0xFF, np.uint8)
    batch.shared.store(access, final, None if overwrites else undefined, atomic=True)
    return seen, undefined


def on_bytes(function: Callable[..., Array], dtype: np.dtype[Any]) -> Update:
    """Adapt `function`, which works on arrays of `dtype`, to work on rows of bytes."""
    return lambda *rows: function(*[row.view(dtype) for row in rows]).view(np.uint8)


def apply_in_order(
    update: Update, addresses: Array, current: Array, operands: Sequence[Array]
) -> tuple[Array, Array]:
    """Run atomics in row order. Return each row's old value, and its address's final value.

    `current` is what memory held at each row's address. The rows run in rounds, each of which takes
    the next row of every address.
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

"""The numbering of threads when several blocks run at once, and sets of such threads.

A batch of blocks is one flat row of lanes: block after block, each padded to whole warps. Every
per-thread value in the simulator is a NumPy array over that row, or of length 1 if it is uniform.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from blockdsl.forks import cached_property

Array = npt.NDArray[Any]
Triple = tuple[int, int, int]

UNSIGNED: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# A dtype for each access size, so that an access is a single NumPy gather or scatter.
CHUNK: dict[int, np.dtype[Any]] = {**UNSIGNED, 16: np.dtype("V16"), 32: np.dtype("V32")}


def some(mask: Array) -> bool:
    """Return `mask.any()`, at a third of its cost on short arrays."""
    return bool(np.count_nonzero(mask))


def some_along(mask: Array, axis: int = 1) -> Array:
    found: Array = np.logical_or.reduce(mask, axis=axis)
    return found


def first(mask: Array) -> int:
    """Return the index of the first row that is not all zeros."""
    return int(np.nonzero(mask)[0][0])


def coordinates(index: Array, shape: Triple) -> tuple[Array, Array, Array]:
    """Return the x, y and z of flat indices, in which x varies fastest."""
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


class Geometry:
    """Maps each lane of a batch to its block, warp and thread."""

    def __init__(self, grid: Triple, shape: Triple, warp_size: int, programs: range) -> None:
        self.grid = grid
        self.shape = shape
        self.warp_size = warp_size
        self.programs = programs
        self.threads = shape[0] * shape[1] * shape[2]
        self.warps = -(-self.threads // warp_size)
        self.width = self.warps * warp_size
        self.blocks = len(programs)
        self.size = self.blocks * self.width
        self.index = np.arange(self.size)
        self.block, self.thread = np.divmod(self.index, self.width)
        self.warp, self.lane = np.divmod(self.thread, warp_size)

    @property
    def program(self) -> Array:
        """The flat index in the grid of each lane's block."""
        start = self.programs.start
        return np.array([start]) if self.blocks == 1 else start + self.block

    def program_id(self, lane: int) -> Triple:
        x, y, z = coordinates(np.array(self.programs[lane // self.width]), self.grid)
        return int(x), int(y), int(z)

    def describe(self, lane: int) -> str:
        return f"thread {lane % self.width} of program {self.program_id(lane)}"

    def by_block(self, values: Array) -> Array:
        return values.reshape(self.blocks, self.width)

    def blocks_of(self, mask: Array) -> Array:
        """Return a mask of the whole of each block in which `mask` has a lane."""
        return some_along(self.by_block(mask)).repeat(self.width)

    def by_warp(self, values: Array) -> Array:
        """Reshape `values` to a row for each warp of the batch."""
        full = values if len(values) == self.size else values.repeat(self.size)
        return full.reshape(-1, self.warp_size)


class Lanes:
    """The threads that execute an instruction together: an execution mask over the batch.

    `alone` says that no other thread is alive, so that a register may be overwritten whole.
    """

    def __init__(self, mask: Array, alone: bool = False) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.everyone = self.count == len(mask)
        self.alone = alone or self.everyone

    @cached_property
    def index(self) -> Array:
        return self.mask.nonzero()[0]

    def where(self, condition: Array) -> Lanes | None:
        """Return those of these lanes for which `condition` holds, or None if there are none."""
        true = np.count_nonzero(condition)
        if true == len(condition):
            return self
        if not true:
            return None
        chosen = Lanes(self.mask & condition)
        if chosen.count == self.count:
            return self
        return chosen if chosen.count else None

    def pick(self, values: Array) -> Array:
        """Select these lanes' entries from an array that covers the whole batch."""
        if len(values) == 1:
            return values.repeat(self.count)
        return values if self.everyone else values[self.index]

    def spread(self, values: Array) -> Array:
        """Undo `pick` along the first axis, with zeros in the other lanes."""
        if self.everyone:
            return values
        full = np.zeros((len(self.mask), *values.shape[1:]), values.dtype)
        full[self.index] = values
        return full

"""Liveness, and the allocation of memory by it: buffers come in, and their offsets go out.

Buffers whose live ranges do not overlap share memory. A GPU's shared memory and the CPU's scratch
memory are both allocated here. Each back end numbers the steps of its program, and says at which
steps a buffer is used.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")


class LiveRange(NamedTuple):
    """The steps from `first` to `last`, both included."""

    first: int
    last: int

    def including(self, step: int) -> LiveRange:
        return LiveRange(min(self.first, step), max(self.last, step))

    def overlaps(self, other: LiveRange) -> bool:
        return self.first <= other.last and other.first <= self.last


ALWAYS_LIVE = LiveRange(0, sys.maxsize)


class Request(NamedTuple):
    """A buffer that needs memory. Its size and alignment count bytes."""

    size: int
    alignment: int
    live: LiveRange


def allocate_first_fit(requests: Mapping[Key, Request]) -> dict[Key, range]:
    """Return the bytes of each buffer. In the given order, each takes the lowest that are free."""
    firsts = [request.live.first for request in requests.values()]
    earliest_to_come = reversed(list(itertools.accumulate(reversed(firsts), min)))
    places: dict[Key, range] = {}
    taken: list[tuple[int, int, LiveRange]] = []
    for (key, (size, alignment, live)), earliest in zip(requests.items(), earliest_to_come):
        # Forgetting the buffers that no later one can overlap keeps long programs quick.
        taken = sorted(each for each in taken if each[2].last >= earliest)
        offset = 0
        for start, stop, other in taken:
            if offset + size > start and live.overlaps(other):
                offset = max(offset, -(-stop // alignment) * alignment)
        places[key] = range(offset, offset + size)
        taken.append((offset, offset + size, live))
    return places

"""Minimum cuts: picks the cheapest subset of some choices that depend on each other in pairs."""

from __future__ import annotations

import collections
from collections.abc import Hashable

NEVER = 1 << 200  # a cost that no cut pays


class MinCut:
    """Collects the costs of taking or leaving each vertex. `solve` returns the vertices to take."""

    def __init__(self) -> None:
        self._gain: dict[Hashable, int] = collections.defaultdict(int)
        self._capacity: dict[Hashable, dict[Hashable, int]] = collections.defaultdict(dict)

    def taking(self, vertex: Hashable, cost: int) -> None:
        """Charge `cost` if the vertex is taken. A negative cost is a saving."""
        self._gain[vertex] -= cost

    def taking_without(self, vertex: Hashable, other: Hashable, cost: int) -> None:
        """Charge `cost`, which is not negative, if `vertex` is taken and `other` is not."""
        edges = self._capacity[vertex]
        edges[other] = edges.get(other, 0) + cost

    def solve(self) -> set[Hashable]:
        """Return the smallest of the cheapest subsets, which is empty unless one saves something.

        Each saving flows along the edges to the costs that it would bring. If some is left when it
        can reach no more costs, all that it reaches is worth taking.
        """
        taken: set[Hashable] = set()
        for start in list(self._gain):
            while self._gain[start] > 0 and start not in taken:
                taken.update(self._augment(start, taken))
        return taken

    def _augment(self, start: Hashable, taken: set[Hashable]) -> list[Hashable]:
        """Send flow from `start` to the nearest cost. If there is none, return all it reaches."""
        gain, capacity = self._gain, self._capacity
        before, reached = {start: start}, [start]
        for end in reached:
            if gain[end] < 0:
                break
            for other, room in capacity[end].items():
                if room and other not in before and other not in taken:
                    before[other] = end
                    reached.append(other)
        else:
            return reached
        path, vertex = [], end
        while vertex != start:
            path.append((before[vertex], vertex))
            vertex = before[vertex]
        flow = min(gain[start], -gain[end], *(capacity[a][b] for a, b in path))
        gain[start] -= flow
        gain[end] += flow
        for a, b in path:
            capacity[a][b] -= flow
            self.taking_without(b, a, flow)
        return []

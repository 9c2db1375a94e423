"""A decoded kernel: a flat list of steps, where each came from, and its control-flow graph."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from blockdsl.errors import KernelFault, Location
from blockdsl.forks import cached_property
from blockdsl.sim.lanes import Lanes

# A step is one decoded instruction. It takes the batch and the lanes that execute it. It returns
# True when it has handed those lanes to the scheduler (a branch, an exit, a wait); otherwise they
# go on to the next step.
Step = Callable[[Any, Lanes], bool | None]
Node = TypeVar("Node")


class Site(NamedTuple):
    """An instruction: its place in the simulated text, and in the user's source if known."""

    language: str
    line: int
    text: str
    source: Location | None

    @property
    def location(self) -> Location:
        return self.source or Location(f"<{self.language}>", self.line)

    def __str__(self) -> str:
        text = " ".join(self.text.split())
        short = text if len(text) <= 120 else f"{text[:116]} ..."
        return f"{self.language} line {self.line}: {short}"

    def blame(self, fault: KernelFault) -> KernelFault:
        """Return `fault` with this instruction as its location."""
        advice = f"{fault.advice}\n{self}".strip()
        return KernelFault(fault.cause, advice, fault.location or self.location)


@dataclass
class Program:
    """The steps of a kernel. `jumps` maps each basic block's last step to its successors.

    A step that only joins two blocks, or does part of another's work, is not counted as an
    instruction, and is listed in `uncounted`.
    """

    steps: list[Step] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    jumps: dict[int, tuple[int, ...]] = field(default_factory=dict)
    uncounted: set[int] = field(default_factory=set)

    def add(self, step: Step, site: Site, counted: bool = True) -> int:
        """Append a step, and return its number."""
        pc = len(self.steps)
        if not counted:
            self.uncounted.add(pc)
        self.steps.append(step)
        self.sites.append(site)
        return pc

    @cached_property
    def _ends(self) -> list[int]:
        return sorted(self.jumps)

    def _block(self, pc: int) -> int:
        """Return the basic block that holds step `pc`, named by its last step."""
        return self._ends[bisect_right(self._ends, pc - 1)]

    @cached_property
    def _successors(self) -> dict[int, list[int]]:
        return {end: [self._block(pc) for pc in after] for end, after in self.jumps.items()}

    def reaches(self, start: int, goal: int) -> bool:
        """Return whether a thread at step `start` can reach step `goal`."""
        if start <= goal <= self._block(start):
            return True
        return self._block(goal) in closure(self._successors[self._block(start)], self._successors)

    def is_exit(self, pc: int) -> bool:
        return self.jumps.get(pc) == ()

    def rank(self, pc: int) -> tuple[int, int]:
        """Return a step's priority. Running the lowest first makes threads reconverge early."""
        return self._ranks[self._block(pc)], pc

    @cached_property
    def _ranks(self) -> dict[int, int]:
        """A reverse postorder in which a loop's body comes before the code after the loop."""
        entry, successors = self._block(0), self._successors
        finished = {block: n for n, block in enumerate(postorder(entry, successors))}
        predecessors: dict[int, list[int]] = {block: [] for block in finished}
        for block in finished:
            for after in successors[block]:
                predecessors[after].append(block)
        depth = dict.fromkeys(finished, 0)
        for head, before in predecessors.items():
            if latches := [block for block in before if finished[block] <= finished[head]]:
                for block in closure([head, *latches], {**predecessors, head: []}):
                    depth[block] += 1
        exits_first = {b: sorted(successors[b], key=depth.__getitem__) for b in finished}
        return {block: -n for n, block in enumerate(postorder(entry, exits_first))}


def closure(starts: list[int], edges: dict[int, list[int]]) -> set[int]:
    """Return `starts` and all the nodes reachable from them."""
    found, stack = set(starts), list(starts)
    while stack:
        fresh = set(edges[stack.pop()]) - found
        found |= fresh
        stack += fresh
    return found


def postorder(entry: Node, edges: dict[Node, list[Node]]) -> list[Node]:
    """Return the nodes reachable from `entry`, in depth-first postorder."""
    order, seen, stack = [], {entry}, [(entry, iter(edges[entry]))]
    while stack:
        after = next((node for node in stack[-1][1] if node not in seen), None)
        if after is None:
            order.append(stack.pop()[0])
        else:
            seen.add(after)
            stack.append((after, iter(edges[after])))
    return order

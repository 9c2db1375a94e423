"""Fusion: which blocks are kept in scratch memory, and which are computed where they are used.

Block UOps in, a `Plan` out. Each `Step` becomes one loop nest, and computes all that it needs from
kept blocks. In a softmax:

    v = load(x + i, i < n)      cheap, and nothing writes x: loaded again by each step that uses it
    peak = max(v)               step 1
    e = exp(v - peak)           dear, and used twice: kept, as a by-product of its first user
    total = sum(e)              step 2
    store(out + i, e / total)   step 3

Nodes are visited from last to first, so all the uses of one are known when its turn comes. Only
cheap expressions are ever computed twice, which bounds the growth of the code.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from blockdsl.backends.cpu.codegen.index import CONSTANT, Index, Use, operands, whole
from blockdsl.backends.cpu.fusion import copy_elision as borrowing
from blockdsl.backends.cpu.fusion.aliasing import Aliasing, same_origin
from blockdsl.backends.cpu.ops import CpuOp, seldom_needed
from blockdsl.ir.ops import PURE, Group, Op, OpKind
from blockdsl.ir.traverse import Schedule, toposort
from blockdsl.ir.uop import VOID, Program, Region, UOp, results_of
from blockdsl.passes.control import carried

# Costs are in vector instructions. These are the most that is computed again:
CHEAP = 6.0  # for a second use
_BRANCHED = 256.0  # under a branch that is seldom taken
_TRIVIAL = 2.5  # for each row of a broadcast, or each trip of a loop

_SELDOM_SHARE = 1 / 8  # of its cost, for work under such a branch: it still makes the code longer
_COST_CEILING = 1e6  # A shared source counts once for each use, so a sum can grow without end.
_WORTH_OVERLAPPING = 12.0  # the cost of a step that hides the fetching of a block of its size

# A load is tested against at most so many stores, and only if its rows are so long.
_MOST_STORES, _SHORTEST_BORROWED_ROW = 4, 16

_COSTS: dict[OpKind, float] = {
    **dict.fromkeys(Group.VIEW, 0.125),
    **dict.fromkeys((Op.CONST, CpuOp.BOX, CpuOp.STRIDED, CpuOp.GUARDED), 0),
    **dict.fromkeys((Op.FDIV, Op.SQRT, Op.IDIV, Op.MOD), 8),
    Op.GATHER: 16,
}
_ALWAYS_KEPT = (Op.ARG, Op.RESULT, Op.ATOMIC, CpuOp.MATMUL)
_DECIDE_THE_LOOPS = (Op.LOAD, CpuOp.WORDS, CpuOp.BOX, CpuOp.GUARDED)


@dataclasses.dataclass(eq=False)
class Step:
    """A loop nest that does `node`, or copies it `into` a value that a loop or IF gives."""

    node: UOp
    region: Region
    into: UOp | None = None
    time: int = 0
    makes: list[UOp] = dataclasses.field(default_factory=list)  # kept blocks that it computes
    reads: list[Use] = dataclasses.field(default_factory=list)  # kept blocks that it reads
    fused: list[Use] = dataclasses.field(default_factory=list)  # its loads, boxes and guards
    prefetches: list[UOp] = dataclasses.field(default_factory=list)
    cost: float = 1  # for each vector

    @property
    def blocks(self) -> list[UOp]:
        """What is evaluated at each element: the operands of an effect or fold, else the node."""
        if self.into is None and (self.node.type == VOID or self.node.op is Op.ATOMIC):
            return [source for source in self.node.src if not isinstance(source, Region)]
        return [self.node]

    @property
    def domain(self) -> UOp:
        """A block of the shape that the loops run over."""
        return (self.blocks or [self.node])[0]

    @property
    def work(self) -> float:
        """The cost, summed over the elements."""
        depth = self.node.src[0].shape[-1] if self.node.op is CpuOp.MATMUL else 0
        return (self.cost + depth) * self.domain.numel


Uses = dict[tuple[Step, Index], bool]  # of one block; True where it is seldom needed


def _own_cost(node: UOp) -> float:
    if node.op is Op.LOAD:
        return 1 if node.src[0].op in (CpuOp.STRIDED, CpuOp.GUARDED) else _COSTS[Op.GATHER]
    return _COSTS.get(node.op, 1 if node.dtype.is_floating() else 0.25)


def outputs(control: UOp) -> tuple[UOp, ...]:
    """The nodes that hold what the regions of a loop or IF give."""
    if control.op is Op.IF:
        return results_of(control)
    return tuple(arg for _, arg, _ in carried(control))


def initial_values(loop: UOp) -> list[UOp]:
    return [initial for initial, _, _ in carried(loop)]


class Plan:
    """The steps of a program. A *time* is a place in one list of all its nodes and copies."""

    def __init__(self, program: Program) -> None:
        self.schedule = Schedule(program.body)
        self.aliasing = Aliasing(program)
        self.steps: dict[UOp, Step] = {}
        self.entering: dict[UOp, list[Step]] = {}  # a loop's copies of its initial blocks
        self.leaving: dict[Region, list[Step]] = {}  # a region's copies of its results
        self.kept: set[UOp] = set()
        self.borrowed: dict[UOp, list[UOp]] = {}  # loads, and the stores that each must be clear of
        self.prefetching: set[Region] = set()  # those in which a step prefetches
        self.ends: dict[UOp, int] = {}  # when each loop or IF is over
        self._timeline: list[UOp | Step] = []
        self._lay_out(program.body)
        self.times = {event: time for time, event in enumerate(self._timeline)}
        self._cost = self._expression_costs()
        self._uses: dict[UOp, Uses] = {}
        self._whole_reads: dict[UOp, list[Step]] = {}  # by a dot, gather or print
        self._hosts: dict[Region, list[Step]] = {}  # the steps that can prefetch
        for event in reversed(self._timeline):
            if isinstance(event, Step):
                event.time = self.times[event]
                self._use(event, [(event.node, whole(event.node.numel))])
            else:
                self._decide(event)

    def all_steps(self) -> list[Step]:
        copies = [event for event in self._timeline if isinstance(event, Step)]
        return sorted([*self.steps.values(), *copies], key=lambda step: step.time)

    def loops_between(self, outer: Region, inner: Region) -> Iterator[UOp]:
        """The loops around `inner` that are not around `outer`, innermost first."""
        while not self.schedule.encloses(inner, outer):
            if self.schedule.owner[inner].op in Group.LOOP:
                yield self.schedule.owner[inner]
            inner = self.schedule.parent[inner]

    def _lay_out(self, region: Region) -> None:
        """Put a region on the timeline, with the copies into and out of its loops and IFs."""
        for node in self.schedule[region]:
            if node.op in Group.LOOP:
                self.entering[node] = self._copies(region, initial_values(node), outputs(node))
            self._timeline.append(node)
            if node.op in Group.CONTROL:
                for inner in node.regions:
                    self._lay_out(inner)
                    self.leaving[inner] = self._copies(inner, inner.results, outputs(node))
                self.ends[node] = len(self._timeline) - 1

    def _copies(self, region: Region, values: Iterable[UOp], into: Iterable[UOp]) -> list[Step]:
        steps = [Step(value, region, target) for value, target in zip(values, into) if value.shape]
        self._timeline += steps
        return steps

    def _expression_costs(self) -> dict[UOp, float]:
        """What each block would cost if nothing were kept that need not be."""
        costs: dict[UOp, float] = {}
        for node in self._timeline:
            if isinstance(node, UOp) and node.shape and node.op not in _ALWAYS_KEPT:
                usual = (s for n, s in enumerate(node.src) if n != seldom_needed(node))
                inputs = sum(costs.get(source, 1) for source in usual if source.shape)
                # The source of a broadcast is either trivial or kept.
                most = 1 if node.op is Op.EXPAND else _COST_CEILING
                costs[node] = min(_own_cost(node) + inputs, most)
        return costs

    def _use(self, step: Step, uses: Iterable[Use], seldom: bool = False) -> None:
        """Note that `step` needs these elements, for when each block's turn comes."""
        for node, index in uses:
            if node.op in _ALWAYS_KEPT and node.shape:
                self.kept.add(node)
                step.reads.append((node, index))
            elif node.shape:
                known = self._uses.setdefault(node, {})
                known[step, index] = known.get((step, index), True) and seldom

    def _need_kept(self, step: Step, blocks: Iterable[UOp]) -> None:
        """Note that `step` reads these blocks from scratch memory, in an order of its own."""
        for block in blocks:
            self.kept.add(block)
            step.reads.append((block, ()))
            self._whole_reads.setdefault(block, []).append(step)

    def _new_step(self, node: UOp) -> Step:
        step = self.steps[node] = Step(node, self.schedule.home[node], time=self.times[node])
        if node.op not in (CpuOp.FAULT, Op.PRINT):
            self._hosts.setdefault(step.region, []).append(step)
        return step

    def _decide(self, node: UOp) -> None:
        """Give a node a step, or fuse it into its users' steps, or leave it to be a scalar."""
        if node.op in Group.CONTROL or node.op in (Op.RESULT, Op.BARRIER):
            return
        if node.op is CpuOp.PREFETCH:
            self._find_host(node)
        elif node.op is CpuOp.MATMUL:
            step = self._new_step(node)
            step.makes.append(node)
            self._need_kept(step, node.src[:2])
            self._use(step, [(node.src[2], whole(node.numel))])
        elif node.op is Op.PRINT:
            self._need_kept(self._new_step(node), [value for value in node.src if value.shape])
        elif node.op in Group.REDUCE_SCAN or (node.is_effect and node.op is not Op.LOAD):
            step = self._new_step(node)
            if node.op in Group.REDUCE_SCAN:
                step.makes += results_of(node)
            elif node in self.kept:  # an atomic whose old values are used
                step.makes.append(node)
            self._use(step, [(block, whole(block.numel)) for block in step.blocks])
        elif node.shape:
            self._fuse_or_keep(node)
        elif node.op is Op.LOAD or any(source.shape for source in node.src):
            self._compute(node, self._new_step(node), ())

    def _find_host(self, prefetch: UOp) -> None:
        """Hand a block to the longest step, unless the processor's own prefetcher does better.

        It does on one unbroken stream: a dense block that a single, light step walks through.
        """
        (block,), region = prefetch.src, self.schedule.home[prefetch]
        host = max(self._hosts.get(region, ()), key=lambda step: step.work, default=None)
        if host is None or host.work < 2 * sum(x.numel for x in (*host.prefetches, block)):
            return
        passes = sum(step.domain.numel >= block.numel for step in self._hosts[region])
        has_gaps = block.shape[-1] < block.numel and not block.src[-2].is_const(block.shape[-1])
        if has_gaps or passes > 1 or host.work >= _WORTH_OVERLAPPING * block.numel:
            host.prefetches.append(block)
            self._need_kept(host, [block.src[0]] if block.src[0].shape else [])
            self.prefetching.add(region)

    def _fuse_or_keep(self, node: UOp) -> None:
        uses = self._uses.pop(node, {})
        if node not in self.kept and not self._must_keep(node, uses):
            for (step, index), seldom in uses.items():
                self._compute(node, step, index, seldom)
            return
        identity = whole(node.numel)
        first = min((step for step, _ in uses), key=lambda step: step.time, default=None)
        if first is None or not self._can_make(first, node, uses):
            first = self._new_step(node)
        if node.op is Op.LOAD and borrowing.has_plain_rows(node):
            self._borrow(node, [step for step, _ in uses])
        self.kept.add(node)
        first.makes.append(node)
        self._compute(node, first, identity)
        for step, index in uses:
            if step is not first:
                step.reads.append((node, index))

    def _compute(self, node: UOp, step: Step, index: Index, seldom: bool = False) -> None:
        """Let `step` compute these elements of `node`."""
        step.cost += _own_cost(node) * (_SELDOM_SHARE if seldom else 1)
        if node.op in _DECIDE_THE_LOOPS:
            step.fused.append((node, index))
        if node.op in (Op.GATHER, CpuOp.WORDS):
            self._need_kept(step, node.src[:1])
        for position, use in enumerate(operands(node, index)):
            self._use(step, [use], seldom or position == seldom_needed(node))

    def _borrow(self, load: UOp, users: list[Step]) -> None:
        """Let a kept load be read in place, if a test at its own time can tell when it may."""
        whole_readers, origin = self._whole_reads.get(load, []), load.src[0].src[0]
        readers, time = users + whole_readers, self.times[load]
        if not readers or any(step.region is not self.schedule.home[load] for step in readers):
            return
        later = self._timeline[time + 1 : max(step.time for step in readers) + 1]
        stores = [e for e in later if isinstance(e, UOp) and self.aliasing.conflict(load, e)]
        if whole_readers:
            dot = whole_readers[0].node
            useful = len(readers) == 1 and dot.op is CpuOp.MATMUL and borrowing.suits_dot(load, dot)
        else:
            long_rows = load.shape[-1] >= _SHORTEST_BORROWED_ROW
            useful = 0 < len(stores) <= _MOST_STORES and long_rows and not origin.shape
        if useful and all(self._can_test(load, store) for store in stores):
            self.borrowed[load] = stores
            self._need_kept(readers[0], [origin] if origin.shape else [])

    def _can_test(self, load: UOp, store: UOp) -> bool:
        """Whether the two may well lie apart, and both addresses are known in time for `load`."""
        if store.op is not Op.STORE or self.schedule.home[store] is not self.schedule.home[load]:
            return False
        if not all(map(borrowing.is_evenly_spaced, (load, store))) or same_origin(load, store):
            return False
        waited_for = self.not_yet_known(store.src[0].src, load)
        return all(n.op.nature is PURE and n.dtype.bits and not n.shape for n in waited_for)

    def not_yet_known(self, roots: Iterable[UOp], load: UOp) -> list[UOp]:
        """`roots` and what they need, as far as those come no earlier than `load`."""

        def is_late(node: UOp) -> bool:
            return self.times.get(node, -1) >= self.times[load]

        return toposort(filter(is_late, roots), lambda node: filter(is_late, node.src))

    def _can_make(self, step: Step, node: UOp, uses: Uses) -> bool:
        """Whether `step`, the first of `uses`, is a reduction that meets each element just once."""
        return (
            step.node.op is Op.REDUCE
            and not node.is_effect
            and step.region is self.schedule.home[node]
            and [index for user, index in uses if user is step] == [whole(step.domain.numel)]
            and step.domain.numel == node.numel
            and all(reader.time > step.time for reader in self._whole_reads.get(node, ()))
        )

    def _must_keep(self, node: UOp, uses: Uses) -> bool:
        """Whether it would be wrong, or too dear, for each of `uses` to compute a block itself."""
        if node.op in (CpuOp.STRIDED, CpuOp.GUARDED, CpuOp.BOX):
            return False
        if node.op is Op.LOAD and not self._may_defer(node, uses):
            return True
        cost = self._cost[node]
        usual = len(uses) - sum(uses.values())
        if (usual > 1 and cost > CHEAP) or (len(uses) > 1 and cost > _BRANCHED):
            return True
        if node.op is Op.PERMUTE and node.arg[-1] != len(node.arg) - 1:
            # A transpose unrolls its step many times, so that step must be short.
            if cost > 2 * CHEAP:
                self.kept.add(node.src[0])
            if any(step.cost > 2 * CHEAP for step, _ in uses):
                return True
        return any(cost > self._budget(node, step, index) for step, index in uses)

    def _budget(self, node: UOp, step: Step, index: Index) -> float:
        """The most that `node` may cost, to be fused into `step`."""
        varying = sum(bit.source is not CONSTANT for bit in index)
        in_loop = any(self.loops_between(self.schedule.home[node], step.region))
        if in_loop or 1 << varying < step.domain.numel:
            return _TRIVIAL
        # A dot repeats the code for its whole tile, and an atomic runs it under a lock.
        return CHEAP if step.node.op in (CpuOp.MATMUL, Op.ATOMIC) else float("inf")

    def _may_defer(self, load: UOp, uses: Uses) -> bool:
        """Whether `load` gives the same values, as quickly, if each of `uses` does it itself."""
        pointer = load.src[0]
        if load.arg.fetches_anew:
            return False
        if pointer.op is not CpuOp.STRIDED or pointer.src[0].shape:
            row = whole(load.shape[-1])[:2]  # Only evenly spaced rows can be transposed on the way.
            if any(index[: len(row)] != row for _, index in uses):
                return False
        if self.aliasing.is_constant(load) or not uses:
            return True
        (step, index), *others = uses
        if others or step.region is not self.schedule.home[load]:
            return False
        if step.into is None and self.aliasing.conflict(load, step.node):
            in_place = step.node.op is Op.STORE and index == whole(step.domain.numel)
            if not (in_place and self.aliasing.same_distinct_elements(load, step.node)):
                return False
        between = self._timeline[self.times[load] + 1 : step.time]
        return not any(isinstance(e, UOp) and self.aliasing.conflict(load, e) for e in between)

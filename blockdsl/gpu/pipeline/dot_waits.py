"""Places the wait of each wgmma where its result is needed, and starts other work before it.

Thread UOps come in, in which a wait follows each WGMMA at once. Each region's effects then go out
in the same order, but for these changes:

- A wait stands before the first effect that needs its result, or else at the region's end.
- Before a wait come the later WGMMAs that need none, and the work on results that are at hand.
- A WGMMA that adds to another's result does so in place, with no wait between them.
- A result that a loop only carries stays in flight into the next iteration, which waits for it
  when it needs it, or at the RELEASE that lets its operands be overwritten.

WGMMAs complete in order, so a wait counts those that started after its own.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.registers import do
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.pipeline.register_pressure import RegisterPressure, words_of
from blockdsl.ir.dtypes import void
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import Schedule, all_effects, outside_combiners, toposort
from blockdsl.ir.uop import Program, Region, UOp, located, location_of, region, results_of

FEWEST_PINNED = 64  # operations of a thread; fewer are not worth the branch that a PIN takes
_SAME_REGISTERS = (ThreadOp.SHUFFLE_VECTOR, Op.BITCAST, Op.EXPAND)
# `ptxas` serialises a wgmma that is in flight at a call, or at a branch around another wgmma.
_OBSTACLES = (ThreadOp.WGMMA, ThreadOp.PRINT, Op.CUSTOM_EFFECT)


class _Wait(NamedTuple):
    """A wait for `value`: an old WGMMA_WAIT, or a loop's argument that is in flight."""

    value: UOp
    pending: int


class _Pin(NamedTuple):
    values: list[UOp]


def place_dot_waits(program: Program, context: Context) -> Program:
    """Move each wgmma's wait down, as far as its result, its operands and the registers allow."""
    if all(effect.op is not ThreadOp.WGMMA for effect in all_effects(program.body)):
        return program
    return program.with_body(_Rewriter(program, context).region(program.body, in_loop=False)[0])


def renamed_from(node: UOp) -> tuple[list[UOp], Sequence[int]]:
    """Return the permutations of registers that `node` ends, from their source on.

    Also return the register of that source which each register of `node` is.
    """
    path, positions = [node], list(range(node.numel))
    while node.op is ThreadOp.SHUFFLE_VECTOR and len(node.src) == 1:
        if not len(set(node.arg)) == node.numel == node.src[0].numel:
            break
        node, positions = node.src[0], [node.arg[at] for at in positions]
        path.insert(0, node)
    return path, positions


class _Rewriter:
    """Remakes each region, with its effects in the order that an `_Order` chooses."""

    def __init__(self, program: Program, context: Context) -> None:
        self.context, self.schedule = context, Schedule(program.body)
        self.uses = collections.Counter(
            source
            for node in toposort([program.body], outside_combiners)
            for source in (node.results if isinstance(node, Region) else node.src)
        )
        self.new: dict[UOp, UOp] = {}

    def value(self, root: UOp) -> UOp:
        new = self.new
        for node in located(toposort([root], lambda x: () if x in new else outside_combiners(x))):
            if node not in new:
                src = tuple([new.get(source, source) for source in node.src])
                new[node] = node if src == node.src else node.with_src(src)
        return new[root]

    def region(self, old: Region, in_loop: bool) -> tuple[Region, dict[int, list[UOp]]]:
        """Return the new region, and the buffers of each result that it leaves in flight."""
        order, new, effects = _Order(old, in_loop, self), self.new, list[UOp]()
        new.update((arg, arg) for arg in old.args)
        for item in order.items:
            if isinstance(item, _Pin):
                effects.append(do(ThreadOp.PIN, *map(self.value, item.values)))
            elif isinstance(item, _Wait):
                effects.append(self._wait(item, order))
            elif item.op in Group.CONTROL:
                effects += self._control(item)
            else:
                if skipped := order.in_place.get(item):
                    new[skipped] = self.value(skipped.src[0]) if skipped.src else skipped
                arg = item.arg._replace(in_place=True) if skipped else item.arg
                new[item] = item.replace(src=map(self.value, item.src), arg=arg)
                effects.append(new[item])
        for wait in order.carried.values():
            new[wait] = self.value(wait.operand("acc"))
        flying = {old.args.index(x) - 1: order.buffers[x] for x in order.carried}
        return region(old.args, effects, [self.value(result) for result in old.results]), flying

    def _wait(self, wait: _Wait, order: _Order) -> UOp:
        old = wait.value
        awaited = self.value(old.operand("acc")) if old.src else old
        src = (awaited, *map(self.value, order.buffers[old]))
        with location_of(order.carried.get(old, old)):
            self.new[old] = UOp(ThreadOp.WGMMA_WAIT, old.type, src, wait.pending)
        return self.new[old]

    def _control(self, old: UOp) -> list[UOp]:
        """Return a loop or a branch, and the waits for what it leaves in flight."""
        flying: dict[int, list[UOp]] = {}
        for inner in old.regions:
            self.new[inner], flying = self.region(inner, in_loop=old.op is Op.FOR)
        new = self.new[old] = old.with_src(map(self.value, old.src))
        effects = [new]
        for at, buffers in flying.items():
            src = (results_of(new)[at], *map(self.value, buffers))
            wait = UOp(ThreadOp.WGMMA_WAIT, src[0].type, src, 0, old.loc)
            effects.append(self.new.setdefault(results_of(old)[at], wait))
        return effects


class _Order:
    """Orders one region. A WGMMA in flight is known by its old wait, or by a loop's argument."""

    def __init__(self, old: Region, in_loop: bool, rewriter: _Rewriter) -> None:
        self.old, self.context, self.uses = old, rewriter.context, rewriter.uses
        self.schedule = rewriter.schedule
        self.items: list[UOp | _Wait | _Pin] = [
            x for x in old.effects if x.op is not ThreadOp.RELEASE
        ]
        self.in_place: dict[UOp, UOp] = {}  # the wait or argument that each such WGMMA adds to
        self.carried: dict[UOp, UOp] = {}  # the old wait of each argument that is in flight
        self.buffers: dict[UOp, list[UOp]] = {}  # what the WGMMAs behind each wait read
        waits = [effect for effect in old.effects if effect.op is ThreadOp.WGMMA_WAIT]
        self.dot_of = {wait: renamed_from(wait.operand("acc"))[0][0] for wait in waits}
        self.wait_of = {dot: wait for wait, dot in self.dot_of.items()}
        if not waits:
            return
        self.nodes = self.schedule[old]
        self.sources = {node: self._own_sources(node) for node in self.nodes}
        self.needs: dict[UOp, frozenset[UOp]] = {x: frozenset([x]) for x in old.args}
        self.derived = set(waits)  # the nodes that depend on a WGMMA of this region
        for node in self.nodes:
            found = frozenset().union(*(self._needs_of(x) for x in self.sources[node]))
            self.needs[node] = found
            if not self.derived.isdisjoint(self.sources[node]):
                self.derived.add(node)
        self.carried = self._candidates() if in_loop else {}
        while done := self._order():
            self.carried = {arg: wait for arg, wait in self.carried.items() if wait not in done}

    def _own_sources(self, node: UOp) -> list[UOp]:
        """Return the values of this region that a node, or any region inside it, takes."""
        old, region_of, depth = self.old, self.schedule.region_of, self.schedule.depth

        def follow(x: UOp) -> Iterable[UOp]:
            inside = isinstance(x, Region) or depth[region_of[x]] > depth[old]
            return outside_combiners(x) if inside else ()

        found = toposort(node.src, follow) if node.op in Group.CONTROL else outside_combiners(node)
        return [x for x in found if region_of.get(x) is old]

    def _needs_of(self, node: UOp) -> frozenset[UOp]:
        """Return the waits and the arguments that stand between a value and its use."""
        if node.is_effect:
            return frozenset([node] if node in self.dot_of else [])
        return self.needs.get(node, frozenset())

    def _only_source(self, node: UOp) -> tuple[UOp | None, Sequence[int]]:
        """Return the value that `node` renames, if nothing else uses it, and its registers."""
        path, positions = renamed_from(node)
        alone = all(self.uses[x] == 1 for x in path) and path[0] in self.needs
        return path[0] if alone else None, positions

    def _is_staged(self, dot: UOp) -> bool:
        """Return whether the region itself stores one of a WGMMA's operands to shared memory."""
        return any(x in self.needs for x in self.wait_of[dot].operands("buffers"))

    def _adds_to(self, dot: UOp) -> UOp | None:
        """Return the wait or the argument whose registers a WGMMA can accumulate in."""
        source, positions = self._only_source(dot.operand("acc"))
        if source is None or dot.arg.promote_every:
            return None
        earlier = self.dot_of.get(self.carried.get(source, source))
        if earlier is None or earlier.arg.n != dot.arg.n:
            return None
        if source in self.carried:
            return source
        awaited = renamed_from(source.operand("acc"))[1]
        return source if [awaited[at] for at in positions] == list(range(dot.numel)) else None

    def _candidates(self) -> dict[UOp, UOp]:
        """Return the arguments that only a WGMMA's result flows into, each with its wait."""
        found = {}
        for arg, result in zip(self.old.args[1:], self.old.results):
            wait, _ = self._only_source(result)
            if wait is None or wait not in self.dot_of:
                continue
            chain = [self.dot_of[wait]]
            while (earlier := self._adds_to(chain[-1])) is not None:
                chain.append(self.dot_of[earlier])
            acc = chain[-1].operand("acc")
            plain = len(chain) == 1 and self._only_source(acc)[0] is arg
            allowed = self.context.options.overlap or (plain and chain[0].arg.a)
            if allowed and arg in self._needs_of(acc) and all(map(self._may_outlast, chain)):
                found[arg] = wait
        return found

    def _may_outlast(self, dot: UOp) -> bool:
        """Return whether the next iteration leaves a WGMMA's operands alone until it is complete.

        Registers that are computed from a later WGMMA's result are written after that.
        """
        if dot.arg.promote_every or self._is_staged(dot):
            return False
        same = (*_SAME_REGISTERS, Op.CAST)
        parts = toposort(dot.operands("a"), lambda x: x.src if x.op in same else ())
        written = [x for x in parts if x in self.needs and x.op not in same and not dot.arg.a]
        return all(x in self.derived for x in written)

    def _order(self) -> set[UOp]:
        """Fill in `items`, and return the waits that were meant to be carried but cannot be."""
        old, self.items, self.in_place = self.old, [], {}
        self.pressure = RegisterPressure(
            self.nodes, self.sources, old.results, old.args, self.context
        )
        self.buffers = {wait: list(wait.operands("buffers")) for wait in self.dot_of}
        self.buffers |= {arg: self.buffers[wait] for arg, wait in self.carried.items()}
        self.flying = dict.fromkeys(self.carried, 0)  # each with the count of WGMMAs up to its own
        self.started, self.placed, self.computed = 0, set(old.args), set(old.args)
        # The left operand of a carried WGMMA stays in its registers until both of these are past.
        firsts = [next(iter(self.dot_of)), *(x for x in old.effects if x.op is ThreadOp.RELEASE)]
        until = max(firsts, key=old.effects.index)
        for wait in self.carried.values():
            words = words_of(self.dot_of[wait].operand("a"))
            if words and not self.pressure.hold(words, None, until):
                return {wait}
        self.waiting = [x for x in old.effects if x not in self.dot_of]
        while self.waiting:
            self._place(self.waiting.pop(0))
        kept = set(self.carried.values())
        ending = [x for x in self.flying if x not in kept and not self._is_consumed(x)]
        self._await(ending, old.results, last=True)
        return kept - self.flying.keys()

    def _is_consumed(self, value: UOp) -> bool:
        return value in self.in_place.values()

    def _place(self, effect: UOp) -> None:
        if effect.op is ThreadOp.RELEASE:
            self._complete(x for x in self.flying if x in self.carried)
            return
        if self._is_obstacle(effect):
            self._complete(self.flying)
        source = self._adds_to(effect) if effect.op is ThreadOp.WGMMA else None
        needed = [x for x in self.flying if x in self.needs[effect] and x is not source]
        self._await(needed, self.sources[effect], effect)
        self._emit(effect)

    def _is_obstacle(self, effect: UOp) -> bool:
        inside = [x for inner in effect.regions for x in all_effects(inner)]
        if effect.op is ThreadOp.WGMMA:
            return bool(effect.arg.promote_every)
        return any(x.op in _OBSTACLES for x in (effect, *inside))

    def _emit(self, effect: UOp) -> None:
        self.items.append(effect)
        self.placed.add(effect)
        self.computed.update(self._uncomputed(self.sources[effect]))
        if effect.op is not ThreadOp.WGMMA:
            return
        wait, source = self.wait_of[effect], self._adds_to(effect)
        if source is not None and (source in self.flying or source in self.carried):
            self.in_place[effect] = source
            self.buffers[wait] += [x for x in self.buffers[source] if x not in self.buffers[wait]]
            if source not in self.carried:
                del self.flying[source]
        self.started += 1
        self.flying[wait] = self.started
        overlaps = self.context.options.overlap or wait in self.carried.values()
        if (
            not overlaps
            or effect.arg.promote_every
            or (self.context.frugal and self._is_staged(effect))
        ):
            self._complete([wait])

    def _uncomputed(self, roots: Iterable[UOp]) -> list[UOp]:
        """Return the region's pure nodes that `roots` need, and that no effect has needed yet."""

        def fresh(nodes: Iterable[UOp]) -> list[UOp]:
            return [
                x for x in nodes if x in self.sources and not x.is_effect and x not in self.computed
            ]

        return toposort(fresh(roots), lambda node: fresh(self.sources[node]))

    def _await(
        self,
        values: Iterable[UOp],
        roots: Sequence[UOp],
        user: UOp | None = None,
        last: bool = False,
    ) -> None:
        """Wait for `values`, which `roots` need, and before each wait do what can be done."""
        for value in list(values):
            if value in self.flying:
                if user is not None:
                    self._start_ready_dots(user)
                self._pin(roots, last)
                self._complete([value])

    def _complete(self, values: Iterable[UOp]) -> None:
        """Emit the wait for the newest of `values`, and for each older WGMMA with it."""
        newest = max((self.flying[value] for value in values), default=-1)
        for value in [x for x, number in self.flying.items() if number <= newest]:
            del self.flying[value]
            self.placed.add(value)
            self.items.append(_Wait(value, self.started - newest))

    def _start_ready_dots(self, user: UOp) -> None:
        """Start the WGMMAs after `user` that need no wait, and no effect that is still to come."""
        for effect in list(self.waiting) if self.context.options.overlap else ():
            if self._is_obstacle(effect):
                return
            if effect.op is not ThreadOp.WGMMA or (self.context.frugal and self._is_staged(effect)):
                continue
            source, work = self._adds_to(effect), self._uncomputed(self.sources[effect])
            inputs = {x for node in (effect, *work) for x in self.sources[node] if x.is_effect}
            inputs |= self.needs[effect]
            if all(
                x in self.flying and x is source or x in self.placed and x not in self.flying
                for x in inputs
            ):
                from_zero = effect.operand("acc") not in self.needs
                words = words_of(effect) * from_zero + words_of(effect.operand("a"))
                if self.pressure.hold(words, user, effect):
                    self.waiting.remove(effect)
                    self._emit(effect)

    def _pin(self, roots: Sequence[UOp], last: bool) -> None:
        """Do the work of `roots` on the results that are at hand, before a wait for the others."""
        held = {
            renamed_from(self.dot_of[x].operand("a"))[0][0] for x in self.flying if x in self.dot_of
        }
        # What overwrites the registers that a WGMMA in flight reads has to come after the wait.
        carried = zip(self.old.args[-len(roots) :], roots) if last and self.old.args else ()
        later = {renamed_from(result)[0][0] for arg, result in carried if arg in held}
        work = self._uncomputed(roots)
        ready = {x for x in work if x in self.derived and self.needs[x].isdisjoint(self.flying)}
        wanted = {*roots, *(x for node in work if node not in ready for x in self.sources[node])}
        values = []
        for node in reversed(work):
            if node in ready and node in wanted:
                # A product is left to fuse with its sum.
                if (
                    node in later
                    or node.op in (*_SAME_REGISTERS, Op.MUL, ThreadOp.PURE_SHARED_STORE)
                    or node.dtype is void
                ):
                    wanted.update(self.sources[node])
                else:
                    values.append(node)
        done = self._uncomputed(values)
        amount = sum(node.numel for node in done if node.op not in _SAME_REGISTERS)
        if amount >= FEWEST_PINNED and self.context.options.overlap:
            self.items.append(_Pin(values[::-1]))
            self.computed.update(done)

"""What is known of thread UOps: the ranges of integers, and how a thread's indices differ.

A thread's indices are usually one value that it computes, plus a constant for each register:

    first + (tid >> 3) + [0, 16, 32, 48]
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Mapping
from typing import NamedTuple

from blockdsl.analysis.memo import Memo
from blockdsl.analysis.ranges import Range, infer_range, power_dividing
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.dtypes import i32, i64
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Region, UOp

Terms = Mapping[UOp, int]  # scalars, each with its factor


class Offsets(NamedTuple):
    """Register i holds the sum of `terms` and `constants[i]`, and that sum does not wrap."""

    terms: Terms
    constants: tuple[int, ...]

    def scaled(self, factor: int) -> Offsets:
        terms = {term: count * factor for term, count in self.terms.items()}
        return Offsets(terms, tuple(constant * factor for constant in self.constants))

    def plus(self, other: Offsets) -> Offsets:
        terms = Counter(self.terms)
        terms.update(other.terms)
        constants = tuple(a + b for a, b in zip(self.constants, other.constants))
        return Offsets({term: count for term, count in terms.items() if count}, constants)


class Facts:
    """Answers about the nodes of `body`, in a program of so many threads, and about new ones."""

    def __init__(self, body: Region, threads: int) -> None:
        loops = [effect for effect in all_effects(body) if effect.op in Group.LOOP]
        self._trip_counts = {x.body.args[0]: x.src[0] for x in loops if x.op is Op.FOR}
        self._threads = threads
        self.ranges = Memo(self._range)
        self.offsets = Memo(self._offsets)
        self.is_in_loop = Memo(_is_in_loop)
        self.is_in_loop.update((effect, True) for x in loops for effect in all_effects(x.body))

    def replace(self, old: UOp, new: UOp) -> None:
        """Record that the effect `new` stands where `old` did."""
        self.is_in_loop[new] = self.is_in_loop[old]

    def _range(self, node: UOp) -> Generator[UOp, Range, Range]:
        if node.op is ThreadOp.THREAD_ID:
            return Range(0, self._threads - 1)
        if node.op is ThreadOp.CONST_VECTOR:
            return Range(min(node.arg), max(node.arg), min(map(power_dividing, node.arg)))
        if node.op is ThreadOp.SHUFFLE_VECTOR:
            found = yield node.src[0]
            for source in node.src[1:]:
                found |= yield source
            return found
        if node in self._trip_counts and (trips := (yield self._trip_counts[node])).low >= 0:
            return Range(0, max(trips.high - 1, 0))
        return (yield from infer_range(node))

    def bounds(self, offsets: Offsets) -> Range:
        """Return a range that covers every register, in unbounded integers."""
        low, high = min(offsets.constants), max(offsets.constants)
        for term, count in offsets.terms.items():
            ends = [end * count for end in self.ranges[term][:2]]
            low, high = low + min(ends), high + max(ends)
        return Range(low, high)

    def _offsets(self, node: UOp) -> Generator[UOp, Offsets | None, Offsets | None]:
        """Return the offsets of an int32 or int64. A scalar has them, if only as its own term."""
        if node.dtype not in (i32, i64):
            return None
        found = yield from _sum(node)
        if found is not None and self.bounds(found).fits(node.dtype):
            return found
        return None if node.shape else Offsets({node: 1}, (0,))


def _sum(node: UOp) -> Generator[UOp, Offsets | None, Offsets | None]:
    """Return the offsets that `node` has if it does not wrap."""
    op = node.op
    if op is Op.CONST or op is ThreadOp.CONST_VECTOR:
        return Offsets({}, (node.arg,) * node.numel if op is Op.CONST else node.arg)
    if op not in (Op.ADD, Op.SUB, Op.MUL, Op.CAST, Op.EXPAND, ThreadOp.SHUFFLE_VECTOR):
        return None
    parts = []
    for source in node.src:
        if (part := (yield source)) is None:
            return None
        parts.append(part)
    a, b = parts[0], parts[-1]
    if op is ThreadOp.SHUFFLE_VECTOR:
        laid_out = [constant for part in parts for constant in part.constants]
        alike = all(part.terms == a.terms for part in parts)
        return Offsets(a.terms, tuple(laid_out[at] for at in node.arg)) if alike else None
    if op is Op.MUL:
        return a.scaled(node.src[1].arg) if node.src[1].op is Op.CONST else None
    if op is Op.ADD or op is Op.SUB:
        return a.plus(b if op is Op.ADD else b.scaled(-1))
    return Offsets(a.terms, a.constants * node.numel) if op is Op.EXPAND else a


def _is_in_loop(node: UOp) -> Generator[UOp, bool, bool]:
    """Return whether `node` is computed from a loop's argument. The effects in loops are known."""
    for source in () if node.is_effect else node.src:
        if (yield source):
            return True
    return node.op is Op.ARG

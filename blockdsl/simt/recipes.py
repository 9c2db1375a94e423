"""Tensor maps as plain data that a launch completes from its arguments.

A map describes a tile's two axes, and has a third dimension with a stride of 16 bytes that starts
far below the argument. That one takes up whatever else is in the tile's address, such as a batch's
offset, so one map serves every program and every trip of a loop.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from blockdsl.ir import dtypes
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import UOp
from blockdsl.passes.ranges import range_of

STEP = 16  # bytes; the alignment of everything in a map
STEPS = 1 << 31  # the size of the third dimension
HEADROOM = STEP * STEPS // 2  # from a map's base up to its argument
LOWEST_BASE = 256
LARGEST_SIZE = 1 << 30  # of the other two dimensions
MOST_TERMS = 32


class Polynomial(NamedTuple):
    """A sum of terms: each a constant times the integer arguments at some positions."""

    terms: tuple[tuple[int, tuple[int, ...]], ...] = ()

    def at(self, args: Sequence[Any]) -> int:
        total = 0
        for factor, places in self.terms:
            total += factor * math.prod([args[at] for at in places])
        return total


class Size(NamedTuple):
    """`fixed`, plus a polynomial or, given a modulus, its remainder."""

    fixed: int
    varying: Polynomial = Polynomial()
    modulus: int = 0

    def at(self, args: Sequence[Any]) -> int:
        value = self.varying.at(args)
        return self.fixed + (value % self.modulus if self.modulus else value)


class MapRecipe(NamedTuple):
    """Pairs go contiguous axis first. `stride` is that of the other axis.

    It and each of `aligned` count elements, and must come to a multiple of `STEP` bytes.
    """

    argument: int
    itemsize: int
    sizes: tuple[Size, Size]
    stride: Polynomial
    box: tuple[int, int]
    aligned: tuple[Polynomial, ...]


def map_base(address: int) -> int:
    return max(address - HEADROOM, LOWEST_BASE)


def _is_multiple(node: UOp, modulus: int) -> bool:
    return bool(modulus) and node.dtype.is_int() and range_of(node).divisor % modulus == 0


def polynomial(value: UOp, modulus: int = 0) -> Polynomial | None:
    """`value` in terms of the arguments alone, give or take multiples of `modulus`."""
    found: dict[UOp, tuple[tuple[int, tuple[int, ...]], ...]] = {}
    for node in toposort(
        [value], lambda n: () if n.is_effect or _is_multiple(n, modulus) else n.src
    ):
        parts = [found[source] for source in node.src if source in found]
        if node.dtype not in (dtypes.i32, dtypes.i64) or sum(map(len, parts)) > MOST_TERMS:
            return None
        if _is_multiple(node, modulus):
            found[node] = ()
        elif node.op is Op.CONST:
            found[node] = ((node.arg, ()),)
        elif node.op is Op.PARAM:
            found[node] = ((1, (node.arg.position,)),)
        elif node.op is Op.HINT or (node.op is Op.CAST and node.dtype is dtypes.i64):
            found[node] = parts[0]
        elif node.op is Op.ADD:
            found[node] = parts[0] + parts[1]
        elif node.op is Op.SUB:
            found[node] = parts[0] + tuple((-factor, places) for factor, places in parts[1])
        elif node.op is Op.MUL:
            found[node] = tuple((a * b, p + q) for (a, p), (b, q) in itertools.product(*parts))
        else:
            return None
    return Polynomial(found[value])


def multiple_if(value: UOp, modulus: int) -> list[Polynomial] | None:
    """Polynomials that, if they are multiples of `modulus`, make `value` one too.

    Of a pointer it asks about the count of elements from its argument.
    """
    conditions, pending, seen = [], [value], set()
    while pending:
        node = pending.pop()
        if (
            node in seen
            or _is_multiple(node, modulus)
            or (node.op is Op.PARAM and node.dtype.is_ptr())
        ):
            continue
        seen.add(node)
        factors = (node, *node.src) if node.op is Op.MUL else (node,)
        known = [each for x in factors if x.op is not Op.CONST and (each := polynomial(x, modulus))]
        if known:
            conditions.append(known[0])
        elif node.op in (Op.INDEX, Op.ADD, Op.SUB, Op.NEG, Op.CAST, Op.HINT):
            pending += node.src
        elif node.op is Op.MUL and node.src[1].op is Op.CONST:
            pending.append(node.src[0])
        else:
            return None
    return conditions

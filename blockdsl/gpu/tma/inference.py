"""The steps that the three kinds of tensor map share: sizes, batches, alignments and signs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from blockdsl.analysis.axis_info import hinted_divisor
from blockdsl.analysis.conjuncts import conjuncts
from blockdsl.analysis.ranges import range_of
from blockdsl.analysis.signs import is_nonnegative, params_proving_sign, sign_sources
from blockdsl.gpu.tma.polynomials import Polynomial, Term, expand_polynomial
from blockdsl.gpu.tma.tensor_map import LARGEST_SIZE, TensorMapSpec
from blockdsl.gpu.tma.tiles import Tile
from blockdsl.ir.dtypes import i32, i64, u1, u32
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp, const

MOST_BATCHES = 3  # a map has at most 5 dimensions


class Placement(NamedTuple):
    """A tile as a box at `coordinates`. It is wholly masked off unless `wanted` is true."""

    tensor_map: TensorMapSpec | UOp  # for the launch to encode, or a value in the kernel
    coordinates: tuple[UOp, ...]
    wanted: UOp
    fits: UOp | None = None  # a test that the kernel needs before it may use a map of its own


class Axis(NamedTuple):
    """One of the tile's two dimensions. The box is at `start`, which `coordinate` computes."""

    size: Polynomial
    start: Polynomial
    coordinate: UOp
    length: int  # of the tile
    may_be_negative: bool = False  # whether the mask clips below 0, as TMA does


class Batch(NamedTuple):
    """A dimension beyond the tile's two. A box is one element long in it."""

    stride: Polynomial
    start: Polynomial


class Signs(NamedTuple):
    """No coordinate is negative if none of `at_launch` is, and the bool `in_kernel` is true."""

    at_launch: list[Polynomial]
    in_kernel: UOp


def clipped_axis(
    tile: Tile, axis: int, expand: Callable[[UOp], Polynomial | None] = expand_polynomial
) -> Axis | None:
    """Return the tensor's dimension for one of the tile's axes, from the mask's limits on it."""
    limits, length = tile.limits_on(axis), tile.block.shape[axis]
    if not limits:
        return Axis(Polynomial.constant(length), Polynomial(), const(0, i32), length)
    *lowers, upper = sorted(limits, key=lambda limit: limit.upper)
    origin, bound = expand(upper.origin), expand(upper.bound)
    if not upper.upper or origin is None or bound is None:
        return None
    if lowers:
        from_zero = upper._replace(bound=upper.bound.const_like(0), upper=False)
        if lowers != [from_zero] or not upper.strict or bound.varying.terms:
            return None
        return Axis(bound, origin, upper.origin, length, may_be_negative=True)
    # `start + i < K`, `i < K - start` and `start + i <= K - 1` all describe the same tensor.
    inclusive = int(not upper.strict)
    room = bound - origin + Polynomial.constant(inclusive)
    if not room.fixed.terms:
        return None
    coordinate = upper.origin
    if room.fixed != bound or inclusive:
        # A size minus an int32 fits in a uint32, in which a negative start is past the tensor.
        wide = u32 if upper.origin.is_const(0) and upper.bound.dtype is i32 else i64
        left = upper.bound.cast(wide) - upper.origin.cast(wide) + inclusive
        coordinate = room.fixed.node(wide) - left
    return Axis(room.fixed, -room.varying, coordinate, length)


def narrowed(axis: Axis, *, storing: bool, outside: int = LARGEST_SIZE) -> UOp | None:
    """Return the coordinate as an int32. A box wholly outside the tensor moves to `outside`."""
    coordinate, length = axis.coordinate, axis.length
    if axis.may_be_negative and not storing:
        coordinate = coordinate.maximum(-length)
    elif axis.may_be_negative and range_of(coordinate).low < 0:  # a TMA store refuses that
        if range_of(coordinate).divisor % length:
            return None
        coordinate = coordinate.lt(0).where(outside, coordinate)
    return coordinate.minimum(outside).cast(i32)


def batches(offset: Polynomial) -> list[Batch]:
    """Return batch dimensions that add up to the varying terms of `offset`, one per stride."""
    groups: dict[tuple[UOp, ...], list[Term]] = {}
    for term in offset.varying.terms:
        groups.setdefault(term.arguments, []).append(term)
    found = []
    for arguments, terms in groups.items():
        step = math.gcd(*(term.factor for term in terms))
        start = Polynomial(tuple(Term(t.factor // step, (), t.variables) for t in terms))
        found.append(Batch(Term(step, arguments).coefficient, start))
    return found


def alignments(axis: Axis, unit: int) -> list[Polynomial] | None:
    """Return what the launch must check to be multiples of `unit`, for the box to start at one."""
    if hinted_divisor(axis.coordinate) % unit == 0:
        return []
    return term_alignments(axis.start, unit)


def term_alignments(total: Polynomial, unit: int) -> list[Polynomial] | None:
    """Return what the launch must check to be multiples of `unit`, for every term to be one."""
    uncertain = [term for term in total.terms if term.divisor % unit]
    return [term.coefficient for term in uncertain] if all(t.arguments for t in uncertain) else None


def is_never_aligned(stride: Polynomial, tile: Tile) -> bool:
    """Return whether `stride` is a constant that no map may have: every launch would fall back."""
    if any(term.arguments for term in stride.terms):
        return False
    value = sum(term.factor for term in stride.terms)
    return value <= 0 or value % tile.unit != 0


def stores_whole(tile: Tile, width: Polynomial, stride: Polynomial) -> bool:
    """Return whether rows of that `width` certainly begin and end at multiples of 16 bytes."""
    return tile.starts_whole and (tile.clips_whole or not (width - stride).terms)


def signs(starts: Sequence[Polynomial], wanted: UOp, counters: Collection[UOp]) -> Signs | None:
    """Return the checks that no start is negative. They matter only if `wanted` is true."""
    terms = [term for start in starts for term in start.terms]
    if any(term.factor < 0 for term in terms):
        return None
    tests = conjuncts(wanted)

    def is_certain(node: UOp) -> bool:
        if not node.dtype.is_int():
            return False
        return node in counters or is_nonnegative(node) or node.ge(0) in tests

    variables = dict.fromkeys(variable for term in terms for variable in term.variables)
    uncertain = [variable for variable in variables if not is_certain(variable)]
    at_launch = [term.coefficient for term in terms if term.arguments]
    for node in sign_sources(uncertain):
        if is_certain(node):
            continue
        if node.op is not Op.PARAM or not node.dtype.is_int():
            return None
        at_launch.append(Term(1, (node,)).coefficient)
    unproved = []
    for variable in uncertain:
        if (arguments := params_proving_sign(variable, LARGEST_SIZE)) is None:
            unproved.append(variable)
        for argument in arguments or ():
            value = Term(1, (argument,)).coefficient
            at_launch += [value, Polynomial.constant(LARGEST_SIZE) - value]
    holds = functools.reduce(operator.and_, (x.ge(0) for x in unproved), const(True, u1))
    return Signs(list(dict.fromkeys(at_launch)), holds | ~wanted)


def spec_of(
    tile: Tile,
    offset: Polynomial,
    sizes: Iterable[Polynomial],
    strides: Iterable[Polynomial],
    aligned: Iterable[Polynomial],
    not_negative: Iterable[Polynomial],
) -> TensorMapSpec:
    """Return the map of a tile whose root is an argument, with the tile's own conditions too."""
    multiples = dict.fromkeys([*tile.multiples, *((each, tile.unit) for each in aligned)])
    return TensorMapSpec(
        argument=tile.root.arg.position,
        itemsize=tile.block.dtype.itemsize,
        offset=offset.formula(),
        sizes=tuple(size.formula() for size in sizes),
        strides=tuple(stride.formula() for stride in strides),
        box=tile.box,
        multiples=tuple((each.formula(), unit) for each, unit in multiples),
        not_negative=tuple(x.formula() for x in dict.fromkeys([*tile.not_negative, *not_negative])),
    )

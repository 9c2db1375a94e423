"""Keeps accesses wide where aligned rows end at an odd column, as a descriptor's may.

    load(x + row[:, None] * 256 + column[None, :], mask=column[None, :] < n)

Unless `n` is known to be a multiple of the vector, this mask may change inside one, and the access
would move one element at a time. TMA clips such rows by itself. Without it:

- cp.async takes the number of bytes to read in each vector, and fills the rest with zeros.
- A chip with no cp.async runs a loop in two parts. The first is wide and pipelined, and ends before
  the first tile that a row ends in at an odd column. The second is the loop as it was written.
- Any other access gets a branch, so that only such a tile is narrow.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from blockdsl.analysis.conjuncts import conjuncts
from blockdsl.analysis.splats import as_scalar
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.registers import do
from blockdsl.gpu.layouts.coalescing import MASK_VARIES, AccessPattern, access_pattern
from blockdsl.gpu.layouts.linear import axis_bases
from blockdsl.gpu.layouts.shared import WORD
from blockdsl.gpu.tma.polynomials import Polynomial, expand_polynomial
from blockdsl.ir.dtypes import i32, i64, integer, u64
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import inline, sequence, substitute, transform
from blockdsl.ir.traverse import all_effects, depends_on_loop
from blockdsl.ir.uop import Program, UOp, const, region, results_of


class RaggedRows(NamedTuple):
    """A mask that is `others & (column < end)`, where only the last test changes in a vector."""

    pattern: AccessPattern  # that the access would have without that test
    others: UOp
    column: UOp
    end: UOp  # a scalar

    @property
    def vector(self) -> int:
        return 1 << self.pattern.vector

    @property
    def is_odd(self) -> UOp:
        """Whether the rows end inside a vector."""
        return (self.end & (self.vector - 1)).ne(0)

    @property
    def whole_vectors(self) -> UOp:
        """The mask without the vector that the rows end in. Most tiles do not have that one."""
        return self.others & self.column.lt(self.end & -self.vector)

    def byte_counts(self, mask: UOp) -> UOp:
        """Return the bytes to read of the vector that starts at each element, or 0 off `mask`."""
        unsigned = integer(self.end.dtype.bits, signed=False)
        left = (self.end - self.column).bitcast(unsigned).minimum(self.vector).cast(i32)
        return mask.where(left * self.pattern.itemsize, 0)


def ragged_rows(access: UOp, context: Context) -> RaggedRows | None:
    """Return the parts of a tile's mask, if only one bound on its columns keeps it narrow."""
    mask, addresses = access.operand("mask"), context.addresses
    if sum(size > 1 for size in mask.shape) < 2 or access.arg.volatile or access.arg.cold:
        return None
    if access_pattern(access, context).limit != MASK_VARIES:
        return None
    wide = access_pattern(access.with_operands(mask=mask.const_like(True)), context)
    [axis] = (x for x in range(len(mask.shape)) if wide.order[0] in axis_bases(mask.shape, x))
    vector, tests = 1 << wide.vector, conjuncts(mask)
    varying = [test for test in tests if addresses.axis_info(test).constancy[axis] < vector]
    if len(varying) != 1 or varying[0].op is not Op.CMPLT or wide.itemsize * vector < WORD:
        return None
    column, bound = map(addresses.simplify, varying[0].src)
    if (end := as_scalar(bound)) is None or end.dtype not in (i32, i64):
        return None
    runs = addresses.axis_info(column)
    if min(runs.contiguity[axis], runs.divisibility[axis]) < vector:
        return None
    others = [test for test in tests if test not in varying]
    return RaggedRows(
        wide, functools.reduce(operator.and_, others, mask.const_like(True)), column, end
    )


def _worth_widening(access: UOp, context: Context) -> RaggedRows | None:
    """Return the ragged rows of a large access, if it moves at most a word at a time."""
    if access.op is not Op.LOAD and access.op is not Op.STORE:
        return None
    itemsize = access.src[2].dtype.itemsize
    if access.src[2].numel * itemsize < context.threads * context.chip.vector_bytes:
        return None
    rows = ragged_rows(access, context)
    return rows if rows and itemsize << access_pattern(access, context).vector <= WORD else None


def split_ragged_loops(program: Program, context: Context) -> Program:
    """Split each innermost loop that loads ragged rows, if the chip has no cp.async."""
    if context.chip.async_copy:
        return program

    def split(old: UOp, loop: UOp) -> UOp | None:
        if loop.op is not Op.FOR or any(x.op in Group.LOOP for x in all_effects(loop.body)):
            return None
        (trip_count, *_), (counter, *carried) = loop.src, loop.body.args
        unsigned = integer(trip_count.dtype.bits, signed=False)
        count, wide = trip_count.bitcast(unsigned).cast(u64), {}
        for load in (x for x in loop.body.effects if x.op is Op.LOAD):
            rows = _worth_widening(load, context)
            if rows and (before := _iterations_before_edge(rows, loop, context)):
                count = count.minimum(before)
                wide[load] = context.addresses.simplify(rows.whole_vectors)
        if not wide:
            return None
        count = context.addresses.simplify(count.cast(trip_count.dtype))
        first = loop.with_operands(trip_count=count, body=_with_masks(loop.body, wide))
        args = [UOp(Op.ARG, counter.type), *(UOp(Op.ARG, x.type, (), x.arg) for x in carried)]
        rest = region(args, *inline(loop.body, [args[0] + count, *args[1:]]))
        second = loop.with_src((trip_count - count, *results_of(first), rest))
        return sequence([first, second], second)

    has_loops = any(effect.op is Op.FOR for effect in all_effects(program.body))
    return program.with_body(transform(program.body, split)) if has_loops else program


def _with_masks(body: UOp, masks: dict[UOp, UOp]) -> UOp:
    """Return a loop's body in which these loads have those masks."""
    now: dict[UOp, UOp] = {}

    def change(old: UOp, new: UOp) -> UOp:
        if old in masks:
            new = new.with_operands(mask=substitute([masks[old]], now)[0])
        return now.setdefault(old, new)

    return transform(body, change)


def _iterations_before_edge(rows: RaggedRows, loop: UOp, context: Context) -> UOp | None:
    """Return, as a uint64, how many iterations come before the first that needs a narrow load."""
    limits, _, _, guard = context.addresses.limits(rows.column.lt(rows.end))
    if len(limits) != 1 or limits[0].step != 1 or not limits[0].upper or not guard.is_const(True):
        return None
    [limit], counter, varies = limits, loop.body.args[0], depends_on_loop(loop)
    steps = [_step(expand_polynomial(x), counter, varies) for x in (limit.origin, rows.end)]
    if steps[0] is None or steps[1] is None or steps[1] % rows.vector or steps[0] < steps[1]:
        return None
    at_first = substitute([limit.origin, rows.end, rows.is_odd], {counter: counter.const_like(0)})
    if any(map(varies, at_first)):
        return None
    (origin, end, is_odd), every = at_first, const(-1, u64)
    room = end.cast(i64) - origin.cast(i64) - rows.column.shape[limit.axis]
    inside = room.bitcast(u64) // (steps[0] - steps[1]) + 1 if steps[0] > steps[1] else every
    return is_odd.where(room.lt(0).where(0, inside), every)


def _step(total: Polynomial | None, counter: UOp, varies: Callable[[UOp], bool]) -> int | None:
    """Return the constant that each iteration adds to a polynomial, or None if there is none."""
    if total is None:
        return None
    moving = [term for term in total.terms if any(map(varies, term.variables))]
    is_steady = all(term.variables == (counter,) and not term.arguments for term in moving)
    return sum(term.factor for term in moving) if is_steady else None


def split_ragged_accesses(program: Program, context: Context) -> Program:
    """Give each access with ragged rows that is left a branch between a wide form and its own."""
    addresses, effects = context.addresses, list(all_effects(program.body))
    loops = [] if context.chip.async_copy else [x for x in effects if x.op is Op.FOR]
    in_loops = {x for loop in loops for x in loop.body.effects if x.op is Op.LOAD}
    chosen = {x for x in effects if x not in in_loops and _worth_widening(x, context)}

    def split(old: UOp, narrow: UOp) -> UOp | None:
        if old not in chosen or (rows := ragged_rows(narrow, context)) is None:
            return None
        is_inside = addresses.all_true(rows.column.lt(rows.end))
        is_edge = addresses.simplify(rows.is_odd & ~is_inside if is_inside else rows.is_odd)
        sides = [narrow, narrow.with_operands(mask=addresses.simplify(rows.whole_vectors))]
        gives = narrow.op is Op.LOAD
        branch = do(Op.IF, is_edge, *(region([], [x], [x] * gives) for x in sides))
        return sequence([branch], branch.result(0, narrow.type) if gives else ())

    return program.with_body(transform(program.body, split)) if chosen else program

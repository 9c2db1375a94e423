"""Rules for a thread's integers: 32 bits where they do, and constants in place of indices.

A mask compares each of a thread's indices with a limit. Since they differ by constants, it is
enough to compute one distance, and to compare that with the constants:

    first + [0, 16, 32, 48] < n   becomes   [0, 16, 32, 48] < n - first

That saves an addition and a register for each index, and most of the work on 64-bit ones.
"""

from __future__ import annotations

import functools
import operator

from blockdsl.analysis.ranges import Range, range_before_wrapping
from blockdsl.analysis.splats import as_scalar
from blockdsl.gpu.ir.registers import concatenate, const_vector, shuffle_vector
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.peepholes.facts import Facts
from blockdsl.ir.dtypes import i32, i64, integer, u1, u32
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp, const
from blockdsl.passes.arithmetic import log2_of

# So many indices save work by sharing a distance, and so many by sharing one that is clamped.
FEWEST_INDICES, FEWEST_TO_CLAMP = 3, 4
MOST_LEVELS = 4  # An offset is taken apart through so many levels of sums.

integer_rules = Rules[UOp]()


def _low_word(x: UOp) -> UOp:
    """Return an integer as an int32, without going through int64 where that can be avoided."""
    if x.op is Op.CONST:
        return const(x.arg, i32, x.shape)
    if x.op is Op.EXPAND:
        return _low_word(x.src[0]).expand(x.shape)
    return x.src[0] if x.op is Op.CAST and x.src[0].dtype is i32 else x.cast(i32)


@integer_rules.rule(Pat(Group.COMPARISON, Pat(name="a", dtype=(i32, i64)), "b"))
def compare_with_distance(facts: Facts, test: UOp, a: UOp, b: UOp) -> UOp | None:
    if test.op is Op.CMPLE:  # the opposite of b < a
        a, b = b, a
    left, right = (facts.offsets[a], facts.offsets[b]) if test.shape else (None, None)
    if left is None or right is None:
        return None
    least, most = min(left.constants), max(right.constants)
    steps = tuple(x - least + most - y for x, y in zip(left.constants, right.constants))
    distances = facts.bounds(right.plus(left.scaled(-1))._replace(constants=(most - least,)))
    is_order = test.op in (Op.CMPLT, Op.CMPLE)
    # An index that a loop does not change is computed once, before that loop.
    computed = [
        len(set(offsets.constants))
        for x, offsets in ((a, left), (b, right))
        if offsets.terms and len(set(offsets.constants)) > 1
        if facts.is_in_loop[x] == facts.is_in_loop[test]
    ]
    pays = sum(computed) >= (FEWEST_INDICES if distances.fits(i32) else FEWEST_TO_CLAMP)
    if pays and max(steps) < i32.max and (is_order or distances.fits(i32)):
        first = shuffle_vector(a, [left.constants.index(least)])
        limit = shuffle_vector(b, [right.constants.index(most)])
        distance = _distance(first, limit, distances)
        constants = const_vector(steps, distance.dtype)
        test = distance.le(constants) if test.op is Op.CMPLE else constants.alu(test.op, distance)
    return _with_known_results(test, steps, distances) if is_order else test


def _with_known_results(test: UOp, steps: tuple[int, ...], distances: Range) -> UOp:
    """Put a constant in each register whose step is below every distance, or below none."""
    is_less = test.op is Op.CMPLT
    choices = concatenate([test, const(is_less, u1), const(not is_less, u1)])
    places = (
        test.numel if step < distances.low else test.numel + 1 if step >= distances.high else at
        for at, step in enumerate(steps)
    )
    return shuffle_vector(choices, places)


def _distance(first: UOp, limit: UOp, distances: Range) -> UOp:
    """Return `limit - first`, which lies in `distances`: as an int32, or clamped to a uint32."""
    if distances.fits(i32):
        return _low_word(limit) - _low_word(first)
    if first.dtype is i32:
        return (limit.maximum(first) - first).bitcast(u32)
    distance = limit - first
    high = (distance >> 32).cast(i32)
    near = high.eq(0).where(distance.cast(u32), u32.max)
    return (high.lt(0) if distances.fits(i64) else limit.lt(first)).where(0, near)


@integer_rules.rule(
    Pat(Group.COMPARISON, Pat(name="a", dtype=i64), "b"),
    Pat((Op.ADD, Op.SUB, Op.MUL, Op.IDIV, Op.MOD, Op.MIN, Op.MAX), "a", "b", dtype=i64),
    Pat((Op.SHR, Op.AND), "a", "b", dtype=i64),
)
def compute_in_32_bits(facts: Facts, node: UOp, a: UOp, b: UOp) -> UOp | None:
    """Narrow an op whose operands fit. A product that does not is still one instruction."""
    if not (facts.ranges[a].fits(i32) and facts.ranges[b].fits(i32)):
        return None
    a, b = _low_word(a), _low_word(b)
    if range_before_wrapping(node, facts.ranges).fits(i32):
        narrow = a.alu(node.op, b)
        narrow = integer_rules.apply(narrow, facts) or narrow
        return narrow if node.dtype is u1 else narrow.cast(i64)
    if node.op is Op.MUL:
        return node.with_src(x if x.op is Op.CONST else _low_word(x).cast(i64) for x in node.src)
    return None


@integer_rules.rule(Pat((Op.IDIV, Op.MOD), "x", Pat(Op.CONST, name="c"), dtype=(i32, i64)))
def divide_by_constant(facts: Facts, node: UOp, x: UOp, c: UOp) -> UOp | None:
    """Multiply by the reciprocal. `ptxas` does so only for a quotient, and only in 32 bits.

    With n bits and c <= 2**k, the factor ceil(2**(n - 1 + k) / c) fits in n bits. It is too large
    by less than 1, which leaves the quotient of any magnitude up to 2**(n - 1) exact.
    """
    if c.arg <= 2 or log2_of(c) is not None:
        return None
    bits, shift = x.dtype.bits, c.arg.bit_length() - 1
    is_signed = facts.ranges[x].low < 0
    magnitude = (abs(x) if is_signed else x).bitcast(integer(bits, signed=False))
    quotient = (magnitude.alu(Op.MULHI, -(-(1 << bits + shift) // c.arg)) >> shift).bitcast(x.dtype)
    quotient = x.lt(0).where(-quotient, quotient) if is_signed else quotient
    return quotient if node.op is Op.IDIV else x - quotient * c


@integer_rules.rule(Pat(Op.INDEX, "pointer", Pat(Op.ADD, "x", Pat(Op.CONST, name="c"), name="at")))
def add_constant_last(
    facts: Facts, index: UOp, pointer: UOp, at: UOp, x: UOp, c: UOp
) -> UOp | None:
    """Let accesses that are a constant apart share one computed address."""
    wraps = at.dtype is i32 and not range_before_wrapping(at, facts.ranges).fits(i32)
    return None if wraps else pointer.index(x).index(c)


@integer_rules.rule(
    Pat(Op.AND, Pat(Op.ADD, "x", "y"), Pat(Op.CONST, name="mask"), dtype=(i32, i64))
)
def drop_high_term(facts: Facts, node: UOp, x: UOp, y: UOp, mask: UOp) -> UOp | None:
    """Take `(tile * 32 + i) % 16` from `i` alone, which no loop changes."""
    return x & mask if 0 <= mask.arg < facts.ranges[y].divisor else None


def _terms(offset: UOp, depth: int = MOST_LEVELS) -> list[UOp]:
    """Return arrays whose sum is the int64 `offset`. One that was widened is an int32 again."""
    if offset.op is Op.CAST and offset.src[0].dtype is i32:
        return [offset.src[0]]
    if depth and offset.op is Op.ADD:
        return [term for source in offset.src for term in _terms(source, depth - 1)]
    if depth and offset.op is Op.EXPAND:
        return [term.expand(offset.shape) for term in _terms(offset.src[0], depth)]
    if depth and offset.op is ThreadOp.SHUFFLE_VECTOR and len(offset.src) == 1:
        return [shuffle_vector(term, offset.arg) for term in _terms(offset.src[0], depth)]
    return [offset]


@integer_rules.rule(Pat(Op.INDEX, "pointer", Pat(Op.ADD, name="offset", dtype=i64)))
def add_terms_in_turn(facts: Facts, index: UOp, pointer: UOp, offset: UOp) -> UOp | None:
    """Add first what a loop does not change, and last each int32, which takes one instruction.

    An array that the loop does not change stays an offset, in half the registers of pointers.
    """
    if not facts.is_in_loop[offset] or facts.is_in_loop[pointer]:
        return None
    terms = _terms(offset)
    fixed = [x for x in terms if as_scalar(x) and not facts.is_in_loop[x]]
    wide, narrow = ([x for x in terms if x not in fixed and x.dtype is t] for t in (i64, i32))
    summed = [functools.reduce(operator.add, wide)] if wide else []
    for term in (*fixed, *summed, *narrow):
        pointer = pointer.index(term)
    return pointer


@integer_rules.rule(Pat(Op.INDEX, Pat(Op.INDEX, "pointers", "step"), "offset"))
def add_step_last(facts: Facts, index: UOp, pointers: UOp, step: UOp, offset: UOp) -> UOp | None:
    """Add an offset before a loop, to pointers that take their registers there in any case."""
    is_fixed = not (facts.is_in_loop[pointers] or facts.is_in_loop[offset])
    fits = offset.op is Op.EXPAND and as_scalar(pointers) is None
    return (
        pointers.index(offset).index(step) if is_fixed and fits and facts.is_in_loop[step] else None
    )

"""Induction variable substitution: stops a loop from carrying what only advances by a step.

    for k in range(n):                 for k in range(n):
        load(tile)            ->           load(tile + k * step)
        tile += step

If the step changes between iterations, or the loop has no counter, only a scalar offset is carried.
Either way the address analysis sees the original block inside the loop.
"""

from __future__ import annotations

from collections import Counter

from blockdsl.analysis.no_wrap import add_offset, int64_offset, offset_dtype
from blockdsl.analysis.splats import as_scalar
from blockdsl.ir.declaration import PURE
from blockdsl.ir.dtypes import INTS, integer
from blockdsl.ir.ops import WRAPS, Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.rewrite import sequence
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import UOp, const, region, results_of
from blockdsl.passes.control import carried, remake_loop

induction = Rules[UOp]()


def _split(value: UOp) -> tuple[UOp, UOp]:
    """Split a pointer or an integer block into a base and a scalar of its `offset_dtype`."""
    offset = const(0, offset_dtype(value.dtype))
    while value.op in (Op.INDEX, Op.ADD, Op.SUB):
        base, term = value.src
        if value.op is Op.ADD and as_scalar(term) is None:
            term, base = base, term
        if (step := int64_offset(value) if value.arg is WRAPS else as_scalar(term)) is None:
            break
        offset = offset.alu(Op.SUB if value.op is Op.SUB else Op.ADD, step.cast(offset.dtype))
        value = base
    return value, offset


def _step(arg: UOp, following: UOp) -> UOp | None:
    """Return the scalar that one iteration adds to `arg`, or None if it does anything else."""
    if _has_base(arg):
        base, offset = _split(following)
        while base.op is Op.HINT:  # The hint stays where the loop's body uses it.
            base, more = _split(base.src[0])
            offset += more
        return offset if base is arg else None
    if arg.dtype not in INTS:
        return None
    counts = Counter({following: 1})
    sums = (Op.ADD, Op.SUB, Op.HINT)
    for node in reversed(toposort([following], lambda n: n.src if n.op in sums else ())):
        if node.op in sums:
            count = counts.pop(node, 0)
            counts[node.src[0]] += count
            if node.op is not Op.HINT:
                counts[node.src[1]] += count if node.op is Op.ADD else -count
    if counts.pop(arg, 0) != 1:
        return None
    return sum((term * count for term, count in counts.items()), arg.const_like(0))


def _has_base(value: UOp) -> bool:
    """Return whether `value` is worth keeping as a fixed base and a scalar offset."""
    return value.dtype.is_ptr() or (value.dtype in INTS and bool(value.shape))


def _is_loop_variant(value: UOp, inside: set[UOp]) -> bool:
    return not inside.isdisjoint(toposort([value], lambda n: n.src if n.op.nature is PURE else ()))


def _times(count: UOp, step: UOp) -> UOp:
    """Return `step` times an iteration count that is read as unsigned."""
    return count.cast(integer(count.dtype.bits, signed=False)).cast(step.dtype) * step


@induction.rule(Pat(Group.LOOP))
def substitute_induction_variables(loop: UOp) -> UOp | None:
    inside = {*loop.body.args, *loop.body.effects}
    kept = []  # what the new loop carries
    values = {}  # what stands for an argument during an iteration
    closed = {}  # its value after the last iteration, if that needs nothing from the loop
    for initial, arg, following in carried(loop):
        step = _step(arg, following)
        if step is not None and loop.op is Op.FOR and not _is_loop_variant(step, inside):
            values[arg] = add_offset(initial, _times(loop.body.args[0], step))
            closed[arg] = add_offset(initial, _times(loop.operand("trip_count"), step))
        elif step is not None and _has_base(arg):
            offset = UOp(Op.ARG, step.type)
            values[arg] = add_offset(initial, offset)
            kept.append((step.const_like(0), offset, offset + step))
        else:
            kept.append((initial, arg, following))
    if not values:
        return None
    new = remake_loop(loop, kept, values)
    results, finals = iter(results_of(new)), []
    for initial, arg, _ in carried(loop):
        final = closed.get(arg) or next(results)
        finals.append(add_offset(initial, final) if arg in values and arg not in closed else final)
    return sequence([new], finals)


def _common_base(a: UOp, b: UOp) -> tuple[UOp, UOp, UOp] | None:
    if a is b or not _has_base(a):
        return None
    (base, a_offset), (other, b_offset) = _split(a), _split(b)
    return (base, a_offset, b_offset) if base is other else None


@induction.rule(Pat(Op.WHERE, "test", "a", "b"))
def select_offset(node: UOp, test: UOp, a: UOp, b: UOp) -> UOp | None:
    """Rewrite `where(t, tile + 8, tile)` as `tile + where(t, 8, 0)`, which a loop can advance."""
    scalar = as_scalar(test)
    if scalar is None or (common := _common_base(a, b)) is None:
        return None
    return add_offset(common[0], scalar.where(*common[1:]))


@induction.rule(Pat(Op.IF))
def branch_on_offset(branch: UOp) -> UOp | None:
    """Make a branch give only an offset, where both its sides move the same base."""
    pairs = list(zip(*(side.results for side in branch.regions)))
    commons = [_common_base(a, b) for a, b in pairs]
    if not any(commons):
        return None
    given = zip(*(common[1:] if common else pair for common, pair in zip(commons, pairs)))
    sides = [region((), side.effects, results) for side, results in zip(branch.regions, given)]
    new = branch.with_src([branch.operand("condition"), *sides])
    finals = [add_offset(c[0], r) if c else r for c, r in zip(commons, results_of(new))]
    return sequence([new], finals)

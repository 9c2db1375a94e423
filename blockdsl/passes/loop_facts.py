"""Records loop facts: the range, axis info and base pointers of each loop argument.

This is a dataflow analysis to a fixed point. The facts start as those of the initial value, and are
widened until an iteration keeps them. The analyses then read them from the ARG nodes.
"""

from __future__ import annotations

from blockdsl.analysis.aliasing import base_pointers
from blockdsl.analysis.axis_info import AxisQuery, infer_bit_info
from blockdsl.analysis.ranges import LoopFacts, Range, range_of
from blockdsl.ir.dtypes import INTS
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, UOp
from blockdsl.passes.control import carried


def infer_loop_facts(program: Program, context: object = None) -> Program:
    """Return the program with `LoopFacts` on every loop argument that is not a float."""
    loops = [effect for effect in all_effects(program.body) if effect.op in Group.LOOP]
    if not loops:
        return program
    trip_counts = {x.body.args[0]: x.operand("trip_count") for x in loops if x.op is Op.FOR}
    values = [
        value for loop in loops for value in carried(loop) if not value[1].dtype.is_floating()
    ]
    initials = {arg: initial for initial, arg, _ in values}
    bit_info = infer_bit_info()
    facts: dict[UOp, LoopFacts] = {}
    now: dict[UOp, UOp] = {}

    def joined(arg: UOp, value: UOp) -> LoopFacts:
        """Return the facts that hold both of `arg` so far and of `value`."""
        found = LoopFacts(
            range_of(value) if value.dtype in INTS else None,
            bit_info[AxisQuery(value)],
            bit_info[AxisQuery(value, hinted=True)],
            base_pointers(value) if value.dtype.is_ptr() else None,
        )
        return _widened(arg, facts[arg], found) if arg in facts else found

    def annotate(old: UOp, new: UOp) -> UOp:
        """Put the facts on an ARG. Its loop's other sources come first, so they have theirs."""
        if old in trip_counts:
            new = UOp(Op.ARG, old.type, (), _counter_facts(now[trip_counts[old]]))
        elif old in initials:
            facts[old] = joined(old, now[initials[old]])
            new = UOp(Op.ARG, old.type, (), facts[old])
        now[old] = new
        return new

    while True:
        body = transform(program.body, annotate)
        after_iteration = {arg: joined(arg, now[following]) for _, arg, following in values}
        if after_iteration == facts:
            return program.with_body(body)
        facts = after_iteration


def _counter_facts(trip_count: UOp) -> LoopFacts:
    """Return a counter's range. The trip count is unsigned, so it may pass the sign bit."""
    counts = range_of(trip_count)
    return LoopFacts(Range(0, max(counts.high - 1, 0)) if counts.low >= 0 else None)


def _widened(arg: UOp, old: LoopFacts, new: LoopFacts) -> LoopFacts:
    """Return what holds under both. A bound that moves goes to its type's limit, to end soon."""
    values = None
    if old.values and new.values:
        low = old.values.low if new.values.low >= old.values.low else arg.dtype.min
        high = old.values.high if new.values.high <= old.values.high else arg.dtype.max
        values = Range(low, high, min(old.values.divisor, new.values.divisor))
    bases = old.bases and new.bases and old.bases | new.bases
    return LoopFacts(
        values, old.bit_info | new.bit_info, old.hinted_bit_info | new.hinted_bit_info, bases
    )

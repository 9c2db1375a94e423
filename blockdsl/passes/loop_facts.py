"""Writes on each loop argument what holds of it on every trip: its range, steps and roots.

The facts start as those of the initial value, and are weakened until a trip keeps them.
"""

from __future__ import annotations

from blockdsl.analysis.aliasing import base_pointers
from blockdsl.analysis.axis_info import Key, find_steps
from blockdsl.analysis.ranges import Invariant, Range, range_of
from blockdsl.ir.dtypes import INTS
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, UOp
from blockdsl.passes.control import carried


def infer_loop_facts(program: Program, context: object = None) -> Program:
    loops = [effect for effect in all_effects(program.body) if effect.op in Group.LOOP]
    if not loops:
        return program
    trips = {loop.body.args[0]: loop.src[0] for loop in loops if loop.op is Op.FOR}
    values = [
        value for loop in loops for value in carried(loop) if not value[1].dtype.is_floating()
    ]
    initials = {arg: initial for initial, arg, _ in values}
    steps = find_steps()
    facts: dict[UOp, Invariant] = {}
    now: dict[UOp, UOp] = {}

    def admitting(arg: UOp, value: UOp) -> Invariant:
        found = Invariant(
            range_of(value) if value.dtype in INTS else None,
            steps[Key(value)],
            steps[Key(value, hinted=True)],
            base_pointers(value) if value.dtype.is_ptr() else None,
        )
        return _weakened(arg, facts[arg], found) if arg in facts else found

    def mark(old: UOp, new: UOp) -> UOp:
        """A loop's other sources come before its region, so they are marked by now."""
        if old in trips:
            new = UOp(Op.ARG, old.type, (), _counter_facts(now[trips[old]]))
        elif old in initials:
            facts[old] = admitting(old, now[initials[old]])
            new = UOp(Op.ARG, old.type, (), facts[old])
        now[old] = new
        return new

    while True:
        body = transform(program.body, mark)
        after_a_trip = {arg: admitting(arg, now[following]) for _, arg, following in values}
        if after_a_trip == facts:
            return program.with_body(body)
        facts = after_a_trip


def _counter_facts(trips: UOp) -> Invariant:
    """Trips are read as unsigned, so a counter may pass the sign bit."""
    counts = range_of(trips)
    return Invariant(Range(0, max(counts.high - 1, 0)) if counts.low >= 0 else None)


def _weakened(arg: UOp, old: Invariant, new: Invariant) -> Invariant:
    """What both say. A limit that moves goes all the way, so that the search ends soon."""
    values = None
    if old.values and new.values:
        low = old.values.low if new.values.low >= old.values.low else arg.dtype.min
        high = old.values.high if new.values.high <= old.values.high else arg.dtype.max
        values = Range(low, high, min(old.values.divisor, new.values.divisor))
    bases = old.bases and new.bases and old.bases | new.bases
    return Invariant(values, old.steps | new.steps, old.hinted_steps | new.hinted_steps, bases)

"""Versioning: runs an access or a loop in a fast form if a test allows it, and else as written.

    if first >= 0:
        the loop, with wide or TMA loads
    else:
        the loop as it was, with cold accesses

Hardly any launch takes the second branch. So its loops are not pipelined, and its loads and stores
are marked `cold`, which keeps the later passes from spending code or shared memory on them.
"""

from __future__ import annotations

from blockdsl.ir.ops import Loop, Op
from blockdsl.ir.rewrite import inline, sequence, transform
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import VOID, UOp, region, results_of


def is_cold(effect: UOp) -> bool:
    """Return whether `effect` is a load or store of a cold copy."""
    return effect.op in (Op.LOAD, Op.STORE) and bool(effect.arg.cold)


def cold_copy(effect: UOp) -> UOp:
    """Return a fresh copy of a load, a store or a FOR loop, for the branch that is rarely taken."""
    [copy], _ = inline(region([], [effect]), [])
    own = {copy, *(x for inner in copy.regions for x in all_effects(inner))}

    def marked(old: UOp, new: UOp) -> UOp | None:
        if old in own and old.op in (Op.LOAD, Op.STORE):
            return new.replace(arg=new.arg._replace(cold=True))
        return new.replace(arg=Loop(num_stages=1)) if old in own and old.op is Op.FOR else None

    return transform(copy, marked)


def versioned(condition: UOp, fast: UOp, cold: UOp) -> UOp:
    """Return a sequence that does the effect `fast` if `condition` is true, and else `cold`."""

    def values(effect: UOp) -> tuple[UOp, ...]:
        return results_of(effect) if effect.op is Op.FOR else (effect,) * (effect.op is Op.LOAD)

    branch = UOp(Op.IF, VOID, (condition, *(region([], [x], values(x)) for x in (fast, cold))))
    results = results_of(branch)
    return sequence([branch], results[0] if fast.op is Op.LOAD else results)

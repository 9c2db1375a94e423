"""Simplifies thread UOps, by the rules of integers.py and by those that look at other nodes."""

from __future__ import annotations

from collections import Counter

from blockdsl.gpu.context import Context
from blockdsl.gpu.peepholes.facts import Facts
from blockdsl.gpu.peepholes.integers import integer_rules
from blockdsl.ir.dtypes import fp32
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Program, UOp
from blockdsl.libm.direct import fast_expf

ABSORBS_SUBNORMALS = 2.0**-100  # A sum with a number this large is the same without them.


def simplify_threads(program: Program, context: Context) -> Program:
    """Apply each rule once, from the leaves up."""
    nodes, facts = toposort([program.body]), Facts(program.body, context.threads)
    absorbed = _absorbed_exponentials(nodes)
    divisions = {
        node.src for node in nodes if node.op is Op.IDIV and node.src[1].op is not Op.CONST
    }

    def simplified(old: UOp, new: UOp) -> UOp | None:
        if old.is_effect:
            facts.replace(old, new)
        if old in absorbed:
            return fast_expf(new.src[0]) if old.arg == "exp" else new.src[0].alu(Op.EXP2)
        if old.op is Op.MOD and old.src in divisions:  # One division serves both.
            quotient, (x, divisor) = new.replace(op=Op.IDIV), new.src
            return x - (integer_rules.apply(quotient, facts) or quotient) * divisor
        return integer_rules.apply(new, facts)

    return program.with_body(transform(program.body, simplified))


def _absorbed_exponentials(nodes: list[UOp]) -> set[UOp]:
    """Return the exponentials that are only added to constants, as in a sigmoid.

    They may flush a subnormal result, which the instruction does, and which takes three more to
    prevent.
    """
    uses, harmless = Counter[UOp](), Counter[UOp]()
    for node in nodes:
        for source in node.src:
            if source.op is Op.MATH and source.arg in ("exp", "exp2") and source.dtype is fp32:
                uses[source] += 1
                harmless[source] += node.op in (Op.ADD, Op.SUB) and any(
                    x.op is Op.CONST and abs(x.arg) >= ABSORBS_SUBNORMALS for x in node.src
                )
    return {node for node, count in uses.items() if harmless[node] == count}

"""FMA contraction: turns `a * b + c` into one fused multiply-add, if nothing else uses `a * b`.

Block or thread UOps come in and go out. An op with an explicit rounding mode is never contracted.
A back end runs the pass last, with a `ContractionPolicy` of its own.

A back end that recomputes values must also round every other addition explicitly, so that its code
generator has no choice left. The CPU computes a cheap value again in each loop nest that uses it:

    t = x * a;  v = t + b;  where(v == max(v), t, 0)

Left to itself, LLVM would contract `v` in the nest that takes the maximum, but not in the one that
also uses `t`, and then no element might equal the maximum. The additions in a combiner, such as
that of `sum(x * y)`, are left for the code generator to contract: a reduction is computed once.
"""

from __future__ import annotations

from collections import Counter
from typing import Literal, NamedTuple

from blockdsl.ir.ops import Op, Rounding
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import outside_combiners, toposort
from blockdsl.ir.uop import Program, UOp


class ContractionPolicy(NamedTuple):
    """What differs between back ends."""

    round_the_rest: bool  # give each addition that is not contracted an explicit rounding mode
    negated_factor: Literal[0, 1]  # which of a and b takes the sign in `c - a * b`


def _may_contract(node: UOp, *ops: Op) -> bool:
    return node.op in ops and node.arg is None and node.dtype.is_floating()


def contract_fmas(program: Program, policy: ContractionPolicy) -> Program:
    """Fuse each float addition or subtraction with a multiplication that only it uses."""
    nodes = toposort([program.body], outside_combiners)
    sums = {node for node in nodes if _may_contract(node, Op.ADD, Op.SUB)}
    if not sums:
        return program
    uses = Counter(source for node in nodes for source in node.src if source.op is Op.MUL)

    def is_fusible(operand: UOp) -> bool:
        return uses[operand] == 1 and _may_contract(operand, Op.MUL)

    def contract(old: UOp, new: UOp) -> UOp | None:
        if old not in sums:
            return None
        (left, right), subtracts = new.src, old.op is Op.SUB
        if is_fusible(old.src[0]):
            return left.src[0].mulacc(left.src[1], -right if subtracts else right)
        if is_fusible(old.src[1]):
            factors = list(right.src)
            if subtracts:
                factors[policy.negated_factor] = -factors[policy.negated_factor]
            return factors[0].mulacc(factors[1], left)
        return left.alu(old.op, right, arg=Rounding.NEAREST) if policy.round_the_rest else None

    return program.with_body(transform(program.body, contract))

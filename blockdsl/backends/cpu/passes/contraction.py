"""Settles which float products fuse with a sum, so that LLVM has no choice left.

The plan computes a cheap value again in each step that uses it, and every copy must round alike:

    t = x * a;  v = t + b;  where(v == max(v), t, 0)

Left to itself, LLVM would fuse `v` in the step that takes the maximum, but not in the one that
also uses `t`, and then no element might equal the maximum. Only the sums in a combiner stay free
to fuse, as those of `sum(x * y)` do: a fold is computed once.
"""

from __future__ import annotations

from collections import Counter

from blockdsl.ir.ops import Op, Rounding
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import outside_combiners, toposort
from blockdsl.ir.uop import Program, UOp


def _may_fuse(node: UOp, *ops: Op) -> bool:
    return node.op in ops and node.arg is None and node.dtype.is_floating()


def contract(program: Program) -> Program:
    """A sum takes in a product that has no other user. Every other sum is rounded on its own."""
    nodes = toposort([program.body], outside_combiners)
    sums = {node for node in nodes if _may_fuse(node, Op.ADD, Op.SUB)}
    uses = Counter(source for node in nodes for source in node.src if _may_fuse(source, Op.MUL))

    def settle(old: UOp, new: UOp) -> UOp | None:
        if old not in sums:
            return None
        left, right = new.src
        if uses[old.src[0]] == 1:
            return left.src[0].mulacc(left.src[1], -right if old.op is Op.SUB else right)
        if uses[old.src[1]] == 1:
            a, b = right.src
            return a.mulacc(-b if old.op is Op.SUB else b, left)
        return left.alu(old.op, right, arg=Rounding.NEAREST)

    return program.with_body(transform(program.body, settle)) if sums else program

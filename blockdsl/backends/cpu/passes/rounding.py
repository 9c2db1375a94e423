"""Fixes how a kernel that may be merged rounds, so that a program's bits are the same in a group.

Two things about floats are otherwise settled late, by the shapes of the blocks: which products
contract into FMAs, and the order of a sum. Merging changes those shapes. So this pass settles both
on the front end's UOps, from which the code of one program and that of a group are each made.

A reduction or scan that rounds becomes a scan that takes its elements in order. That costs a group
nothing, since its lanes are other programs or other columns.
"""

from __future__ import annotations

from blockdsl.ir.dtypes import fp32, fp64
from blockdsl.ir.ops import Group, Op, Pick, Rounding
from blockdsl.ir.rewrite import transform
from blockdsl.ir.shapes import with_size
from blockdsl.ir.traverse import outside_combiners, toposort
from blockdsl.ir.uop import Program, Type, UOp, results_of
from blockdsl.passes.contraction import ContractionPolicy, contract_fmas

_EXACT = (Op.ARG, Op.CONST, Op.WHERE, Op.MAX, Op.MIN, Op.ABS, Op.NEG, Op.BITCAST)


def depends_on_order(node: UOp) -> bool:
    """Return whether a node is a reduction or a scan whose combiner rounds."""
    if node.op not in Group.REDUCE_SCAN:
        return False
    return any(x.dtype.is_floating() and x.op not in _EXACT for x in toposort(node.body.results))


def fix_rounding(program: Program, policy: ContractionPolicy | None) -> Program:
    """Return the program with every rounding explicit. `policy` is None if nothing contracts."""
    if policy is not None:
        program = _contracted(program, policy)

    def change(old: UOp, node: UOp) -> UOp | None:
        if depends_on_order(node):
            combiner = _contracted(program.with_body(node.body), policy).body if policy else None
            src = (*node.operands("blocks"), combiner or node.body)
            return node.replace(op=Op.SCAN, src=src, arg=node.arg._replace(in_order=True))
        if node.op is Op.RESULT and old.src[0].op is Op.REDUCE and node.src[0].op is Op.SCAN:
            totals: UOp = results_of(node.src[0])[node.arg]
            axis = node.src[0].arg.axis
            last = Type(node.dtype, with_size(totals.shape, axis, 1))
            pick = Pick(axis, totals.shape[axis] - 1)
            return UOp(Op.SHRINK, last, (totals,), pick).reshape(node.shape)
        return None

    return program.with_body(transform(program.body, change))


def _contracted(program: Program, policy: ContractionPolicy) -> Program:
    """Make the FMAs outside combiners, and round every other product, so that none is made later.

    Narrow floats are never contracted on a CPU.
    """

    def rounded(program: Program, only_narrow: bool) -> Program:
        nodes = toposort([program.body], outside_combiners)
        free = {x for x in nodes if x.op is Op.MUL and x.arg is None}

        def change(old: UOp, node: UOp) -> UOp | None:
            is_left = only_narrow and node.dtype in (fp32, fp64)
            is_chosen = old in free and node.dtype.is_floating() and not is_left
            return node.replace(arg=Rounding.NEAREST) if is_chosen else None

        return program.with_body(transform(program.body, change))

    return rounded(contract_fmas(rounded(program, True), policy), False)

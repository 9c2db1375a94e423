"""Runs rewritten ALU graphs on NumPy arrays, with no back end involved."""

import numpy as np

from blockdsl.ir import numerics
from blockdsl.ir.dtypes import fp32, fp64, to_dtype
from blockdsl.ir.functions import FUNCTIONS
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Rules
from blockdsl.ir.rewrite import rewrite
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Graph, Type, UOp
from blockdsl.ir.verify import block_types
from blockdsl.passes.math import math_rules, software_rules

SOFTWARE = Rules(
    math_rules, software_rules(dict.fromkeys((fp32, fp64), (Op.EXP2, Op.LOG2, Op.RSQRT)))
)


def lowered(build, dtypes, rules):
    """Arguments of those types, and the verified nodes, in order, of `build` on them."""
    with Graph().active():
        args = [UOp(Op.ARG, Type(dtype)) for dtype in dtypes]
        order = toposort([rewrite(build(*args), rules)])
        assert all(block_types.apply(node) is not False for node in order)
    return args, order


def evaluate(build, dtypes, arrays, rules):
    """`build` on arrays in their storage types, after `rules`."""
    args, order = lowered(build, dtypes, rules)
    values = dict(zip(args, arrays))
    with np.errstate(all="ignore"):
        for node in order:
            if node.op is Op.CONST:
                values[node] = numerics.from_scalar(node.arg, node.dtype)
            elif node.op is not Op.ARG:
                sources = [values[source] for source in node.src]
                operand = node.src[-1].dtype
                values[node] = numerics.evaluate(node.op, node.dtype, operand, sources, node.arg)
    return values[order[-1]]


def function(name):
    """Builds the MATH node of that name."""

    def build(*args):
        return UOp(Op.MATH, Type(FUNCTIONS[name][tuple(a.dtype for a in args)]), args, name)

    return build


def call(name, *arrays, rules=SOFTWARE):
    return evaluate(function(name), [to_dtype(a.dtype) for a in arrays], arrays, rules)

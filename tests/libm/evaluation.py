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
from blockdsl.ir.verify import node_problem
from blockdsl.libm import math_rules, software_rules

SOFTWARE = Rules(
    math_rules, software_rules(dict.fromkeys((fp32, fp64), (Op.EXP2, Op.LOG2, Op.RSQRT)))
)


def lowered(build, dtypes, rules):
    """Arguments of those types, and the verified nodes, in order, of `build` on them."""
    with Graph().active():
        args = [UOp(Op.ARG, Type(dtype)) for dtype in dtypes]
        order = toposort([rewrite(build(*args), rules)])
        assert all(node_problem(node) is None for node in order)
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


def edges(dtype):
    """Zeros, infinities, NaN, and the ends of the subnormal and normal ranges, of both signs."""
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal,
        info.tiny,
        0.5,
        1,
        1 + info.eps,
        2,
        2.5,
        3,
        info.max,
        np.inf,
    ]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def combinations(*choices):
    """Operands that run through every combination of the choices."""
    return [grid.ravel() for grid in np.meshgrid(*choices)]


def any_bits(dtype, count, seed=0):
    return (
        np.random.default_rng(seed)
        .integers(0, 256, count * np.dtype(dtype).itemsize, "u1")
        .view(dtype)
    )


def assert_same(got, wanted, *operands):
    """Equal, in the sign of a zero too. Any NaN is as good as another."""
    wanted = np.asarray(wanted, got.dtype)
    same = (got == wanted) & (np.signbit(got) == np.signbit(wanted)) | (got != got) & (
        wanted != wanted
    )
    wrong = [([x[i] for x in operands], got[i], wanted[i]) for i in np.flatnonzero(~same)[:5]]
    assert not wrong, f"(operands, got, wanted): {wrong}"

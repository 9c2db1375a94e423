"""Forward-mode differentiation of an elementwise function, so any activation has a backward pass.

The function is inlined, and the chain rule runs forward over the nodes between its argument and its
result. For `x * sigmoid(x)` that builds `sigmoid(x) + x * sigmoid'(x)`, reusing the same nodes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import blockdsl.language as bl
from blockdsl.errors import CompilationError
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import UOp
from blockdsl.language.extra import libdevice
from blockdsl.ops.views import Block

_LN2 = math.log(2)

# For each op or math function, a map from its result and operands to its partial derivatives.
_PARTIALS: dict[str, Callable[..., tuple[Block, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "fdiv": lambda y, a, b: (1 / b, -y / b),
    "mulacc": lambda y, a, b, c: (b, a, 1),
    "neg": lambda y, a: (-1,),
    "cast": lambda y, a: (1,),
    "abs": lambda y, a: (bl.where(a > 0, 1, bl.where(a < 0, -1, 0)),),
    "where": lambda y, chosen, a, b: (0, chosen, ~chosen),
    **dict.fromkeys(("min", "max"), lambda y, a, b: (y != b, y == b)),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "round"), lambda y, a: (0,)),
    "sqrt": lambda y, a: (0.5 / y,),
    "rsqrt": lambda y, a: (-0.5 * y / a,),
    "pow": lambda y, a, b: (b * libdevice.pow(a, b - 1), y * bl.log(a)),
    **dict.fromkeys(("exp", "fast_expf"), lambda y, a: (y,)),
    "exp2": lambda y, a: (y * _LN2,),
    "expm1": lambda y, a: (y + 1,),
    "log": lambda y, a: (1 / a,),
    "log2": lambda y, a: (1 / (a * _LN2),),
    "log1p": lambda y, a: (1 / (1 + a),),
    "sin": lambda y, a: (bl.cos(a),),
    "cos": lambda y, a: (-bl.sin(a),),
    "atan": lambda y, a: (1 / (1 + a * a),),
    **dict.fromkeys(("tanh", "fast_tanhf"), lambda y, a: (1 - y * y,)),
    "erf": lambda y, a: (2 / math.sqrt(math.pi) * bl.exp(-a * a),),
    "erfc": lambda y, a: (-2 / math.sqrt(math.pi) * bl.exp(-a * a),),
}


def _times(partial: Block, tangent: Block) -> Block:
    """Multiply two derivatives, such that zero times infinity or NaN is zero.

    Those arise where `exp` overflows, or on the side of a `where` that is not selected.
    """
    if not isinstance(partial, bl.tensor):
        return tangent * partial
    partial = partial.to(tangent.dtype)
    return bl.where((partial == 0) | (tangent == 0), 0, partial * tangent)


def with_derivative(function: Callable[[Block], Block], x: Block) -> tuple[Block, Block]:
    """Return `function(x)` and its derivative at `x`. It must be called inside a kernel."""
    y = function(x)
    tangents: dict[UOp, Block] = {x.uop: bl.full(x.shape, 1, x.dtype)}
    for node in toposort([y.uop], lambda node: () if node is x.uop else node.src):
        name = node.arg if node.op is Op.MATH else node.op.name.lower()
        is_piecewise_constant = node.op is Op.CAST or node.dtype.is_bool()
        if not tangents.keys() & node.src or (
            is_piecewise_constant and not node.dtype.is_floating()
        ):
            continue
        if name not in _PARTIALS:
            control = node.op is Op.REGION or node.op in Group.CONTROL
            cause = "a loop or a branch at run time" if control else f"`{name}`"
            raise CompilationError(
                f"the activation has no derivative, since it uses {cause}",
                "Write it with arithmetic, `where` and the usual math functions.",
                node.loc,
            )
        partials = _PARTIALS[name](*map(bl.tensor, (node, *node.src)))
        terms = [
            _times(p, tangents[source])
            for p, source in zip(partials, node.src)
            if source in tangents
        ]
        tangents[node] = functools.reduce(operator.add, terms)
    return y, tangents.get(y.uop, bl.zeros_like(x))

"""Passes a Python float in 64 bits where the kernel converts it to fp64.

    x * (1 - beta)      # x is fp64, and the argument beta is an fp32 scalar

The conversion reads a copy of `1 - beta` that is computed in fp64, from the caller's value. That
holds for any scalar made of such arguments, constants and integers. Every other use sees fp32.
"""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.ir.dtypes import DType, fp32, fp64
from blockdsl.ir.functions import FUNCTIONS
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import dependents, incoming_values, toposort
from blockdsl.ir.uop import Program, UOp
from blockdsl.passes.widening.promote import Promotion


class _FloatPromotion(Promotion):
    def wider(self, dtype: DType) -> DType:
        return fp64 if dtype is fp32 else dtype


def _is_double(node: UOp) -> bool:
    return node.op is Op.PARAM and node.arg.is_double


def _has_fp64_form(node: UOp) -> bool:
    """Return whether an fp32 node has the same meaning in fp64. Arithmetic on blocks stays fp32."""
    if node.op is Op.CAST:
        return node.src[0].dtype.is_int()
    if node.op in Group.VIEW or node.op in (Op.CONST, Op.WHERE) or _is_double(node):
        return True
    if node.shape or any(source.dtype is not fp32 for source in node.src):
        return False
    if node.op is Op.MATH:
        return (fp64,) * len(node.src) in FUNCTIONS[node.arg]
    return node.op in Group.ALU and node.arg is None  # an arg asks for fp32's own rounding


def widen_float_arguments(program: Program) -> Program:
    """Return `program`, in which a parameter whose 64 bits are needed has the type fp64."""
    doubles = list(filter(_is_double, program.params))
    order = toposort([program.body]) if doubles else []
    casts = [x for x in order if x.op is Op.CAST and (x.src[0].dtype, x.dtype) == (fp32, fp64)]
    if not casts:
        return program
    with program.graph.active():
        incoming = incoming_values(program.body)

        def floats_of(node: UOp) -> Sequence[UOp]:
            return [source for source in incoming.get(node, node.src) if source.dtype is fp32]

        operands = {x: floats_of(x) for x in toposort((cast.src[0] for cast in casts), floats_of)}
        rounded = [x for x in operands if x not in incoming and not _has_fp64_form(x)]
        exact = dependents(doubles, operands) - dependents(rounded, operands)
        readers = {cast for cast in casts if cast.src[0] in exact}
        chosen = set(toposort((cast.src[0] for cast in readers), floats_of))
        return _FloatPromotion(chosen, readers).run(program) if readers else program

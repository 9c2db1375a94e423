"""Whether a program can reach memory that is no argument's."""

from __future__ import annotations

from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Program, UOp


def _is_raw(node: UOp) -> bool:
    if node.op is Op.BITCAST:  # a null pointer only stands in for one that is never used
        source = node.src[0].src[0] if node.src[0].op is Op.CAST else node.src[0]
        return not source.dtype.is_ptr() and not source.is_const(0)
    return node.op is Op.LOAD


def makes_raw_pointers(program: Program) -> bool:
    """Whether it casts an integer to a pointer, or loads one. Such a pointer has no bounds."""
    return any(node.dtype.is_ptr() and _is_raw(node) for node in toposort([program.body]))

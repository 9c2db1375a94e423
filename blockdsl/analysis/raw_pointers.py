"""Finds raw pointers: those that derive from no argument, and so may reach any memory."""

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
    """Return whether a program loads a pointer or casts an integer to one.

    Such a pointer has no known bounds.
    """
    return any(node.dtype.is_ptr() and _is_raw(node) for node in toposort([program.body]))

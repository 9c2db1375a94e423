"""What Python's operators mean in a kernel, on constants and on tensors."""

from __future__ import annotations

import ast
import contextlib
import operator
from collections.abc import Callable
from typing import Any

from blockdsl.ir.dtypes import DType, to_dtype, u1
from blockdsl.language.composite import Composite
from blockdsl.language.math import where
from blockdsl.language.tensors import tensor


def _not(x: Any) -> Any:
    if isinstance(x, Composite) and hasattr(x, "__not__"):  # Triton's name for this operator
        return x.__not__()
    return ~x.to(u1) if isinstance(x, tensor) else not x


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: _not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}


def logical(is_and: bool, a: Any, b: Any) -> Any:
    """Return `a and b` or `a or b` elementwise, where `a` did not short-circuit at compile time."""
    if not isinstance(a, tensor):
        return b
    if a.dtype is u1 and not isinstance(b, tensor):
        # a constant that decides the result stays constant
        return a if bool(b) is is_and else bool(b)
    if a.dtype is u1 and b.dtype is u1:
        return a & b if is_and else a | b
    return where(a, b, a) if is_and else where(a, a, b)


def _is_member(value: Any, members: Any) -> Any:
    """Return `value in members`, elementwise."""
    if isinstance(members, str):
        return value in members
    found: Any = False
    for member in members:
        found = logical(False, found, compare(ast.Eq, value, member))
        if found is True:
            break
    return found


def compare(op: type[ast.cmpop], a: Any, b: Any) -> Any:
    """Apply a comparison. Only None equals None, and a dtype equals each string that names it."""
    if op in (ast.In, ast.NotIn):
        found = _is_member(a, b)
        return found if op is ast.In else OPERATORS[ast.Not](found)
    if op in (ast.Eq, ast.NotEq):
        if a is None or b is None:
            return (a is b) is (op is ast.Eq)
        if isinstance(a, DType | str) and isinstance(b, DType | str) and type(a) is not type(b):
            with contextlib.suppress(ValueError):  # a word such as "auto" equals no dtype
                a, b = to_dtype(a), to_dtype(b)
    return OPERATORS[op](a, b)

"""Recognises splats: blocks in which every element is the same scalar."""

from __future__ import annotations

from blockdsl.ir.ops import Op
from blockdsl.ir.uop import Type, UOp


def as_scalar(x: UOp) -> UOp | None:
    """Return the scalar that every element of a simplified block equals, if there is one."""
    if not x.shape:
        return x
    if x.op is Op.CONST:
        return UOp(Op.CONST, Type(x.dtype), (), x.arg)
    return x.src[0] if x.op is Op.EXPAND and not x.src[0].shape else None

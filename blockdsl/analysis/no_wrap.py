"""No-wrap arithmetic (LLVM's nsw): the sums that are assumed not to overflow.

The address analysis reads the signed sums and products that feed a pointer as unbounded integers,
which is wrong only if they overflow. passes/widening/offsets.py keeps the user's sums from
overflowing, and no pass may add one that does. No-wrap is the default here, so the flag is the
opposite of LLVM's: an ADD with the arg WRAPS may overflow. A pass needs that flag in two cases:

    (i * 40503) // 1        # without its division, the product would feed the pointer
    i + counter * step      # for `i += step`: the product may wrap although no `i` does

In the first, `keep_wrapping` adds a 0 with the flag, which ends the assumption. In the second,
`add_offset` computes the offset in int64 and narrows it last, so that the analysis can still add
its exact value.
"""

from __future__ import annotations

from collections.abc import Generator

from blockdsl.analysis.memo import per_graph
from blockdsl.analysis.ranges import choices, may_overflow, range_of
from blockdsl.analysis.splats import as_scalar
from blockdsl.ir.dtypes import SIGNED, DType, i64
from blockdsl.ir.ops import WRAPS, Group, Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import UOp

_SEEN_THROUGH = Group.VIEW | {Op.HINT, Op.WHERE, Op.STACK}  # by the analysis, or by a later rule


def is_no_wrap(node: UOp) -> bool:
    """Return whether `node` is a sum or product that is nsw if it feeds a pointer."""
    if node.op not in Group.SUM or node.dtype not in SIGNED:
        return False
    return node.arg is not WRAPS or int64_offset(node) is not None


def is_sign_extension(node: UOp) -> bool:
    """Return whether `node` casts a signed integer to a wider one."""
    if node.op is not Op.CAST or node.dtype not in SIGNED:
        return False
    return node.src[0].dtype in SIGNED and node.src[0].dtype.bits < node.dtype.bits


@per_graph
def may_break_no_wrap(node: UOp) -> Generator[UOp, bool, bool]:
    """Return whether `node` holds a sum that may wrap, but would be taken for nsw."""
    if not node.shape or node.dtype not in SIGNED:  # a scalar is computed as it is written
        return False
    if node.op is Op.ARG or node.op is Op.RESULT:  # a sum may yet take its place
        return True
    if is_no_wrap(node):
        if may_overflow(node):
            return True
    elif node.op not in _SEEN_THROUGH and not is_sign_extension(node):
        return False
    for source in node.src:
        if (yield source):
            return True
    return False


def keep_wrapping(x: UOp) -> UOp:
    """Return `x` in a form that may still wrap if it comes to feed a pointer.

    A rule calls this when it removes the mask, shift or division that stood around `x`.
    """
    return x.alu(Op.ADD, 0, arg=WRAPS) if may_break_no_wrap(x) else x


def offset_dtype(dtype: DType) -> DType:
    """Return the type in which to add up the offsets of a pointer or an integer block."""
    return i64 if dtype.is_ptr() or dtype in SIGNED else dtype


def add_offset(base: UOp, offset: UOp) -> UOp:
    """Return a pointer or an integer plus `offset`, a scalar of its `offset_dtype`."""
    if base.dtype.is_ptr():
        return base.index(offset)
    if offset.dtype is base.dtype:
        return base + offset
    if not base.shape or range_of(offset).fits(base.dtype):
        return base + _narrowed(offset, base.dtype)
    return base.alu(Op.ADD, offset.cast(base.dtype), arg=WRAPS)


def int64_offset(node: UOp) -> UOp | None:
    """Return the int64 scalar that `add_offset` added to make `node`, or None."""
    narrow = as_scalar(node.src[1]) if node.arg is WRAPS else None
    if narrow is None or narrow.op is not Op.CAST or narrow.src[0].dtype is not i64:
        return None
    return narrow.src[0]


def _narrowed(offset: UOp, dtype: DType) -> UOp:
    """Return an int64 scalar as `dtype`, with its arithmetic in that cheaper type too."""

    def operands(node: UOp) -> tuple[UOp, ...]:
        return node.src if node.op in Group.SUM else choices(node) if node.op is Op.WHERE else ()

    narrow: dict[UOp, UOp] = {}
    for node in toposort([offset], operands):
        parts = [narrow[source] for source in operands(node)]
        if node.op is Op.WHERE:
            narrow[node] = node.operand("condition").where(*parts)
        else:
            narrow[node] = parts[0].alu(node.op, *parts[1:]) if parts else node.cast(dtype)
    return narrow[offset]

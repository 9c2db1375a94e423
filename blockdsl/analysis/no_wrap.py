"""The licence to overflow, and how passes stay inside it.

The address analysis reads the signed sums and products that feed a pointer as whole numbers, which
is wrong only if they overflow. widening/offsets.py keeps the user's from that, and no pass may add
one that does. There are two ways to do so, and an ADD with the arg WRAPS prevents both:

    (i * 40503) // 1        # without its division, the product would feed the pointer
    i + counter * step      # for `i += step`: the product may wrap although no `i` does

The first is `sealed`: it adds a 0 that the analysis does not trust. The second is `advanced`: its
offset is an int64 that is narrowed last, so the analysis can still add the whole number.
"""

from __future__ import annotations

from collections.abc import Generator

from blockdsl.analysis.memo import per_graph
from blockdsl.analysis.ranges import may_overflow, range_of
from blockdsl.analysis.splats import as_scalar
from blockdsl.ir.dtypes import SIGNED, DType, i64
from blockdsl.ir.ops import WRAPS, Group, Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import UOp

_SEEN_THROUGH = Group.VIEW | {Op.HINT, Op.WHERE, Op.STACK}  # by the analysis, or by a later rule


def is_trusted_sum(node: UOp) -> bool:
    """Whether a sum or product that feeds a pointer may be read in whole numbers."""
    if node.op not in Group.SUM or node.dtype not in SIGNED:
        return False
    return node.arg is not WRAPS or whole_offset(node) is not None


def is_sign_extension(node: UOp) -> bool:
    if node.op is not Op.CAST or node.dtype not in SIGNED:
        return False
    return node.src[0].dtype in SIGNED and node.src[0].dtype.bits < node.dtype.bits


@per_graph
def may_break_no_wrap(node: UOp) -> Generator[UOp, bool, bool]:
    """Whether the analysis would trust a sum in `node` that ranges do not keep from wrapping."""
    if not node.shape or node.dtype not in SIGNED:  # a scalar is computed as it is written
        return False
    if node.op is Op.ARG or node.op is Op.RESULT:  # a sum may yet take its place
        return True
    if is_trusted_sum(node):
        if may_overflow(node):
            return True
    elif node.op not in _SEEN_THROUGH and not is_sign_extension(node):
        return False
    for source in node.src:
        if (yield source):
            return True
    return False


def sealed(x: UOp) -> UOp:
    """`x`, for a rule that removes the mask, shift or division which stood around it."""
    return x.alu(Op.ADD, 0, arg=WRAPS) if may_break_no_wrap(x) else x


def offset_dtype(dtype: DType) -> DType:
    """The type in which to add up the steps of a pointer or an integer block."""
    return i64 if dtype.is_ptr() or dtype in SIGNED else dtype


def advanced(base: UOp, offset: UOp) -> UOp:
    """A pointer or an integer, moved by a scalar of its `offset_dtype`."""
    if base.dtype.is_ptr():
        return base.index(offset)
    if offset.dtype is base.dtype:
        return base + offset
    if not base.shape or range_of(offset).fits(base.dtype):
        return base + _narrowed(offset, base.dtype)
    return base.alu(Op.ADD, offset.cast(base.dtype), arg=WRAPS)


def whole_offset(node: UOp) -> UOp | None:
    """The int64 scalar that an `advanced` block has moved by."""
    narrow = as_scalar(node.src[1]) if node.arg is WRAPS else None
    if narrow is None or narrow.op is not Op.CAST or narrow.src[0].dtype is not i64:
        return None
    return narrow.src[0]


def _narrowed(offset: UOp, dtype: DType) -> UOp:
    """An int64 scalar as `dtype`, with its arithmetic in that type too, which is cheaper."""

    def operands(node: UOp) -> tuple[UOp, ...]:
        return node.src if node.op in Group.SUM else node.src[1:] if node.op is Op.WHERE else ()

    narrow: dict[UOp, UOp] = {}
    for node in toposort([offset], operands):
        parts = [narrow[source] for source in operands(node)]
        if node.op is Op.WHERE:
            narrow[node] = node.src[0].where(*parts)
        else:
            narrow[node] = parts[0].alu(node.op, *parts[1:]) if parts else node.cast(dtype)
    return narrow[offset]

"""Nearly exact fp32 products on narrower matrix instructions: tf32x3, bf16x3 and bf16x6.

Each operand is split into parts that add up to it, the largest first. With two parts,

    (a0 + a1) @ (b0 + b1)  is about  a0 @ b0 + (a1 @ b0 + a0 @ b1)

and the product that is left out is as small as what the split has lost. The small terms have a sum
of their own. The functions here build elementwise ops, on blocks or on a thread's registers.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.ir.dtypes import DType, bf16, fp32, u16, u32
from blockdsl.ir.ops import Accuracy, Op, Precision, Rounding
from blockdsl.ir.uop import UOp

_TF32_DROPS = 13  # of the low bits of an fp32


class Split(NamedTuple):
    """A split into so many `parts` of `dtype`, where fp32 stands for tf32."""

    dtype: DType
    parts: int

    @property
    def accuracy(self) -> Accuracy:
        """The accuracy of a dot of two parts."""
        return Accuracy("tf32" if self.dtype is fp32 else "ieee")

    @property
    def small_terms(self) -> list[tuple[int, int]]:
        """The parts of a and b to multiply besides the first two, from the smallest product up."""
        ranks = range(self.parts - 1, 0, -1)
        return [(rank - right, right) for rank in ranks for right in range(rank + 1)]

    def parts_of(self, x: UOp) -> list[UOp]:
        """Return the parts of `x`. Those after the first are NaN if `x` is not finite."""
        if self.dtype is fp32:
            high = _rounded(x, _TF32_DROPS)
            return [high, _less(x, high)]
        high = _rounded(x, 16)
        parts, rest = [(high.bitcast(u32) >> 16).cast(u16).bitcast(bf16)], _less(x, high)
        while len(parts) < self.parts:
            parts.append(rest.cast(bf16))
            rest = _less(rest, parts[-1].cast(fp32))
        return parts


SPLITS: dict[Precision, Split] = {
    "tf32x3": Split(fp32, 2),
    "bf16x3": Split(bf16, 2),
    "bf16x6": Split(bf16, 3),
}


def with_small_terms(main: UOp, small: UOp) -> UOp:
    """Return the sum of both. With an infinite operand `small` is NaN, and `main` alone counts."""
    return main + small.ne(small).where(0.0, small)


def _rounded(x: UOp, dropped: int) -> UOp:
    """Round away so many low bits of an fp32, or truncate them where rounding could overflow."""
    bits = x.bitcast(u32)
    raised = abs(x).lt(2.0**127).where(bits + (1 << dropped - 1), bits)
    return (raised & -1 << dropped).bitcast(fp32)


def _less(x: UOp, part: UOp) -> UOp:
    """Return `x - part`, which is exact. It must not fuse with a product that made `x`."""
    return x.alu(Op.SUB, part, arg=Rounding.NEAREST)

"""The one analysis of pointers, indices and masks, for every back end.

Three kinds of knowledge lie behind it: linear.py has a block's origin and strides as run-time
scalars, masks.py turns comparisons of those into boxes, and steps.py has what is certain at
compile time. It expects simplified UOps, and sees through loops after `COMMON_PASSES`.
"""

from __future__ import annotations

from collections.abc import Callable

from blockdsl.analysis.affine.forms import Affine
from blockdsl.analysis.affine.inference import Linearity, Question, always, every_bit
from blockdsl.analysis.axis_info import AxisInfo, Key, axis_info_of, find_steps, mask_steps
from blockdsl.analysis.masks import Bounds, Limits, box, find_limits
from blockdsl.ir.dtypes import i64
from blockdsl.ir.shapes import axis_bits, with_size
from blockdsl.ir.uop import UOp


class AddressAnalysis:
    """Use it inside `graph.active()`. The nodes that it gives exist wherever the question does."""

    def __init__(self, simplify: Callable[[UOp], UOp]) -> None:
        self.simplify = simplify
        self._linearity = Linearity(self.simplify)
        self._steps = find_steps()
        self._limits: dict[UOp, Limits] = {}

    def affine(self, x: UOp) -> Affine | None:
        """An integer or pointer block as a scalar origin, a stride for each axis, and a guard."""
        return self._affine(x, range(len(x.shape)))

    def along(self, x: UOp, axis: int) -> Affine | None:
        """The same for one axis alone. The origin and guard have size 1 on that axis."""
        found, shape = self._affine(x, range(axis, axis + 1)), with_size(x.shape, axis, 1)
        if found is None:
            return None
        origin, guard = (self.simplify(part.expand(shape)) for part in (found.origin, found.guard))
        return Affine(origin, found.strides, guard)

    def _affine(self, x: UOp, axes: range) -> Affine | None:
        runs = [axis_bits(x.shape, axis) for axis in axes]
        form = self._linearity[Question(x, frozenset().union(*runs))]
        if form is None:
            return None
        dtype = i64 if x.dtype.is_ptr() else x.dtype
        strides = [step.node(dtype) for run in runs if (step := form.stride(run)) is not None]
        if len(strides) < len(runs):
            return None
        return Affine(form.origin, tuple(map(self.simplify, strides)), form.guard)

    def limits(self, mask: UOp) -> Limits:
        """A mask as the comparisons that each bound one axis, and what is left of it."""
        if mask not in self._limits:
            self._limits[mask] = find_limits(mask, self._linearity)
        return self._limits[mask]

    def guarded_bounds(self, mask: UOp) -> tuple[Bounds, UOp]:
        """A mask as a box, wherever a scalar guard is true: when no compared index wraps."""
        limits = self.limits(mask)
        return box(limits, self._linearity), limits.guard

    def all_true(self, mask: UOp) -> UOp | None:
        """A scalar that is true only if a whole mask is. It sees through causal masks too."""
        guard = self._linearity.run(always(mask, every_bit(mask)))
        return guard and self.simplify(guard)

    def axis_info(self, x: UOp) -> AxisInfo:
        """What is known at compile time of an integer, pointer or mask.

        The user's hints count only for a pointer, so that they can do no more than widen an access.
        """
        return axis_info_of(x, self._steps[Key(x, hinted=x.dtype.is_ptr())])

    def mask_constancy(self, pointer: UOp, mask: UOp) -> tuple[int, ...]:
        """For each axis, the length of the runs in which the mask of an aligned access is equal."""
        return axis_info_of(mask, mask_steps(mask, pointer, self._steps)).constancy

"""Lowers memory accesses: pointers become an origin and strides, and masks become boxes.

A box is a rectangle of indices, outside which a mask is false. The pass writes what the affine
analysis knows into the graph, so that code generation can use vector loads and stores, and it adds
the bounds checks.

    load(x + pid * 64 + arange(64), pid * 64 + arange(64) < n)

becomes

    pointers = STRIDED(x + pid * 64, 1);  mask = BOX(0, clamp(n - pid * 64))
    if the first or the last pointer of the box is outside x:
        FAULT(mask & pointers outside x)
    load(pointers, mask)

An access is also transposed, if need be, so that its last axis is the one that is contiguous in
memory. bounds_checks.py writes the `if`.

A flat index that is taken apart by `//` and `%` gets the first of these forms that fits it:

1. The quotients cancel, and the whole block is evenly spaced (quotients.py).
2. Short rows end at the same places in every block, so the block is reshaped into them.
3. The rows are found at run time, and the pointers become a RUNS and the mask a SPAN (runs.py).
"""

from __future__ import annotations

import functools
import operator

from blockdsl.analysis.addresses import AddressAnalysis
from blockdsl.analysis.affine.forms import Affine
from blockdsl.analysis.aliasing import base_pointers
from blockdsl.analysis.conjuncts import conjuncts
from blockdsl.analysis.ranges import power_dividing, range_of
from blockdsl.analysis.splats import as_scalar
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.passes.bounds_checks import (
    BoxedMask,
    check_box,
    check_each_lane,
    check_runs,
    site_of,
    unbounded,
)
from blockdsl.backends.cpu.passes.quotients import (
    Recombiner,
    compare_dividend,
    divides,
    guard_of_true_test,
)
from blockdsl.backends.cpu.passes.runs import Cut, Run, RunAnalysis, axis_length, last_axis
from blockdsl.backends.cpu.runtime.abi import Site
from blockdsl.ir.dtypes import i64, u1, u64
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import sequence, transform
from blockdsl.ir.uop import VOID, Program, Type, UOp, const
from blockdsl.passes.simplify import Simplifier

_SHORTEST_AXIS = 32  # that is worth splitting into rows
_SHORT_ROW = 64  # Up to this length, finding a row at run time costs more than reading it.


def lower_accesses(program: Program, checked: bool, lanes: int, transposes: bool) -> Program:
    """Lower every access. Unless it `transposes`, each keeps the order of its axes."""
    lowering = _Lowering(checked, lanes, transposes)
    return program.with_body(transform(program.body, lowering.change))


class _Lowering:
    def __init__(self, checked: bool, lanes: int, transposes: bool) -> None:
        self.checked, self.lanes, self.transposes = checked, lanes, transposes
        self.simplify = Simplifier()
        self.addresses = AddressAnalysis(self.simplify)
        self.recombiner, self.runs = Recombiner(self.simplify), RunAnalysis(self.simplify)
        self.cuts: set[Cut] = set()  # the divisions whose runs some access follows

    def change(self, old: UOp, node: UOp) -> UOp | None:
        if node.op in Group.MEMORY:
            return self._access(node)
        if node.op is Op.ASSERT:
            site = Site("assert", message=node.arg)
            failed = ~node.operand("condition")
            return UOp(CpuOp.FAULT, VOID, (failed, const(0, u64, failed.shape)), site)
        if node.op is Op.WHERE and node.shape and node.dtype.is_floating():
            # A limit that is not constant is most likely the edge of the data, and far away.
            mask = self._mask(node.operand("condition"))
            has_span = any(part.op is CpuOp.SPAN for part in conjuncts(mask.bounds.rest))
            if has_span or any(limit.op is not Op.CONST for limit in mask.bounds.upper):
                return node.with_operands(condition=mask.node)
        return None

    def _mask(self, mask: UOp) -> BoxedMask:
        """Return `mask` as a box and a remainder, under the guard that makes the box valid."""
        bounds, guard = self.addresses.guarded_bounds(mask)
        if divides(bounds.rest) or (not guard.is_const(True) and divides(mask)):
            # Such a test is a box only in a block that stays within one row, which is not likely.
            plain, divided, exact = [], [], const(True, u1)
            for part in conjuncts(mask):
                if not divides(part):
                    plain.append(part)
                elif (found := compare_dividend(part)) and self._is_box(found[0]):
                    plain.append(found[0])
                    exact &= found[1]
                elif not self.cuts and (holds := guard_of_true_test(part, self.addresses.all_true)):
                    exact &= holds
                else:
                    divided.append(part)
            bounds, guard = self.addresses.guarded_bounds(self._all(plain, mask))
            rest = self._all([bounds.rest, *self._spanned(divided, mask)], mask)
            bounds, guard = bounds._replace(rest=rest), self.simplify(guard & exact)
        whole = _unboxed(mask)
        if (bounds.lower, bounds.upper) == (whole.bounds.lower, whole.bounds.upper):
            if guard.is_const(True) or not divides(mask):
                return _unboxed(bounds.rest) if guard.is_const(True) else whole
            return _unboxed(_guarded(guard, bounds.rest, mask))
        limits = tuple(limit for pair in zip(bounds.lower, bounds.upper) for limit in pair)
        box = UOp(CpuOp.BOX, mask.type, limits)
        box = box if bounds.rest.is_const(True) else box & bounds.rest
        return BoxedMask(_guarded(guard, box, mask), bounds, guard)

    def _all(self, tests: list[UOp], like: UOp) -> UOp:
        return self.simplify(functools.reduce(operator.and_, tests, like.const_like(True)))

    def _is_box(self, test: UOp) -> bool:
        return self.addresses.limits(self.simplify(test)).rest.is_const(True)

    def _spanned(self, tests: list[UOp], mask: UOp) -> list[UOp]:
        """Return `tests`, with one SPAN for those that follow the same runs as an access does."""
        if not self.cuts:
            return tests
        span, others = self.runs.span(tests, mask.shape)
        if not span.run.cuts or not self.cuts.issuperset(span.run.cuts):
            return tests
        general = self._all([test for test in tests if test not in others], mask)
        length = self.simplify(span.run.length(mask.shape))
        return [UOp(CpuOp.SPAN, mask.type, (general, length, span.lower, span.upper)), *others]

    def _spacing(self, pointer: UOp) -> Affine | None:
        """Return the strides of the whole block, or else those of its contiguous axis alone."""
        whole = self.addresses.affine(pointer)
        if whole is not None and whole.guard.is_const(True):
            return whole
        rank = len(pointer.shape)
        # Strides for the whole block that need a guard are replaced only by unguarded strides for
        # its last axis.
        axes = reversed(range(rank)) if whole is None else [rank - 1]
        for axis in axes:
            rows = self.addresses.along(pointer, axis) if pointer.shape[axis] > 1 else None
            if rows is not None and rows.guard.is_const(True) and rows.strides[0].is_const(1):
                strides = tuple(const(n == axis, i64) for n in range(rank))
                return Affine(rows.origin, strides, const(True, u1))
        return whole

    def _pieces(self, pointer: UOp, mask: UOp, run: Run) -> tuple[UOp, Affine] | None:
        """Split the last axis into pieces, if constant divisors never end a run within one.

        Return the reshaped pointers and their strides.
        """
        axis, size = last_axis(pointer.shape), axis_length(pointer.shape)
        piece = size
        for dividend, divisor, step in run.cuts:
            line = self.addresses.along(dividend, last_axis(dividend.shape))
            if divisor.op is not Op.CONST or step != 1 or line is None:
                return None
            piece = min(piece, power_dividing(divisor.arg), range_of(line.origin).divisor)
        if piece == 1:
            return None
        shape = pointer.shape if piece == size else (*pointer.shape[:axis], size // piece, piece)
        pieces = self.simplify(pointer.reshape(shape))
        if (found := self.addresses.affine(pieces)) is not None:
            return pieces, found
        # Pieces cost an origin each, and leave a mask that divides to the vectors.
        longest = _SHORT_ROW // 2 if divides(mask) else min(_SHORT_ROW, 4 * piece)
        if piece < self.lanes or min(cut.divisor.arg for cut in run.cuts) > longest:
            return None
        if (found := self.addresses.along(pieces, len(shape) - 1)) is None:
            return None
        guard = const(True, u1) if found.guard.is_const(True) else found.guard
        strides = (const(0, i64),) * (len(shape) - 1) + found.strides
        return pieces, Affine(found.origin, strides, guard)

    def _layout(self, pointer: UOp, mask: UOp) -> tuple[UOp, Affine | None]:
        """Return the pointers, perhaps reshaped, with their strides; or a RUNS; or a gather."""
        spacing = self._spacing(pointer)
        if spacing is not None and spacing.guard.is_const(True):
            return pointer, spacing
        plain = self.recombiner.pointer(pointer) if divides(pointer) else None
        if plain is not None and (found := self._spacing(plain)) is not None:
            return plain, found
        size = axis_length(pointer.shape)
        if size < _SHORTEST_AXIS or (run := self.runs[pointer]) is None or not run.cuts:
            return pointer, spacing
        is_short = any(by.op is Op.CONST and by.arg < size for _, by, _ in run.cuts)
        if spacing is not None and not (run.has_quotient or is_short or size == pointer.numel):
            return pointer, spacing
        if (pieces := self._pieces(pointer, mask, run)) is not None:
            return pieces
        long = const(True, u1)
        for cut in run.cuts:
            if (divisor := as_scalar(cut.divisor)) is not None:
                long &= divisor.ge(self.lanes * abs(cut.step))
        if (long := self.simplify(long)).is_const(False):
            return pointer, None
        self.cuts.update(run.cuts)
        sources = (pointer, self.simplify(run.length(pointer.shape)), run.stride, long)
        return UOp(CpuOp.RUNS, pointer.type, sources), None

    def _access(self, access: UOp) -> UOp:
        pointer, mask, *values = access.src
        spacing = boxed = None
        if pointer.shape:
            pointer, spacing = self._layout(pointer, mask)
            mask = (boxed := self._mask(mask)).node
        if pointer.shape != mask.shape:  # The pieces have other axes than the box.
            mask, *values = (block.reshape(pointer.shape) for block in (mask, *values))
            boxed = _unboxed(mask)
        # The axis that is contiguous in memory goes last.
        order = list(range(len(pointer.shape)))
        if spacing is not None and self.transposes:
            order.sort(key=lambda axis: _is_unit(spacing.strides[axis]) and pointer.shape[axis] > 1)
        back = sorted(order, key=order.__getitem__)
        lowered = pointer.permute(order)
        if spacing is not None:
            origin = spacing.origin.permute(order) if spacing.origin.shape else spacing.origin
            sources = (origin, *(spacing.strides[axis] for axis in order))
            lowered = _guarded(spacing.guard, UOp(CpuOp.STRIDED, lowered.type, sources), lowered)
        checks = []
        if self.checked and (roots := base_pointers(pointer)):
            site, used = site_of(access, roots), lowered.permute(back)
            if pointer.op is CpuOp.RUNS:
                span, _ = self.runs.span(conjuncts(access.operand("mask")), mask.shape)
                checks = [check_runs(site, pointer, mask, span, self.simplify)]
            elif spacing is None or boxed is None:
                checks = [check_each_lane(site, used, mask)]
            else:
                checks = [check_box(site, used, spacing, boxed, self.simplify)]
        sources = (lowered, *(block.permute(order) for block in (mask, *values)))
        if access.op is Op.STORE:
            return sequence([*checks, access.with_src(sources)])
        made = access.replace(type=Type(access.dtype, lowered.shape), src=sources)
        result = made.permute(back).reshape(access.shape)
        self.runs.loads[result] = access
        return sequence([*checks, made], result)


def _unboxed(mask: UOp) -> BoxedMask:
    """Return a mask of which nothing is known, so that its box is the whole block."""
    return BoxedMask(mask, unbounded(mask), const(True, u1))


def _is_unit(stride: UOp) -> bool:
    return stride.is_const(1) or stride.is_const(-1)


def _guarded(guard: UOp, usual: UOp, general: UOp) -> UOp:
    if guard.is_const(True):
        return usual
    return UOp(CpuOp.GUARDED, usual.type, (guard, usual, general))

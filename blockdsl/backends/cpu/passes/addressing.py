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
"""

from __future__ import annotations

from blockdsl.analysis.addresses import AddressAnalysis
from blockdsl.analysis.affine.forms import Affine
from blockdsl.analysis.aliasing import base_pointers
from blockdsl.analysis.conjuncts import conjuncts
from blockdsl.analysis.masks import Bounds
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.passes.bounds_checks import (
    BoxedMask,
    check_box,
    check_each_lane,
    site_of,
)
from blockdsl.backends.cpu.runtime.abi import Site
from blockdsl.ir.dtypes import i32, i64, u1, u64
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import sequence, transform
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import VOID, Program, Type, UOp, const
from blockdsl.passes.simplify import Simplifier

_PIECE = 16  # the most lanes that any target has


def lower_accesses(program: Program, checked: bool) -> Program:
    lowering = _Lowering(checked)
    return program.with_body(transform(program.body, lowering.change))


class _Lowering:
    def __init__(self, checked: bool) -> None:
        self.checked = checked
        self.addresses = AddressAnalysis(Simplifier())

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
            if any(limit.op is not Op.CONST for limit in mask.bounds.upper):
                return node.with_operands(condition=mask.node)
        return None

    def _mask(self, mask: UOp) -> BoxedMask:
        """Return `mask` as a box and a remainder, under the guard that makes the box valid."""
        bounds, guard = self.addresses.guarded_bounds(mask)
        if not guard.is_const(True) and _divides(mask):
            # Such a test is a box only in a block that stays within one row, which is not likely.
            plain = rest = mask.const_like(True)
            for part in conjuncts(mask):
                if _divides(part):
                    rest &= part
                else:
                    plain &= part
            bounds, guard = self.addresses.guarded_bounds(self.addresses.simplify(plain))
            bounds = bounds._replace(rest=self.addresses.simplify(bounds.rest & rest))
        whole = _unboxed(mask)
        if (bounds.lower, bounds.upper) == (whole.bounds.lower, whole.bounds.upper):
            return whole
        limits = tuple(limit for pair in zip(bounds.lower, bounds.upper) for limit in pair)
        box = UOp(CpuOp.BOX, mask.type, limits)
        box = box if bounds.rest.is_const(True) else box & bounds.rest
        return BoxedMask(_guarded(guard, box, mask), bounds, guard)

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

    def _pieces(self, pointer: UOp) -> tuple[UOp, Affine] | None:
        """Split the last axis into vectors. Return the reshaped pointers and each vector's strides.

        This serves a flat index that is taken apart by `//` and `%`, which is still evenly spaced
        within nearly every vector.
        """
        *rows, length = pointer.shape
        if length < 2 * _PIECE:
            return None
        pieces = self.addresses.simplify(pointer.reshape((*rows, length // _PIECE, _PIECE)))
        found = self.addresses.along(pieces, len(rows) + 1)
        if found is None or not (_is_unit(found.strides[0]) or found.strides[0].is_const(0)):
            return None
        guard = const(True, u1) if found.guard.is_const(True) else found.guard
        strides = (const(0, i64),) * (len(rows) + 1) + found.strides
        return pieces, Affine(found.origin, strides, guard)

    def _access(self, access: UOp) -> UOp:
        pointer, mask, *values = access.src
        spacing = boxed = None
        if pointer.shape:
            spacing, boxed = self._spacing(pointer), self._mask(mask)
            mask, flat = boxed.node, pointer.numel == pointer.shape[-1]
            if spacing is None or (flat and not spacing.guard.is_const(True) and _divides(pointer)):
                pointer, spacing = self._pieces(pointer) or (pointer, spacing)
        if pointer.shape != mask.shape:  # The pieces have other axes than the box.
            mask, *values = (block.reshape(pointer.shape) for block in (mask, *values))
            boxed = _unboxed(mask)
        # The axis that is contiguous in memory goes last.
        order = list(range(len(pointer.shape)))
        if spacing is not None:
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
            if spacing is None or boxed is None:
                checks = [check_each_lane(site, used, mask)]
            else:
                checks = [check_box(site, used, spacing, boxed, self.addresses.simplify)]
        sources = (lowered, *(block.permute(order) for block in (mask, *values)))
        if access.op is Op.STORE:
            return sequence([*checks, access.with_src(sources)])
        made = access.replace(type=Type(access.dtype, lowered.shape), src=sources)
        return sequence([*checks, made], made.permute(back).reshape(access.shape))


def _unboxed(mask: UOp) -> BoxedMask:
    """Return a mask of which nothing is known, so that its box is the whole block."""
    lower = tuple(const(0, i32) for _ in mask.shape)
    upper = tuple(const(size, i32) for size in mask.shape)
    return BoxedMask(mask, Bounds(lower, upper, mask), const(True, u1))


def _divides(block: UOp) -> bool:
    """Return whether a block is computed with `//` or `%` of blocks."""
    blocks = toposort([block], lambda node: node.src if node.shape and not node.is_effect else ())
    return any(node.shape and node.op in (Op.IDIV, Op.MOD) for node in blocks)


def _is_unit(stride: UOp) -> bool:
    return stride.is_const(1) or stride.is_const(-1)


def _guarded(guard: UOp, usual: UOp, general: UOp) -> UOp:
    if guard.is_const(True):
        return usual
    return UOp(CpuOp.GUARDED, usual.type, (guard, usual, general))

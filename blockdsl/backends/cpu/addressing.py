"""Puts what the address analysis knows into the graph, and adds the bounds checks.

    load(x + pid * 64 + arange(64), pid * 64 + arange(64) < n)

becomes

    pointers = STRIDED(x + pid * 64, 1);  mask = BOX(0, clamp(n - pid * 64))
    if the first or the last pointer of the box is outside x:
        FAULT(mask & pointers outside x)
    load(pointers, mask)

So an evenly spaced block costs one scalar check, and only a gather checks each lane. An access is
also transposed, if need be, so that its last axis is the one that is contiguous in memory.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from blockdsl.backends.cpu.abi import Site
from blockdsl.backends.cpu.ops import STRIDE_LIMIT, CpuOp, Extent, fold_with
from blockdsl.ir.dtypes import i32, i64, pointee, u1, u64
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import sequence, transform
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import VOID, Program, Type, UOp, const, region
from blockdsl.passes.address import Addresses, Affine, Bounds
from blockdsl.passes.address.linear import conjuncts
from blockdsl.passes.address.roots import roots_of
from blockdsl.passes.math.rare import rarely
from blockdsl.passes.ranges import range_of

_PIECE = 16  # the most lanes that any target has


class _Mask(NamedTuple):
    """`node` is within `bounds` wherever the scalar `guard` is true."""

    node: UOp
    bounds: Bounds
    guard: UOp


def lower_accesses(program: Program, checked: bool) -> Program:
    lowering = _Lowering(checked)
    return program.with_body(transform(program.body, lowering.change))


class _Lowering:
    def __init__(self, checked: bool) -> None:
        self.checked = checked
        self.addresses = Addresses()

    def change(self, old: UOp, node: UOp) -> UOp | None:
        if node.op in Group.MEMORY:
            return self._access(node)
        if node.op is Op.ASSERT:
            site = Site("assert", node.loc, message=node.arg)
            return UOp(CpuOp.FAULT, VOID, (~node.src[0], const(0, u64, node.src[0].shape)), site)
        if node.op is Op.WHERE and node.shape and node.dtype.is_floating():
            # A limit that is not constant is most likely the edge of the data, and far away.
            mask = self._mask(node.src[0])
            if any(limit.op is not Op.CONST for limit in mask.bounds.upper):
                return node.with_src((mask.node, *node.src[1:]))
        return None

    def _mask(self, mask: UOp) -> _Mask:
        bounds, guard = self.addresses.guarded_bounds(mask)
        if not guard.is_const(True) and _divides(mask):
            # Such a test is a box only in a block that stays within one row, which is not likely.
            plain = rest = mask.const_like(True)
            for part in conjuncts(mask):
                plain, rest = (plain, rest & part) if _divides(part) else (plain & part, rest)
            bounds, guard = self.addresses.guarded_bounds(self.addresses.simplify(plain))
            bounds = bounds._replace(rest=self.addresses.simplify(bounds.rest & rest))
        limits = tuple(limit for pair in zip(bounds.lower, bounds.upper) for limit in pair)
        if limits == tuple(
            const(n, x.dtype) for x, s in zip(bounds.lower, mask.shape) for n in (0, s)
        ):
            return _Mask(mask, bounds._replace(rest=mask), const(True, u1))
        box = UOp(CpuOp.BOX, mask.type, limits)
        box = box if bounds.rest.is_const(True) else box & bounds.rest
        return _Mask(_guarded(guard, box, mask), bounds, guard)

    def _spacing(self, pointer: UOp) -> Affine | None:
        """The whole block's strides, or else those of its contiguous axis alone."""
        whole = self.addresses.affine(pointer)
        if whole is not None and whole.guard.is_const(True):
            return whole
        rank = len(pointer.shape)
        for axis in range(rank - 1, -1, -1) if whole is None else [rank - 1]:
            rows = self.addresses.along(pointer, axis) if pointer.shape[axis] > 1 else None
            if rows is not None and rows.guard.is_const(True) and rows.strides[0].is_const(1):
                strides = tuple(const(n == axis, i64) for n in range(rank))
                return Affine(rows.origin, strides, const(True, u1))
        return whole

    def _pieces(self, pointer: UOp) -> tuple[UOp, Affine] | None:
        """A flat index that is taken apart by `//` and `%` is still evenly spaced within nearly
        every vector. This gives the pointers with a last axis of one vector, and that spacing.
        """
        *rows, length = pointer.shape
        if length < 2 * _PIECE:
            return None
        pieces = self.addresses.simplify(pointer.reshape((*rows, length // _PIECE, _PIECE)))
        found = self.addresses.along(pieces, len(rows) + 1)
        if found is None or not (_is_unit(found.strides[0]) or found.strides[0].is_const(0)):
            return None
        guard = const(True, u1) if found.guard.is_const(True) else found.guard
        return pieces, Affine(
            found.origin, (const(0, i64),) * (len(rows) + 1) + found.strides, guard
        )

    def _access(self, access: UOp) -> UOp:
        pointer, mask, *values = access.src
        spacing = known = None
        if pointer.shape:
            spacing, known = self._spacing(pointer), self._mask(mask)
            mask, flat = known.node, pointer.numel == pointer.shape[-1]
            if spacing is None or (flat and not spacing.guard.is_const(True) and _divides(pointer)):
                pointer, spacing = self._pieces(pointer) or (pointer, spacing)
        if known is not None and pointer.shape != mask.shape:
            mask, *values = (block.reshape(pointer.shape) for block in (mask, *values))
            lower, upper = ([const(n * end, i32) for n in pointer.shape] for end in (0, 1))
            known = _Mask(mask, Bounds(tuple(lower), tuple(upper), mask), const(True, u1))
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
        if self.checked and (roots := roots_of(pointer)):
            positions = tuple(sorted(root.arg.position for root in roots))
            site = Site(
                access.op.name.lower(), access.loc, positions, pointee(pointer.dtype).itemsize
            )
            checks = [self._check(site, lowered.permute(back), mask, spacing, known)]
        sources = (lowered, *(block.permute(order) for block in (mask, *values)))
        if access.op is Op.STORE:
            return sequence([*checks, access.with_src(sources)])
        made = UOp(access.op, Type(access.dtype, lowered.shape), sources, access.arg)
        return sequence([*checks, made], made.permute(back).reshape(access.shape))

    def _check(
        self, site: Site, pointer: UOp, mask: UOp, spacing: Affine | None, known: _Mask | None
    ) -> UOp:
        address = pointer.bitcast(u64)
        stray = mask & ~_within(site, address, const(site.itemsize, u64))
        if spacing is None or known is None:
            return UOp(CpuOp.FAULT, VOID, (stray, address), site)
        safe = _box_within(site, spacing, known.bounds) & spacing.guard & known.guard
        suspect = self.addresses.simplify(~safe)
        if suspect.shape:
            stray = rarely(suspect.expand(stray.shape), stray, stray.const_like(False))
        elif all(x.is_const(True) for x in (spacing.guard, known.guard, known.bounds.rest)):
            site = site._replace(certain=True)
        fault = UOp(CpuOp.FAULT, VOID, (stray, address), site)
        return UOp(Op.IF, VOID, (_any(suspect), region((), [fault]), region((), [])))


def _divides(block: UOp) -> bool:
    blocks = toposort([block], lambda node: node.src if node.shape and not node.is_effect else ())
    return any(node.shape and node.op in (Op.IDIV, Op.MOD) for node in blocks)


def _is_unit(stride: UOp) -> bool:
    return stride.is_const(1) or stride.is_const(-1)


def _guarded(guard: UOp, usual: UOp, general: UOp) -> UOp:
    return (
        usual if guard.is_const(True) else UOp(CpuOp.GUARDED, usual.type, (guard, usual, general))
    )


def _within(site: Site, address: UOp, length: UOp) -> UOp:
    """Whether the `length` bytes from each `address` lie in one of the site's allocations."""
    tests = []
    for position in site.positions:
        low, high = (UOp(CpuOp.EXTENT, Type(u64), (), Extent(position, e)) for e in ("low", "high"))
        starts = length.le(high - low).where(high - low - length + 1, 0)
        tests.append((address - low).lt(starts))
    return functools.reduce(operator.or_, tests)


def _box_within(site: Site, spacing: Affine, bounds: Bounds) -> UOp:
    """For each origin, whether the box is empty or its two extreme addresses are in bounds."""
    first = reach = const(0, i64)
    empty, modest = const(False, u1), const(True, u1)
    for stride, lower, upper in zip(spacing.strides, bounds.lower, bounds.upper):
        empty |= upper.le(lower)
        low, high = lower.cast(i64), upper.cast(i64) - 1
        first += stride.lt(0).where(high, low) * stride
        reach += (high - low) * abs(stride)
        values = range_of(stride)
        if max(-values.low, values.high) > STRIDE_LIMIT:
            modest &= abs(stride).cast(u64).le(STRIDE_LIMIT)
    address = spacing.origin.bitcast(u64) + (first * site.itemsize).cast(u64)
    return _within(site, address, ((reach + 1) * site.itemsize).cast(u64)) & modest | empty


def _any(block: UOp) -> UOp:
    return fold_with(Op.OR, block.reshape((block.numel,)), 0) if block.shape else block

"""Alias queries about a whole program, for the fusion plan. They build on analysis/aliasing.py."""

from __future__ import annotations

from collections.abc import Collection

from blockdsl.analysis.aliasing import (
    Allocations,
    address_key,
    allocations_of,
    base_pointers,
    may_alias,
    may_overlap,
    must_alias,
)
from blockdsl.backends.cpu.ops import CpuOp, origin_of
from blockdsl.ir.declaration import GLOBAL
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, UOp


def _allocations(access: UOp) -> Allocations:
    return allocations_of(access.operand("pointer"))


def _bases(access: UOp) -> Collection[UOp] | None:
    return base_pointers(access.operand("pointer"))


class Aliasing:
    """What a program reads and writes, going by which arguments the launch saw overlap."""

    def __init__(self, program: Program) -> None:
        writes = [e for e in all_effects(program.body) if GLOBAL in e.op.writes]
        loads = (effect for effect in all_effects(program.body) if effect.op is Op.LOAD)
        self._read = {address_key(base) for load in loads for base in _bases(load) or ()}
        self.atomics = [write for write in writes if write.op is Op.ATOMIC]
        self._written = {_allocations(write) for write in writes}
        self._unlocked_atomics = {
            _allocations(x) for x in self.atomics if not self.changes_floats(x)
        }

    def is_constant(self, load: UOp) -> bool:
        """Return whether nothing in the kernel writes what `load` reads."""
        return not any(may_overlap(_allocations(load), written) for written in self._written)

    def is_write_only(self, param: UOp) -> bool:
        """Return whether no program loads through `param`, or can signal that it has stored."""
        return not self.atomics and address_key(param) not in self._read

    def changes_floats(self, atomic: UOp) -> bool:
        """Return whether an atomic is a float add, or writes the bits of an argument's floats."""
        bases = () if atomic.arg.kind == "load" else _bases(atomic) or ()
        return any(x.is_floating() for x in (atomic.dtype, *(pointee(r.dtype) for r in bases)))

    def meets_unlocked_atomic(self, access: UOp) -> bool:
        """Return whether an access may alias an atomic that does not take the page locks."""
        return any(may_overlap(_allocations(access), each) for each in self._unlocked_atomics)

    def reaches_other_processes(self, access: UOp) -> bool:
        """Return whether an access may be to a shared mapping, or has the scope "sys"."""
        bases = _bases(access)
        if bases is None or (access.op is Op.ATOMIC and access.arg.scope == "sys"):
            return True
        return any(base.arg.shared for base in bases)

    def conflict(self, load: UOp, later: UOp) -> bool:
        """Return whether `load` must precede `later`. Any atomic may let another program write."""
        if later.op is Op.STORE:
            return may_alias(load.operand("pointer"), later.operand("pointer"))
        return later.op is Op.ATOMIC

    def same_distinct_elements(self, a: UOp, b: UOp) -> bool:
        """Return whether each lane of `a` has the address of that lane of `b`, and of no other."""
        first, second = a.operand("pointer"), b.operand("pointer")
        if first.op is not CpuOp.STRIDED or (second.op, second.type) != (first.op, first.type):
            return False
        strides = first.operands("strides")
        if origin_of(a).shape or strides != second.operands("strides") or not same_origin(a, b):
            return False
        if any(stride.op is not Op.CONST for stride in strides):
            return False
        reach = 0  # Each stride must step over all that the smaller ones reach.
        for stride, size in sorted((abs(s.arg), n) for s, n in zip(strides, first.shape) if n > 1):
            if stride <= reach:
                return False
            reach += stride * (size - 1)
        return True


def same_origin(a: UOp, b: UOp) -> bool:
    """Return whether two accesses through a STRIDED are known to start at one address."""
    return must_alias(origin_of(a), origin_of(b))

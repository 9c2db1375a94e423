"""Which of a program's accesses can meet in memory, going by the launch's specialisation."""

from __future__ import annotations

from blockdsl.analysis.aliasing import base_pointers
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, UOp

_Groups = frozenset[int] | None  # `overlap` numbers; None may be anywhere


def _groups(access: UOp) -> _Groups:
    roots = base_pointers(access.src[0])
    return None if roots is None else frozenset(root.arg.overlap for root in roots)


def _meet(a: _Groups, b: _Groups) -> bool:
    return a is None or b is None or bool(a & b)


class Aliasing:
    def __init__(self, program: Program) -> None:
        writes = [e for e in all_effects(program.body) if e.op in (Op.STORE, Op.ATOMIC)]
        loads = (effect for effect in all_effects(program.body) if effect.op is Op.LOAD)
        self._read = {
            _identity(root) for load in loads for root in base_pointers(load.src[0]) or ()
        }
        self._has_atomics = any(write.op is Op.ATOMIC for write in writes)
        self._written = {_groups(write) for write in writes}
        self._unlocked_atomics = {
            _groups(w) for w in writes if w.op is Op.ATOMIC and not self.changes_floats(w)
        }

    def is_constant(self, load: UOp) -> bool:
        """Whether nothing in the kernel writes what `load` reads."""
        return not any(_meet(_groups(load), written) for written in self._written)

    def is_write_only(self, param: UOp) -> bool:
        """Whether no program loads through an argument, or can tell another what it has stored."""
        return not self._has_atomics and _identity(param) not in self._read

    def changes_floats(self, atomic: UOp) -> bool:
        """Whether an atomic is a float add, or writes the bits of an argument's floats."""
        roots = () if atomic.arg.kind == "load" else base_pointers(atomic.src[0]) or ()
        return any(x.is_floating() for x in (atomic.dtype, *(pointee(r.dtype) for r in roots)))

    def meets_unlocked_atomic(self, access: UOp) -> bool:
        return any(_meet(_groups(access), groups) for groups in self._unlocked_atomics)

    def reaches_other_processes(self, access: UOp) -> bool:
        """Whether an access may be to shared memory, or says by its scope that it is."""
        roots = base_pointers(access.src[0])
        if roots is None or (access.op is Op.ATOMIC and access.arg.scope == "sys"):
            return True
        return any(root.arg.shared for root in roots)

    def conflict(self, load: UOp, later: UOp) -> bool:
        """Whether `load` must come before `later`. Any atomic may let another program write."""
        if later.op is Op.STORE:
            return _meet(_groups(load), _groups(later))
        return later.op is Op.ATOMIC

    def same_distinct_elements(self, a: UOp, b: UOp) -> bool:
        """Whether each lane of `a` has the address of that lane of `b`, and of no other."""
        first, second = a.src[0], b.src[0]
        if first.op is not CpuOp.STRIDED or (second.op, second.type) != (first.op, first.type):
            return False
        strides = first.src[1:]
        if first.src[0].shape or strides != second.src[1:] or not same_origin(a, b):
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
    """Whether two accesses through a STRIDED are known to start at one address."""
    return _spelling(a.src[0].src[0]) == _spelling(b.src[0].src[0])


def _spelling(pointer: UOp) -> list[object]:
    """A scalar pointer's offsets and base, in which twins are equal."""
    parts: list[object] = []
    while pointer.op is Op.INDEX:
        pointer, offset = pointer.src
        parts.append(offset)
    return [*parts, _identity(pointer)]


def _identity(pointer: UOp) -> object:
    """Equal for twins."""
    has_twin = pointer.op is Op.PARAM and pointer.arg.twin is not None
    return pointer.arg.twin if has_twin else pointer

"""Finds the global accesses that a buffer instruction can make.

Such an instruction adds a 32-bit offset to an address that the wave shares, and skips lanes whose
offset is out of range, so a mask costs one select and no branch. The launch says which arguments
are small enough (`Param.window`).
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.levels import THREAD
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.declaration import OpKind, pure
from blockdsl.ir.dtypes import i32, i64, pointee
from blockdsl.ir.ops import Access, Atomic, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.rewrite import rewrite
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Program, Type, UOp, const

_PLAIN_ATOMICS = ("cas", "load", "store")  # these always take a 64-bit address


def _window_rule(node: UOp, root: UOp, offsets: UOp) -> bool:
    counts = offsets.dtype in (i32, i64) and offsets.shape == node.shape
    return counts and node.dtype.is_ptr() and root.op is Op.PARAM and root.arg.window is not None


class AmdOp(OpKind):
    # Pointers into the window of the PARAM `root`. The offsets count units of `arg` bytes. Only a
    # global access has this operand.
    WINDOW = pure("root offsets", _window_rule, int)


AMD_THREAD = THREAD.extended("AMD thread", AmdOp)


class _Offset(NamedTuple):
    """Pointers that are `steps * unit` bytes from an argument."""

    root: UOp
    steps: UOp
    unit: int

    def moved(self, count: UOp, unit: int) -> _Offset:
        """Add `count` units. An int32 sum may wrap on the way: a valid access's offset fits."""
        if self.steps.is_const(0):
            return _Offset(self.root, count, unit)
        dtype, least = i64 if i64 in (count.dtype, self.steps.dtype) else i32, min(unit, self.unit)
        old, more = self.steps.cast(dtype), count.cast(dtype)
        return _Offset(self.root, old * (self.unit // least) + more * (unit // least), least)


def _offset(pointer: UOp, sources: list[_Offset]) -> _Offset | None:
    """Return the buffer offset of `pointer`, built from the offsets of its pointer operands."""
    if pointer.op is Op.PARAM:
        return None if pointer.arg.window is None else _Offset(pointer, const(0, i32), 1)
    if len({(root, count.dtype, unit) for root, count, unit in sources}) != 1:
        return None
    first, counts = sources[0], tuple(source.steps for source in sources)
    if pointer.op is Op.INDEX:
        return first.moved(pointer.operand("offset"), pointee(pointer.dtype).itemsize)
    if pointer.op is Op.EXPAND:
        return first._replace(steps=first.steps.expand(pointer.shape))
    if pointer.op is Op.WHERE:
        return first._replace(steps=pointer.operand("condition").where(*counts))
    if pointer.op is ThreadOp.SHUFFLE_VECTOR:
        type = Type(first.steps.dtype, pointer.shape)
        return first._replace(steps=UOp(pointer.op, type, counts, pointer.arg))
    return first if pointer.op is Op.BITCAST else None


def _has_buffer_form(access: UOp, root: UOp) -> bool:
    """Return whether a buffer instruction should make this access.

    An access that all lanes share is faster on the scalar unit, or in one lane's branch. A buffer
    atomic can be lost in memory that is not the device's own, where LLVM knows what is safe.
    """
    how = access.arg.how
    if not any(access.arg.reach.layout.threads):
        return False
    if isinstance(how, Access):
        return not how.fetches_anew
    assert isinstance(how, Atomic)
    is_local = how.scope != "sys" and not root.arg.shared
    return is_local and access.operand("value").dtype.bits == 32 and how.kind not in _PLAIN_ATOMICS


_windows = Rules[UOp]()


@_windows.rule(Pat((ThreadOp.LOAD, ThreadOp.STORE, ThreadOp.ATOMIC)))
def _access_window(offsets: dict[UOp, _Offset | None], access: UOp) -> UOp | None:
    pointers = access.operand("pointer")

    def unknown_pointers(node: UOp) -> list[UOp]:
        return [x for x in node.src if x.dtype.is_ptr() and x not in offsets and not node.is_effect]

    for node in toposort([pointers], unknown_pointers):
        sources = [offsets.get(source) for source in node.src if source.dtype.is_ptr()]
        known = [source for source in sources if source is not None]
        offsets[node] = _offset(node, known) if known == sources else None
    offset = offsets[pointers]
    if offset is None or not _has_buffer_form(access, offset.root):
        return None
    window = UOp(AmdOp.WINDOW, pointers.type, (offset.root, offset.steps), offset.unit)
    return access.with_operands(pointer=window)


def use_buffers(program: Program, context: Context) -> Program:
    """Give each access that a buffer instruction can make a WINDOW in place of its pointers."""
    return program.with_body(rewrite(program.body, _windows, {}))

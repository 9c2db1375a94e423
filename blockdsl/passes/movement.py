"""Simplifies views: merges chains of them, and sinks broadcasts so that less is computed.

    (m.expand(64, 32) < M.expand(64, 32))   becomes   (m < M.expand(64, 1)).expand(64, 32)

Afterwards a block whose elements are all the same by construction is a CONST, or the EXPAND of a
scalar.
"""

from __future__ import annotations

from blockdsl.analysis.splats import as_scalar
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.shapes import Shape, broadcast_shapes, with_size
from blockdsl.ir.uop import Type, UOp

movement = Rules[UOp]()


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


@movement.rule(Pat(Op.IOTA))
def iota_of_one_element(node: UOp) -> UOp | None:
    return node.const_like(0) if node.numel == 1 else None


@movement.rule(Pat(Group.VIEW | {Op.GATHER}))
def view_of_scalar(view: UOp) -> UOp | None:
    scalar = as_scalar(view.src[0])
    return None if scalar is None else scalar.expand(view.shape)


@movement.rule(Pat((Op.RESHAPE, Op.EXPAND, Op.SHRINK), "x"))
def keep_shape(view: UOp, x: UOp) -> UOp | None:
    return x if view.shape == x.shape else None


@movement.rule(Pat(Op.RESHAPE, Pat(Op.RESHAPE, "x")), Pat(Op.EXPAND, Pat(Op.EXPAND, "x")))
def reshape_or_expand_twice(view: UOp, x: UOp) -> UOp:
    return view.with_src([x])


@movement.rule(Pat(Op.PERMUTE, "x"))
def fold_permutation(view: UOp, x: UOp) -> UOp | None:
    moved = [axis for axis in view.arg if x.shape[axis] > 1]
    if moved == sorted(moved):
        return x.reshape(view.shape)
    if x.op is Op.PERMUTE:
        return x.src[0].permute([x.arg[axis] for axis in view.arg])
    if x.op is Op.EXPAND:
        return x.src[0].permute(view.arg).expand(view.shape)
    return None


@movement.rule(Pat(Op.RESHAPE, Pat(Op.EXPAND, "x", name="wide")))
def add_axes_before_expanding(view: UOp, wide: UOp, x: UOp) -> UOp | None:
    old, new = _long_axes(wide.shape), _long_axes(view.shape)
    if [wide.shape[axis] for axis in old] != [view.shape[axis] for axis in new]:
        return None
    sizes = {to: x.shape[axis] for axis, to in zip(old, new)}
    narrow = tuple(sizes.get(axis, 1) for axis in range(len(view.shape)))
    return x.reshape(narrow).expand(view.shape)


@movement.rule(Pat(Op.FLIP, "x"))
def fold_flip(view: UOp, x: UOp) -> UOp | None:
    if (x.src[0] if x.op is Op.EXPAND else x).shape[view.arg] == 1:
        return x
    return x.src[0] if x.op is Op.FLIP and x.arg == view.arg else None


@movement.rule(Pat(Op.SHRINK, Pat(Op.STACK, name="pair")))
def pick_from_stack(view: UOp, pair: UOp) -> UOp | None:
    on_last_axis = view.arg.axis == len(pair.shape) - 1
    return pair.src[view.arg.at].reshape(view.shape) if on_last_axis else None


@movement.rule(Pat(Op.SHRINK, Pat(Op.EXPAND, "x")))
def pick_before_expanding(view: UOp, x: UOp) -> UOp:
    if x.shape[view.arg.axis] > 1:
        x = view.replace(type=Type(x.dtype, with_size(x.shape, view.arg.axis, 1)), src=[x])
    return x.expand(view.shape)


@movement.rule(Pat(Op.RESULT, Pat(Group.REDUCE_SCAN, name="combined")))
def reduce_or_scan_one_element(result: UOp, combined: UOp) -> UOp | None:
    block: UOp = combined.src[result.arg]
    return block.reshape(result.shape) if block.shape[combined.arg.axis] == 1 else None


@movement.rule(Pat(Group.ELEMENTWISE))
def compute_before_expanding(node: UOp) -> UOp | None:
    if not node.shape or any(x.op is not Op.EXPAND and x.op is not Op.CONST for x in node.src):
        return None
    narrow = [as_scalar(x) or x.src[0] for x in node.src]
    shape = broadcast_shapes(*(x.shape for x in narrow))
    if shape == node.shape:
        return None
    src = tuple(x.expand(shape) for x in narrow)
    return node.replace(type=Type(node.dtype, shape), src=src).expand(node.shape)

"""The type rules of the block ops, and helpers for the rules of other levels.

Each rule returns whether a node agrees with its operands. They compare dtypes and shapes only,
because a level that has layouts checks those itself. ops.py imports this module, so a rule that
must know another node's op goes by its name or its operands.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, TypeGuard

from blockdsl.ir.declaration import TypeRule
from blockdsl.ir.dtypes import (
    FLOATS,
    FP8S,
    DType,
    bf16,
    fp16,
    fp32,
    fp64,
    i8,
    i32,
    i64,
    pointee,
    u1,
    u8,
    void,
)
from blockdsl.ir.functions import FUNCTIONS
from blockdsl.ir.shapes import Shape, with_size, without_axis

if TYPE_CHECKING:
    from blockdsl.ir.uop import Region, UOp

    Nodes = Sequence[UOp]


def has_type(node: UOp, dtype: DType, shape: Shape = ()) -> bool:
    return node.dtype is dtype and node.shape == shape


def same_type(first: UOp, *others: UOp) -> bool:
    return all(other.dtype is first.dtype and other.shape == first.shape for other in others)


def same_types(first: Nodes, second: Nodes) -> bool:
    return len(first) == len(second) and all(map(same_type, first, second))


def same_shape(nodes: Nodes) -> bool:
    """Return whether the nodes are values, all of one shape."""
    return all(node.dtype is not void and node.shape == nodes[0].shape for node in nodes)


def is_void(node: UOp) -> bool:
    return has_type(node, void)


def _is_region(node: UOp) -> TypeGuard[Region]:
    return node.op.name == "REGION"


def param(node: UOp) -> bool:
    return node.dtype is not void and not node.shape


def const(node: UOp) -> bool:
    return node.dtype is not void and isinstance(node.arg, float) == node.dtype.is_floating()


def iota(node: UOp) -> bool:
    return node.dtype is i32 and len(node.shape) == 1


def grid_axis(node: UOp) -> bool:
    return has_type(node, i32) and node.arg in range(3)


def region_argument(node: UOp) -> bool:
    return node.dtype is not void


def cast(node: UOp, x: UOp) -> bool:
    return same_shape([node, x]) and not node.dtype.is_ptr() and not x.dtype.is_ptr()


def bitcast(node: UOp, x: UOp) -> bool:
    return same_shape([node, x]) and node.dtype.bits == x.dtype.bits


def arithmetic(dtypes: Collection[DType]) -> TypeRule:
    """Return the rule of an op whose operands and result have one type, of one of `dtypes`."""
    return lambda node, *operands: node.dtype in dtypes and same_type(node, *operands)


def comparison(dtypes: Collection[DType]) -> TypeRule:
    """Return the rule of an op that compares two blocks of one of `dtypes`."""
    return lambda node, a, b: a.dtype in dtypes and same_type(a, b) and has_type(node, u1, a.shape)


def where(node: UOp, condition: UOp, if_true: UOp, if_false: UOp) -> bool:
    return has_type(condition, u1, node.shape) and same_type(node, if_true, if_false)


def math(node: UOp, operands: Nodes) -> bool:
    overload = FUNCTIONS.get(node.arg, {}).get(tuple(operand.dtype for operand in operands))
    return overload is node.dtype and same_shape([node, *operands])


def hint(node: UOp, x: UOp) -> bool:
    return same_type(node, x) and len(node.arg.values) == max(1, len(x.shape))


def one_shape(node: UOp, operands: Nodes) -> bool:
    return is_void(node) and same_shape(operands)


def reshape(node: UOp, x: UOp) -> bool:
    return node.dtype is x.dtype and node.numel == x.numel


def permute(node: UOp, x: UOp) -> bool:
    whole = sorted(node.arg) == list(range(len(x.shape)))
    return whole and has_type(node, x.dtype, tuple(x.shape[axis] for axis in node.arg))


def broadcasts(x: UOp, shape: Shape) -> bool:
    """Return whether `x` is a scalar, or differs from `shape` only in axes of size 1."""
    same_rank = len(x.shape) in (0, len(shape))
    return same_rank and all(old in (1, new) for old, new in zip(x.shape, shape))


def expand(node: UOp, x: UOp) -> bool:
    return node.dtype is x.dtype and broadcasts(x, node.shape)


def shrink(node: UOp, x: UOp) -> bool:
    axis, at = node.arg
    inside = 0 <= axis < len(x.shape) and 0 <= at < x.shape[axis]
    return inside and has_type(node, x.dtype, with_size(x.shape, axis, 1))


def flip(node: UOp, x: UOp) -> bool:
    return same_type(node, x) and node.arg in range(len(x.shape))


def stack(node: UOp, a: UOp, b: UOp) -> bool:
    return same_type(a, b) and has_type(node, a.dtype, (*a.shape, 2))


def gather(node: UOp, x: UOp, indices: UOp) -> bool:
    if node.arg not in range(len(indices.shape)):
        return False
    shape = with_size(x.shape, node.arg, indices.shape[node.arg])
    return has_type(indices, i32, shape) and has_type(node, x.dtype, shape)


def histogram(node: UOp, indices: UOp) -> bool:
    return node.dtype is indices.dtype is i32 and len(node.shape) == len(indices.shape) == 1


def reduce_scan(node: UOp, blocks: Nodes, combiner: UOp) -> bool:
    return (
        one_shape(node, blocks)
        and _is_region(combiner)
        and bool(blocks)
        and node.arg.axis in range(len(blocks[0].shape))
        and same_types(combiner.args, combiner.results * 2)
        and len(combiner.results) == len(blocks)
        and all(has_type(x, block.dtype) for x, block in zip(combiner.results, blocks))
        and not combiner.effects
    )


def dot(node: UOp, a: UOp, b: UOp, acc: UOp) -> bool:
    if len(node.shape) not in (2, 3) or not a.shape:
        return False
    (*batch, m, n), k = node.shape, a.shape[-1]
    mixable = any(a.dtype in kind and b.dtype in kind for kind in (FP8S, (i8, u8)))
    return (
        (a.shape, b.shape) == ((*batch, m, k), (*batch, k, n))
        and (a.dtype is b.dtype or mixable)
        and node.dtype is (fp64 if a.dtype is fp64 else fp32 if a.dtype in FLOATS else i32)
        and same_type(node, acc)
    )


def unpacked_shape(x: UOp, k_axis: int, k_packed: bool) -> Shape:
    """Return the shape of the elements in an operand of a SCALED_DOT. `k_axis` is -1 or -2."""
    axis = len(x.shape) + (k_axis if k_packed else -3 - k_axis)
    return with_size(x.shape, axis, 2 * x.shape[axis]) if x.dtype is u8 else x.shape


def scaled_dot(node: UOp, a: UOp, b: UOp, acc: UOp, a_scale: UOp, b_scale: UOp) -> bool:
    rank = len(node.shape)
    if rank not in (2, 3) or any(len(x.shape) != rank for x in (a, b, a_scale, b_scale)):
        return False
    left, right = unpacked_shape(a, -1, node.arg.a), unpacked_shape(b, -2, node.arg.b)
    (*batch, m, n), k = node.shape, left[-1]
    return (
        (left, right) == ((*batch, m, k), (*batch, k, n))
        and all(x.dtype in (u8, bf16, fp16, *FP8S) for x in (a, b))
        and (a_scale.shape[:-1], b_scale.shape[:-1]) == ((*batch, m), (*batch, n))
        and all(x.dtype in (u8, *FP8S) and x.shape[-1] <= k for x in (a_scale, b_scale))
        and node.dtype is fp32
        and same_type(node, acc)
    )


def index(node: UOp, pointer: UOp, offset: UOp) -> bool:
    counts = offset.dtype in (i32, i64) and offset.shape == node.shape
    return counts and node.dtype.is_ptr() and same_type(node, pointer)


def accesses(pointer: UOp, mask: UOp, *values: UOp) -> bool:
    """Return whether `pointer` points at elements like `values`, and `mask` has its shape."""
    return (
        pointer.dtype.is_ptr()
        and has_type(mask, u1, pointer.shape)
        and all(has_type(value, pointee(pointer.dtype), pointer.shape) for value in values)
    )


def load(node: UOp, pointer: UOp, mask: UOp, other: UOp) -> bool:
    return accesses(pointer, mask, other, node)


def store(node: UOp, pointer: UOp, mask: UOp, value: UOp) -> bool:
    return is_void(node) and accesses(pointer, mask, value)


def atomic(node: UOp, pointer: UOp, mask: UOp, value: UOp, expected: Nodes) -> bool:
    counted = len(expected) == (node.arg.kind == "cas")
    return bool(counted) and accesses(pointer, mask, value, node, *expected)


def condition(node: UOp, condition: UOp) -> bool:
    return is_void(node) and condition.dtype is u1


def region(node: Region, members: Nodes) -> bool:
    counted = sum(node.arg) <= len(members)
    return counted and is_void(node) and all(arg.op.name == "ARG" for arg in node.args)


def for_loop(node: UOp, trip_count: UOp, initial: Nodes, body: UOp) -> bool:
    return (
        is_void(node)
        and _is_region(body)
        and (has_type(trip_count, i32) or has_type(trip_count, i64))
        and same_types([trip_count, *initial], body.args)
        and same_types(initial, body.results)
    )


def while_loop(node: UOp, initial: Nodes, body: UOp) -> bool:
    return (
        is_void(node)
        and _is_region(body)
        and same_types(initial, body.args)
        and same_types(initial, body.results[:-1])
        and len(body.results) > len(initial)
        and has_type(body.results[-1], u1)
    )


def branch(node: UOp, condition: UOp, then: UOp, otherwise: UOp) -> bool:
    return (
        is_void(node)
        and has_type(condition, u1)
        and _is_region(then)
        and _is_region(otherwise)
        and not (then.args or otherwise.args)
        and same_types(then.results, otherwise.results)
    )


def result(node: UOp, whole: UOp) -> bool:
    at = slice(node.arg, node.arg + 1)
    if "blocks" in whole.op.positions:
        blocks = whole.operands("blocks")
        shape = blocks[0].shape
        shape = shape if whole.op.name == "SCAN" else without_axis(shape, whole.arg.axis)
        return any(has_type(node, block.dtype, shape) for block in blocks[at])
    if "initial" in whole.op.positions:
        return same_types([node], whole.operands("initial")[at])
    if whole.regions:
        return same_types([node], whole.body.results[at])
    dtypes = getattr(whole.arg, "results", ())  # those of inline assembly
    return node.dtype in dtypes[at] and same_shape([node, *whole.src])


def never(node: UOp, *operands: object) -> bool:
    """Refuse an op that exists only while a rewrite is running."""
    return False

"""The type rules of the CPU's ops, which ops.py declares."""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.ir.dtypes import DType, PointerType, i32, i64, u1, u64
from blockdsl.ir.type_rules import broadcasts, dot, has_type, is_void, same_type
from blockdsl.ir.uop import UOp


def box(node: UOp, limits: Sequence[UOp]) -> bool:
    counted = len(limits) == 2 * len(node.shape)
    return node.dtype is u1 and counted and all(has_type(limit, i32) for limit in limits)


def strided(node: UOp, origin: UOp, strides: Sequence[UOp]) -> bool:
    return (
        node.dtype.is_ptr()
        and origin.dtype is node.dtype
        and broadcasts(origin, node.shape)
        and len(strides) == len(node.shape)
        and all(has_type(stride, i64) for stride in strides)
    )


def guarded(node: UOp, guard: UOp, usual: UOp, general: UOp) -> bool:
    return guard.dtype is u1 and broadcasts(guard, node.shape) and same_type(node, usual, general)


def extent(node: UOp) -> bool:
    return has_type(node, u64)


def words(node: UOp, x: UOp) -> bool:
    same_bytes = node.numel * i32.itemsize == x.numel * x.dtype.itemsize
    return node.dtype is i32 and node.shape[:-1] == x.shape[:-1] and same_bytes


def _are_counts(*scalars: UOp) -> bool:
    return all(has_type(scalar, i32) for scalar in scalars)


def _is_operand(x: UOp, dtype: DType, numel: int) -> bool:
    """Return whether `x` is a block of this size, or a pointer to a panel."""
    return has_type(x, PointerType(dtype)) or (x.dtype is dtype and x.numel == numel)


def partial_dot(node: UOp, rows: UOp, columns: UOp, alone: UOp, a: UOp, b: UOp, acc: UOp) -> bool:
    return _are_counts(rows, columns) and has_type(alone, u1) and dot(node, a, b, acc)


def matmul(node: UOp, rows: UOp, columns: UOp, depth: UOp, a: UOp, b: UOp, acc: UOp) -> bool:
    instruction, words, (m, n) = node.arg.instruction, node.arg.depth, acc.shape[-2:]
    left, group = (instruction.a, instruction.group) if instruction else (acc.dtype, 1)
    return (
        same_type(node, acc)
        and _are_counts(rows, columns, depth)
        and _is_operand(a, left, acc.numel // n * words * group)
        and _is_operand(b, i32 if instruction else acc.dtype, acc.numel // m * words)
    )


def streamed(node: UOp, rows: UOp, columns: UOp, a: UOp, b: UOp, acc: UOp) -> bool:
    *batch, k, n = b.shape
    k, n = (n, k) if node.arg.along_k else (k, n)
    return (
        same_type(node, acc)
        and _are_counts(rows, columns)
        and _is_operand(a, acc.dtype, acc.numel // n * k)
        and has_type(acc, b.dtype, (*batch, acc.shape[-2], n))
    )


def panels(node: UOp, key: Sequence[UOp]) -> bool:
    return all(has_type(x, u64) for x in (node, *key)) and bool(key) == bool(node.arg.capacity)


def pack(node: UOp, x: UOp, start: UOp, rows: UOp) -> bool:
    fits = len(x.shape) == 2 and has_type(start, PointerType(x.dtype))
    return is_void(node) and fits and _are_counts(rows)


def packed(node: UOp, start: UOp) -> bool:
    return node.dtype.is_ptr() and has_type(start, node.dtype)


def prefetch(node: UOp, pointer: UOp) -> bool:
    return is_void(node) and "strides" in pointer.op.positions


def fault(node: UOp, condition: UOp, address: UOp) -> bool:
    return is_void(node) and condition.dtype is u1 and has_type(address, u64, condition.shape)


def runs(node: UOp, general: UOp, length: UOp, stride: UOp, long: UOp) -> bool:
    scalars = has_type(stride, i64) and has_type(long, u1)
    pointers = node.dtype.is_ptr() and same_type(node, general)
    return scalars and pointers and has_type(length, i32, node.shape)


def span(node: UOp, general: UOp, *counts: UOp) -> bool:
    counted = all(has_type(count, i32, node.shape) for count in counts)
    return counted and node.dtype is u1 and same_type(node, general)


def any_run(node: UOp, length: UOp, condition: UOp) -> bool:
    return has_type(node, u1) and length.dtype is i32 and has_type(condition, u1, length.shape)

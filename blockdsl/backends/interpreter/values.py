"""Evaluates each pure block op on its sources' values, which are arrays of `storage` types."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blockdsl.backends.interpreter.memory import pointers_to
from blockdsl.ir import numerics
from blockdsl.ir.dtypes import DType, bf16, fp16, fp32, pointee, u8
from blockdsl.ir.numerics import Array, decode, encode
from blockdsl.ir.ops import UNIT_SCALE, Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Region, UOp

# Other math functions are expanded into ops, as on every back end.
REFERENCE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "pow": np.power,
}

_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()  # the value of each code

# A rule is called with the values of the node's sources. One that gives a tuple gives a list.
pure_values = Rules[Any]()
Values = Sequence[Array]


@pure_values.rule(Pat(Op.CONST))
def _const(values: Values, node: UOp) -> Array:
    one = numerics.from_scalar(node.arg, node.dtype)
    return np.broadcast_to(pointers_to(one) if node.dtype.is_ptr() else one, node.shape)


@pure_values.rule(Pat(Op.IOTA))
def _iota(values: Values, node: UOp) -> Array:
    return np.arange(node.numel, dtype=np.int32)


@pure_values.rule(Pat(Group.ALU))
def _alu(values: Values, node: UOp) -> Array:
    operand = node.src[-1].dtype
    if node.op is Op.BITCAST and node.dtype.is_ptr():
        return values[0] if operand.is_ptr() else pointers_to(values[0].view(np.int64))
    if node.op is Op.BITCAST and operand.is_ptr():
        values = [values[0]["address"]]
    return numerics.evaluate(node.op, node.dtype, operand, values, node.arg)


@pure_values.rule(Pat(Op.MATH))
def _math(values: Values, node: UOp) -> Array:
    operands = [
        decode(value, x.dtype) if x.dtype.is_floating() else value
        for value, x in zip(values, node.src)
    ]
    return encode(REFERENCE_FUNCTIONS[node.arg](*operands), node.dtype)


@pure_values.rule(Pat(Op.INDEX))
def _index(values: Values, node: UOp) -> Array:
    pointers, counts = values
    distance = counts.astype(np.int64) * pointee(node.dtype).itemsize
    return pointers_to(pointers["address"] + distance, pointers["position"])


@pure_values.rule(Pat(Op.HINT))
def _hint(values: Values, node: UOp) -> Array:
    return values[0]


@pure_values.rule(Pat(Group.MOVEMENT))
def _movement(values: Values, node: UOp) -> Array:
    x = values[0]
    match node.op:
        case Op.RESHAPE:
            return x.reshape(node.shape)
        case Op.PERMUTE:
            return x.transpose(node.arg)
        case Op.EXPAND:
            return np.broadcast_to(x, node.shape)
        case Op.SHRINK:
            return np.take(x, [node.arg.at], node.arg.axis)
        case Op.FLIP:
            return np.flip(x, node.arg)
        case Op.STACK:
            return np.stack(values, -1)
        case _:  # GATHER
            return np.take_along_axis(x, values[1] & (x.shape[node.arg] - 1), node.arg)


@pure_values.rule(Pat(Op.HISTOGRAM))
def _histogram(values: Values, node: UOp) -> Array:
    return np.bincount(values[0] & (node.numel - 1), minlength=node.numel).astype(np.int32)


@pure_values.rule(Pat(Op.RESULT))
def _result(values: Sequence[Values], node: UOp) -> Array:
    member: Array = values[0][node.arg]
    return member


@pure_values.rule(Pat(Op.DOT))
def _dot(values: Values, node: UOp) -> Array:
    """Multiply in float64, which is exact for the integers, and round once."""
    if node.dtype.is_int():
        product = values[0].astype(np.float64) @ values[1].astype(np.float64)
        return np.asarray(values[2] + product.astype(np.int64).astype(np.int32))
    a, b, acc = (decode(value, x.dtype) for value, x in zip(values, node.src))
    return encode(acc + a @ b, node.dtype)


def _microscaled(data: Array, dtype: DType, scale: Array, kind: DType, k_packed: bool) -> Array:
    """Return in float64 an operand of a SCALED_DOT whose last axis is K."""
    if dtype is u8:
        along = data if k_packed else data.swapaxes(-1, -2)
        codes = np.stack([along & 15, along >> 4], -1).reshape(*along.shape[:-1], -1)
        elements = _E2M1[codes if k_packed else codes.swapaxes(-1, -2)]
    else:
        elements = decode(data, dtype)
    if kind is u8:
        factors = np.where(scale == 255, np.nan, np.exp2(scale.astype(np.float64) - UNIT_SCALE))
    else:
        factors = decode(scale, kind)
    return np.asarray(elements * factors.repeat(elements.shape[-1] // factors.shape[-1], -1))


@pure_values.rule(Pat(Op.SCALED_DOT, "a", "b", "acc", "a_scale", "b_scale"))
def _scaled_dot(
    values: Values, node: UOp, a: UOp, b: UOp, acc: UOp, a_scale: UOp, b_scale: UOp
) -> Array:
    """Round the scaled elements as a decoding target does, and multiply as a DOT does."""
    left = _microscaled(values[0], a.dtype, values[3], a_scale.dtype, node.arg.a)
    right = _microscaled(values[1].swapaxes(-1, -2), b.dtype, values[4], b_scale.dtype, node.arg.b)
    held = fp32 if fp16 in (a.dtype, b.dtype) else bf16
    left, right = (decode(encode(x, held), held) for x in (left, right))
    return encode(values[2] + left @ right.swapaxes(-1, -2), fp32)


def _combine(combiner: Region, left: Values, right: Values) -> list[Array]:
    """Apply the combiner of a reduction or a scan to whole arrays of operands at once."""
    known: dict[UOp, Any] = dict(zip(combiner.args, [*left, *right]))
    for node in toposort(combiner.results):
        if node not in known:
            known[node] = pure_values.apply(node, [known[source] for source in node.src])
    return [np.broadcast_to(known[result], left[0].shape) for result in combiner.results]


@pure_values.rule(Pat(Op.REDUCE))
def _reduce(values: Values, node: UOp) -> list[Array]:
    parts = [np.moveaxis(value, node.arg.axis, 0) for value in values]
    while len(parts[0]) > 1:
        parts = _combine(node.body, [x[0::2] for x in parts], [x[1::2] for x in parts])
    return [np.asarray(x[0]) for x in parts]


@pure_values.rule(Pat(Op.SCAN))
def _scan(values: Values, node: UOp) -> list[Array]:
    axis, order = node.arg.axis, -1 if node.arg.reverse else 1
    parts = [np.moveaxis(value, axis, 0)[::order] for value in values]
    for level in range(len(parts[0]).bit_length() - 1):
        gap = 1 << level
        later = _combine(node.body, [x[:-gap] for x in parts], [x[gap:] for x in parts])
        parts = [np.concatenate([x[:gap], y]) for x, y in zip(parts, later)]
    return [np.moveaxis(x[::order], 0, axis) for x in parts]

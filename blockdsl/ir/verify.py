"""Checks that a program keeps the contract of ir/ops.py. A failure is a bug in the compiler."""

from __future__ import annotations

from collections.abc import Set

from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.functions import FUNCTIONS
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.shapes import with_size
from blockdsl.ir.traverse import all_effects, outside_combiners, toposort
from blockdsl.ir.uop import Program, Region, Type, UOp, results_of

# A rule says whether a node's types are right. A lower level brings rules for its own ops.
block_types = Rules[bool]()


class InvalidProgram(AssertionError):
    """A pass made UOps that break their contract."""


def verify(program: Program, types: Rules[bool] = block_types) -> None:
    """Check every node's types, and that each is used only where its inputs exist."""
    with program.graph.active():
        for node in toposort([program.body]):
            if types.apply(node) is False:
                raise InvalidProgram(f"{node} at {node.loc} does not fit its sources {node.src}")
    placed: set[UOp] = set()
    for effect in all_effects(program.body):
        if not effect.is_effect or effect in placed:
            raise InvalidProgram(f"{effect} at {effect.loc} is no effect, or stands twice")
        placed.add(effect)
    if (stray := used_out_of_scope(program.body)) is not None:
        raise InvalidProgram(f"{stray} at {stray.loc} is used where it does not exist")


def used_out_of_scope(region: Region, outside: Set[UOp] = frozenset()) -> UOp | None:
    """An effect or argument that is used before it stands, or after its region has ended."""
    visible = {*outside, *region.args}

    def missing(nodes: tuple[UOp, ...]) -> UOp | None:
        roots = [node for node in nodes if not isinstance(node, Region)]
        for node in toposort(roots, lambda n: () if n in visible else outside_combiners(n)):
            if node not in visible and (node.is_effect or node.op is Op.ARG):
                return node
            visible.add(node)
        return None

    for effect in region.effects:
        stray = missing(effect.src)
        for inner in effect.regions:
            stray = stray or used_out_of_scope(inner, visible)
        if stray is not None:
            return stray
        visible.add(effect)
    return missing(region.results)


def _types(nodes: tuple[UOp, ...]) -> list[Type]:
    return [node.type for node in nodes]


_FLOAT_ONLY = {Op.FDIV, Op.MULACC} | Group.UNARY - {Op.NEG, Op.ABS}
_INTEGER_ONLY = {Op.IDIV, Op.MULHI, Op.SHL, Op.SHR, Op.AND, Op.OR, Op.XOR}
_ON_BOOL = {Op.AND, Op.OR, Op.XOR, Op.CMPEQ, Op.CMPNE}


@block_types.rule(Pat(Group.UNARY | Group.BINARY | {Op.MULACC}))
def _arithmetic(node: UOp) -> bool:
    operand = node.src[0].type
    arity = 1 if node.op in Group.UNARY else 2 if node.op in Group.BINARY else 3
    result = dtypes.u1 if node.op in Group.COMPARISON else operand.dtype
    if operand.dtype.is_floating():
        allowed = node.op not in _INTEGER_ONLY
    elif operand.dtype is dtypes.u1:
        allowed = node.op in _ON_BOOL
    else:
        allowed = operand.dtype.is_int() and node.op not in _FLOAT_ONLY
    fits = _types(node.src) == [operand] * arity and node.type == Type(result, operand.shape)
    return allowed and fits


@block_types.rule(Pat(Op.MATH))
def _math(node: UOp) -> bool:
    operands = tuple(source.dtype for source in node.src)
    same_shape = all(source.shape == node.shape for source in node.src)
    return same_shape and FUNCTIONS[node.arg].get(operands) is node.dtype


@block_types.rule(Pat(Op.WHERE))
def _where(node: UOp) -> bool:
    return _types(node.src) == [Type(dtypes.u1, node.shape), node.type, node.type]


@block_types.rule(Pat((Op.CAST, Op.BITCAST), "x"))
def _conversion(node: UOp, x: UOp) -> bool:
    if node.op is Op.BITCAST:
        return node.shape == x.shape and node.dtype.bits == x.dtype.bits
    return node.shape == x.shape and not node.dtype.is_ptr() and not x.dtype.is_ptr()


@block_types.rule(Pat(Op.INDEX, "pointer", "offset"))
def _index(node: UOp, pointer: UOp, offset: UOp) -> bool:
    offsets = [Type(dtypes.i32, node.shape), Type(dtypes.i64, node.shape)]
    return node.dtype.is_ptr() and pointer.type == node.type and offset.type in offsets


@block_types.rule(Pat(Group.VIEW | {Op.HINT}, "x"))
def _view(node: UOp, x: UOp) -> bool:
    if node.op is Op.RESHAPE:
        fits = node.numel == x.numel
    elif node.op is Op.EXPAND:
        same_rank = len(x.shape) in (0, len(node.shape))
        fits = same_rank and all(old in (1, new) for old, new in zip(x.shape, node.shape))
    elif node.op is Op.PERMUTE:
        whole = sorted(node.arg) == list(range(len(x.shape)))
        fits = whole and node.shape == tuple(x.shape[axis] for axis in node.arg)
    elif node.op is Op.SHRINK:
        axis, at = node.arg
        fits = 0 <= at < x.shape[axis] and node.shape == with_size(x.shape, axis, 1)
    else:
        fits = node.shape == x.shape
    return fits and node.dtype is x.dtype


@block_types.rule(Pat(Op.STACK, "a", "b"))
def _stack(node: UOp, a: UOp, b: UOp) -> bool:
    return a.type == b.type and node.type == Type(a.dtype, (*a.shape, 2))


@block_types.rule(Pat(Op.GATHER, "x", "index"))
def _gather(node: UOp, x: UOp, index: UOp) -> bool:
    shape = with_size(x.shape, node.arg, index.shape[node.arg])
    return index.type == Type(dtypes.i32, shape) and node.type == Type(x.dtype, shape)


@block_types.rule(Pat(Group.REDUCE_SCAN))
def _fold(node: UOp) -> bool:
    blocks, combiner = node.src[:-1], node.body
    scalars = [Type(block.dtype) for block in blocks]
    inside = toposort(combiner.results)
    return (
        all(block.shape == blocks[0].shape for block in blocks)
        and 0 <= node.arg.axis < len(blocks[0].shape)
        and _types(combiner.args) == scalars * 2
        and _types(combiner.results) == scalars
        and not combiner.effects
        and all(n.src or n.op is Op.CONST or n in combiner.args for n in inside)
    )


@block_types.rule(Pat(Op.DOT, "a", "b", "acc"))
def _dot(node: UOp, a: UOp, b: UOp, acc: UOp) -> bool:
    *batch, m, n = node.shape
    k = a.shape[-1]
    fits = len(batch) < 2 and a.shape == (*batch, m, k) and b.shape == (*batch, k, n)
    return fits and acc.type == node.type


@block_types.rule(Pat(Group.MEMORY))
def _memory(node: UOp) -> bool:
    pointer, mask, *values = node.src
    element = Type(pointee(pointer.dtype), pointer.shape)
    typed = values if node.op is Op.STORE else [*values, node]
    return mask.type == Type(dtypes.u1, pointer.shape) and all(v.type == element for v in typed)


@block_types.rule(Pat(Op.FOR))
def _for(node: UOp) -> bool:
    trips, *carried = _types(node.src[:-1])
    return (
        trips in (Type(dtypes.i32), Type(dtypes.i64))
        and [trips, *carried] == _types(node.body.args)
        and carried == _types(node.body.results)
    )


@block_types.rule(Pat(Op.WHILE))
def _while(node: UOp) -> bool:
    carried = _types(node.src[:-1])
    again = Type(dtypes.u1)
    return carried == _types(node.body.args) and [*carried, again] == _types(node.body.results)


@block_types.rule(Pat(Op.IF))
def _if(node: UOp) -> bool:
    then, otherwise = node.regions
    return node.src[0].type == Type(dtypes.u1) and _types(then.results) == _types(otherwise.results)


@block_types.rule(Pat(Op.RESULT, "whole"))
def _result(node: UOp, whole: UOp) -> bool | None:
    return node in results_of(whole) if isinstance(whole.op, Op) else None


@block_types.rule(Pat((Op.TUPLE, Op.SEQUENCE)))
def _left_over(node: UOp) -> bool:
    return False

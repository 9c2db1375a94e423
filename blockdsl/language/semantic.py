"""The language's rules for type promotion, broadcasting and casts, all in one place.

An operand is a UOp or a Python number. A number is weakly typed: it takes the other operand's type
when its kind (bool < int < float) is no higher, so `x * 0.5` keeps a float16 `x` in float16.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes, shapes
from blockdsl.ir.dtypes import DType, bf16, fp16, fp32, fp64, i32, i64, u1
from blockdsl.ir.numerics import Scalar
from blockdsl.ir.ops import Group, Op, Rounding
from blockdsl.ir.shapes import Shape
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Operand, UOp, const
from blockdsl.language.constants import constant_int, is_power_of_2

# The operators that refuse floats, and the logical op to which each op reduces on bools.
_INTEGER_ONLY = {Op.IDIV: "//", Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>"}
_ON_BOOL = {Op.ADD: Op.XOR, Op.SUB: Op.XOR, Op.MUL: Op.AND, Op.MAX: Op.OR, Op.MIN: Op.AND}


def block_shape(sizes: Iterable[Any]) -> Shape:
    """Check that `sizes` are valid block sizes, and return them as a shape."""
    shape = tuple(constant_int(size, "a block size") for size in sizes)
    try:
        shapes.validate_block_shape(shape)
    except ValueError as error:
        odd = next((size for size in shape if size > 0 and not is_power_of_2(size)), None)
        if odd is not None:
            advice = f"Use blockdsl.next_power_of_2({odd}) = {shapes.next_power_of_2(odd)} "
            advice += f"and mask the indices from {odd} up."
        else:
            advice = "Work on smaller blocks in a loop." if min(shape) > 0 else ""
        raise CompilationError(str(error), advice) from None
    return shape


def axis_of(axis: Any, rank: int) -> int:
    """Check `axis`, which may count from the end, and return it as a non-negative index."""
    index = constant_int(axis, "an axis")
    if not -rank <= index < rank:
        raise CompilationError(f"there is no axis {index} in a block with {rank} axes")
    return index % rank


def literal_dtype(value: Scalar) -> DType:
    """Return the type of a Python number that has no other operand to adapt to."""
    if isinstance(value, bool):
        return u1
    if isinstance(value, float):
        normal = 2.0**-126 <= abs(value) <= fp32.format.largest
        return fp32 if normal or value == 0 or not math.isfinite(value) else fp64
    for dtype in (i32, dtypes.u32, i64, dtypes.u64):
        if dtype.min <= value <= dtype.max:
            return dtype
    raise CompilationError(f"{value} does not fit any integer type")


def dtype_of(x: Operand) -> DType:
    return x.dtype if isinstance(x, UOp) else literal_dtype(x)


def typed(x: Operand) -> UOp:
    """Return a node unchanged, and a number as a constant of its literal type."""
    return x if isinstance(x, UOp) else const(x, literal_dtype(x))


def adapts(number: Scalar, dtype: DType) -> bool:
    """Return whether a Python number takes the type of an operand of `dtype`."""
    if isinstance(number, bool) or dtype.is_floating():
        return not dtype.is_ptr()
    return isinstance(number, int) and dtype in dtypes.INTS


def _promote(left: DType, right: DType, division: bool) -> DType:
    """Return the type in which an operation on tensors of these two types computes."""
    both = (left, right)
    if left.is_ptr() or right.is_ptr():
        if left is not right:
            raise CompilationError(f"a {left} and a {right} have no common type")
        return left
    if left.is_int() and right.is_int():
        if division and {left.kind, right.kind} == {"signed", "unsigned"}:
            raise CompilationError(
                f"cannot divide {left} by {right}: one is signed and the other is not",
                "Cast one of them with `.to(...)`.",
            )
        return max(both, key=lambda dtype: (dtype.bits, dtype.is_int_unsigned()))
    if fp64 in both:
        return fp64
    if division or fp32 in both:
        return fp32
    if left is right:
        return left
    if fp16 in both or (left.is_fp8() and right.is_fp8()):
        return fp16
    if bf16 in both:
        return fp32
    raise CompilationError(f"{left} and {right} have no common type", "Cast one with `.to(...)`.")


def convert(x: Operand, dtype: DType) -> UOp:
    """Convert an operand to `dtype`. A number is converted directly, and an integer must fit."""
    if isinstance(x, UOp):
        return cast(x, dtype)
    if dtype in dtypes.INTS and not dtype.min <= x <= dtype.max:
        raise CompilationError(
            f"{x} does not fit in {dtype}, the type of the other operand",
            "Widen that operand with `.to(...)` first.",
        )
    return const(x, dtype)


def broadcast(*values: UOp) -> list[UOp]:
    """Broadcast `values` to their common shape."""
    distinct = {value.shape: None for value in values if value.shape}
    if len(distinct) > 1:
        shape = block_shape(shapes.broadcast_shapes(*distinct))
    else:
        shape = next(iter(distinct), ())
    return [value.expand(shape) for value in values]


def broadcast_to(x: UOp, shape: Shape, what: str = "a block") -> UOp:
    """Broadcast `x` to `shape`. `what` names it in the error."""
    if len(x.shape) > len(shape) or any(
        size not in (1, wanted) for size, wanted in zip(reversed(x.shape), reversed(shape))
    ):
        raise CompilationError(f"{what} of shape {x.shape} does not broadcast to shape {shape}")
    return x.expand(shape)


def unify(*operands: Operand, division: bool = False) -> list[UOp]:
    """Promote the operands to one dtype, and broadcast them to one shape.

    The tensors decide the type. A number counts only if it does not adapt to that type.
    """
    strong = [x for x in operands if isinstance(x, UOp)] or operands
    dtype = dtype_of(strong[0])
    for x in strong:
        dtype = _promote(dtype, dtype_of(x), division)
    for x in operands:
        if not isinstance(x, UOp) and not adapts(x, dtype):
            dtype = _promote(dtype, literal_dtype(x), division)
    return broadcast(*(convert(x, dtype) for x in operands))


def cast(x: UOp, dtype: DType, rounding: Rounding | None = None) -> UOp:
    """Convert `x` by value. Pointers convert to each other, and to and from integers."""
    source = x.dtype
    if source is dtype:
        return x
    pointers = source.is_ptr() or dtype.is_ptr()
    if dtype is dtypes.void or (pointers and (source.is_floating() or dtype.is_floating())):
        raise CompilationError(f"cannot cast {source} to {dtype}")
    if dtype.is_ptr():
        return (x if source.bits == 64 else x.cast(i64)).bitcast(dtype)
    return (x.bitcast(i64) if pointers else x).cast(dtype, rounding)


def explicit_cast(x: UOp, dtype: DType, rounding: Rounding | None = None) -> UOp:
    """Do a `cast` that the kernel wrote itself, so a float argument cast to fp32 stays rounded.

    A float argument keeps its fp64 value for casts to fp64. Passing its bits through an integer
    costs nothing, and hides that value from later casts.
    """

    def floats(node: UOp) -> list[UOp]:
        follows = not node.shape or node.op in Group.VIEW or node.op is Op.WHERE
        return [source for source in node.src if follows and source.dtype is fp32]

    behind = toposort([x], floats) if x.dtype is dtype is fp32 else []
    if any(node.op is Op.PARAM and node.arg.is_double for node in behind):
        return x.bitcast(i32).bitcast(fp32)
    return cast(x, dtype, rounding)


def bitcast(x: UOp, dtype: DType) -> UOp:
    if x.dtype.bits != dtype.bits:
        raise CompilationError(
            f"cannot bitcast {x.dtype} ({x.dtype.bits} bits) to {dtype} ({dtype.bits} bits)"
        )
    return x.bitcast(dtype)


def truth(x: Operand) -> UOp:
    """Return whether each element is nonzero."""
    return cast(typed(x), u1)


def _offset(pointer: UOp, count: Operand, op: Op) -> UOp:
    """Return `pointer` plus or minus `count`, which is cast to a signed type that holds it."""
    offset = typed(count)
    if not offset.dtype.is_int():
        raise CompilationError(
            f"a pointer moves by an integer number of elements, not by a {offset.dtype}"
        )
    offset = offset.cast(i64 if offset.dtype.bits == 64 or offset.dtype is dtypes.u32 else i32)
    pointer, offset = broadcast(pointer, -offset if op is Op.SUB else offset)
    return pointer.index(offset)


def binary(op: Op, a: Operand, b: Operand) -> UOp:
    """Apply a binary operator, with promotion, broadcasting and pointer arithmetic."""
    if isinstance(a, UOp) and a.dtype.is_ptr() and op in (Op.ADD, Op.SUB):
        return _offset(a, b, op)
    if isinstance(b, UOp) and b.dtype.is_ptr() and op is Op.ADD:
        return _offset(b, a, op)
    if op in Group.COMPARISON:
        a, b = (x.bitcast(i64) if isinstance(x, UOp) and x.dtype.is_ptr() else x for x in (a, b))
    x, y = unify(a, b, division=op in (Op.FDIV, Op.IDIV, Op.MOD))
    dtype = x.dtype
    if dtype.is_ptr():
        raise CompilationError("a pointer can only be compared, or moved by adding an integer")
    if dtype.is_floating() and op in _INTEGER_ONLY:
        raise CompilationError(f"`{_INTEGER_ONLY[op]}` needs integers, but an operand is a float")
    if op is Op.FDIV and dtype.is_int():
        return x.cast(fp32) / y.cast(fp32)
    if dtype is u1:
        op = _ON_BOOL.get(op, op)
        if op not in (Op.AND, Op.OR, Op.XOR, Op.CMPEQ, Op.CMPNE):
            wide = x.cast(i32).alu(op, y.cast(i32))
            return wide if op in Group.COMPARISON else (wide & 1).cast(u1)
    # the left operand's own type picks an arithmetic or a logical shift
    if op is Op.SHR and isinstance(a, UOp):
        shifted = dtypes.integer(dtype.bits, signed=a.dtype.is_int_signed())
        return (x.bitcast(shifted) >> y.bitcast(shifted)).bitcast(dtype)
    return x.alu(op, y)


def negate(x: UOp) -> UOp:
    if x.dtype.is_ptr():
        raise CompilationError("a pointer cannot be negated")
    return x if x.dtype is u1 else -x


def invert(x: UOp) -> UOp:
    if not x.dtype.is_int():
        raise CompilationError(f"`~` needs integers or bools, not {x.dtype}")
    return ~x


def absolute(x: UOp) -> UOp:
    if x.dtype.is_ptr():
        raise CompilationError("a pointer has no absolute value")
    return x if x.dtype.is_int_unsigned() else abs(x)


def where(condition: Operand, a: Operand, b: Operand) -> UOp:
    choice, x, y = broadcast(truth(condition), *unify(a, b))
    return choice.where(x, y)


def power(base: Operand, exponent: Operand) -> UOp:
    """Implement `**`: by multiplications for a constant integer exponent, else by float `pow`."""
    if isinstance(base, UOp) and isinstance(exponent, int):
        if exponent < 0 and not base.dtype.is_floating():
            raise CompilationError("an integer cannot be raised to a negative power")
        result = base if exponent else base.const_like(1)
        for bit in f"{abs(exponent):b}"[1:]:  # square and multiply, after the leading bit
            result = binary(Op.MUL, result, result)
            if bit == "1":
                result = binary(Op.MUL, result, base)
        return binary(Op.FDIV, 1, result).cast(base.dtype) if exponent < 0 else result
    x, y = unify(base, exponent)
    if not x.dtype.is_floating():
        raise CompilationError(
            "`**` on integers needs an exponent that is a compile-time constant",
            "Use a shift for a power of two, or cast to a float type.",
        )
    wide = fp64 if x.dtype is fp64 else fp32
    return x.cast(wide).alu(Op.MATH, y.cast(wide), arg="pow").cast(x.dtype)

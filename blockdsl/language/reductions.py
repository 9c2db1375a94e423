"""Reductions and scans."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType, fp32, i32
from blockdsl.ir.ops import Combine, Op
from blockdsl.ir.shapes import with_size
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import VOID, Region, Type, UOp, iota, region, results_of
from blockdsl.language import indexing, semantic
from blockdsl.language.builder import collect_effects
from blockdsl.language.constants import constant_dtype
from blockdsl.language.math import exp, fdiv, maximum, minimum, where
from blockdsl.language.reduction_trees import reduce_by_tree, scan_by_tree
from blockdsl.language.tensors import Value, node, operand, tensor, to_tensor

Combiner = Callable[..., Any]


def _combiner(combine: Combiner, types: Sequence[DType]) -> Region:
    """Trace `combine` on two scalars of each type, and return it as a region."""
    args = [UOp(Op.ARG, Type(dtype)) for dtype in (*types, *types)]
    with collect_effects() as effects:
        returned = combine(*map(tensor, args))
    values = [operand(x) for x in (returned if isinstance(returned, tuple) else (returned,))]
    results = [
        semantic.convert(x, dtype)
        if not isinstance(x, UOp) and semantic.adapts(x, dtype)
        else semantic.typed(x)
        for x, dtype in zip(values, types)
    ]
    if len(values) != len(types) or [x.type for x in results] != [Type(t) for t in types]:
        got = ", ".join(repr(tensor(semantic.typed(x))) for x in values)
        raise CompilationError(
            f"the combiner must return ({', '.join(map(str, types))}), but it returns ({got})"
        )
    return region(args, effects, results)


def _is_pure(combiner: Region) -> bool:
    """Return whether a combiner only computes, on its own arguments and on constants."""
    inputs = (n for n in toposort(combiner.results) if not n.src and n.op is not Op.CONST)
    return not combiner.effects and set(inputs) <= set(combiner.args)


def _reduce_or_scan(op: Op, blocks: Sequence[UOp], spec: Combine, combine: Combiner) -> list[UOp]:
    if any(block.shape != blocks[0].shape for block in blocks):
        shapes = " and ".join(str(block.shape) for block in blocks)
        raise CompilationError(f"the operands must have one shape, not {shapes}")
    combiner = _combiner(combine, [block.dtype for block in blocks])
    if not _is_pure(combiner):
        return (reduce_by_tree if op is Op.REDUCE else scan_by_tree)(blocks, spec, combiner)
    return list(results_of(UOp(op, VOID, (*blocks, combiner), spec)))


def _operands(input: Any) -> list[UOp]:
    return [node(x) for x in (input if isinstance(input, tuple) else (input,))]


def _like(input: Any, results: Sequence[UOp]) -> Any:
    return tuple(map(tensor, results)) if isinstance(input, tuple) else tensor(results[0])


def reduce(input: Any, axis: int | None, combine_fn: Combiner, keep_dims: bool = False) -> Any:
    """Reduce `input` along `axis` with `combine_fn`. With `axis=None`, reduce all the elements.

    `input` is a block, or a tuple of blocks of one shape. `combine_fn` takes a scalar of each
    block, then a second such set, and returns one set. It must be associative and commutative,
    because elements are combined in any order. `keep_dims` keeps the reduced axes, with size 1.
    """
    blocks = _operands(input)
    shape = blocks[0].shape
    if axis is None:
        blocks, axis, kept = [x.reshape((x.numel,)) for x in blocks], 0, (1,) * len(shape)
    else:
        axis = semantic.axis_of(axis, len(shape))
        kept = with_size(shape, axis, 1)
    results = _reduce_or_scan(Op.REDUCE, blocks, Combine(axis), combine_fn)
    return _like(input, [x.reshape(kept) for x in results] if keep_dims else results)


def associative_scan(input: Any, axis: int, combine_fn: Combiner, reverse: bool = False) -> Any:
    """Return the inclusive scan (the running combination) of `input` along `axis`.

    `input` and `combine_fn` are as in `reduce`, but `combine_fn` need not be commutative. Its first
    operands are the part already scanned, also when `reverse` scans from the end.
    """
    blocks = _operands(input)
    spec = Combine(semantic.axis_of(axis, len(blocks[0].shape)), bool(reverse))
    return _like(input, _reduce_or_scan(Op.SCAN, blocks, spec, combine_fn))


def widened(x: tensor) -> tensor:
    """Convert types under 32 bits to fp32 or int32, which hold them exactly."""
    return x if x.dtype.bits >= 32 else x.to(fp32 if x.dtype.is_floating() else i32)


def _accumulate(input: Value, dtype: Any, run: Callable[[tensor], tensor]) -> tensor:
    """Run a sum or a product. Narrow floats accumulate in fp32, and are rounded once at the end."""
    x = to_tensor(input)
    if dtype is not None:
        x = x.to(constant_dtype(dtype))
    elif x.dtype.is_int() and x.dtype.bits < 32:
        x = x.to(dtypes.integer(32, signed=x.dtype.is_int_signed()))
    return run(widened(x) if x.dtype.is_floating() else x).to(x.dtype)


def sum(
    input: Value, axis: int | None = None, keep_dims: bool = False, dtype: Any = None
) -> tensor:
    """Return the sum along `axis`, or of all elements if `axis` is None.

    Integers under 32 bits give a 32-bit result, and floats keep their type. With `dtype`, the input
    is cast to that first. `keep_dims` keeps the reduced axes, with size 1.
    """
    return _accumulate(input, dtype, lambda x: reduce(x, axis, operator.add, keep_dims))


def cumsum(input: Value, axis: int = 0, reverse: bool = False, dtype: Any = None) -> tensor:
    """Return the inclusive running sum along `axis`. The result's type is as in `sum`."""
    return _accumulate(input, dtype, lambda x: associative_scan(x, axis, operator.add, reverse))


def cumprod(input: Value, axis: int = 0, reverse: bool = False, dtype: Any = None) -> tensor:
    """Return the inclusive running product along `axis`. The result's type is as in `sum`."""
    return _accumulate(input, dtype, lambda x: associative_scan(x, axis, operator.mul, reverse))


def xor_sum(input: Value, axis: int | None = None, keep_dims: bool = False) -> tensor:
    """Return the bitwise XOR of integers along `axis`, or of all elements if `axis` is None."""
    return to_tensor(reduce(input, axis, operator.xor, keep_dims))


def reduce_or(input: Value, axis: int | None, keep_dims: bool = False) -> tensor:
    """Return the bitwise OR of integers along `axis`, or of all elements if `axis` is None."""
    return to_tensor(reduce(input, axis, operator.or_, keep_dims))


def _min_or_max(
    better: Combiner, input: Value, axis: int | None, indices: bool, keep_dims: bool
) -> Any:
    """Implement `max` or `min`, according to the combiner `better`."""
    x = widened(to_tensor(input))
    best = reduce(x, axis, better, keep_dims)
    if not indices:
        return best
    # Two plain reductions vectorise better than one over (value, index) pairs, and skip NaN.
    if axis is None:
        size, positions = x.numel, iota(x.numel).reshape(x.shape)
        spread = best
    else:
        axis = semantic.axis_of(axis, len(x.shape))
        size, positions = x.shape[axis], indexing.along(iota(x.shape[axis]), axis, x.shape)
        spread = best.reshape(with_size(x.shape, axis, 1))
    first = reduce(where(x == spread, tensor(positions), size), axis, minimum, keep_dims)
    # if all elements are NaN, `size` becomes 0
    return best.to(node(input).dtype), first & (size - 1)


def max(
    input: Value,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Any:
    """Return the maximum along `axis`, or of all elements if `axis` is None. NaN is ignored.

    Types under 32 bits give fp32 or int32. With `return_indices`, the result is a pair: the maximum
    in the input's own type, and the first index that holds it.
    """
    return _min_or_max(maximum, input, axis, return_indices, keep_dims)


def min(
    input: Value,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Any:
    """Return the minimum along `axis`, or of all elements. See `max` for NaN, types and indices."""
    return _min_or_max(minimum, input, axis, return_indices, keep_dims)


def argmax(
    input: Value, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False
) -> tensor:
    """Return the first index of the maximum along `axis`, as an int32.

    NaN is ignored. If all elements are NaN, the result is 0.
    """
    return to_tensor(max(input, axis, True, keep_dims=keep_dims)[1])


def argmin(
    input: Value, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False
) -> tensor:
    """Return the first index of the minimum along `axis`, as an int32. See `argmax` for NaN."""
    return to_tensor(min(input, axis, True, keep_dims=keep_dims)[1])


def softmax(
    x: tensor, dim: int | None = None, *, keep_dims: bool | None = None, ieee_rounding: bool = False
) -> tensor:
    """Return the softmax along `dim`, which is axis 0 by default. `keep_dims` has no effect."""
    axis = 0 if dim is None else dim
    weights = exp(x - max(x, axis, keep_dims=True))
    return fdiv(weights, sum(weights, axis, keep_dims=True), ieee_rounding)

"""`map_elementwise`: applies a kernel function of scalars to each element of a block.

The function is traced on scalars, and the trace is then vectorised over whole blocks by
predication. Each branch runs under a mask of the elements that take it, and a loop runs until its
last element is done.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Combine, Group, Op
from blockdsl.ir.shapes import Shape
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import VOID, Region, Type, UOp, const, located, region, results_of
from blockdsl.language import indexing, semantic
from blockdsl.language.builder import collect_effects, emit
from blockdsl.language.constants import constant_int, is_power_of_2
from blockdsl.language.movement import join
from blockdsl.language.tensors import Value, node, tensor

_SUBJECT = "a combiner, or a function for `map_elementwise`,"


def any_true(mask: UOp) -> UOp:
    """Return, as a scalar, whether any element of a bool block is true."""
    if not mask.shape:
        return mask
    a, b = (UOp(Op.ARG, Type(dtypes.u1)) for _ in range(2))
    src = mask.reshape((mask.numel,)), region((a, b), (), [a | b])
    return results_of(UOp(Op.REDUCE, VOID, src, Combine(0)))[0]


def emit_while(step: Callable[..., Sequence[UOp]], initial: Sequence[UOp]) -> tuple[UOp, ...]:
    """Emit a WHILE loop. `step` returns the next loop-carried values, then whether to go on."""
    args = [UOp(Op.ARG, value.type) for value in initial]
    with collect_effects() as effects:
        results = step(*args)
    return results_of(emit(UOp(Op.WHILE, VOID, (*initial, region(args, effects, results)))))


class _Vectorizer:
    """Vectorises regions of scalar code over blocks of one shape."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.blocks: dict[UOp, Any] = {}  # each scalar's block, or the blocks of a tuple
        self.uniform: set[UOp] = set()  # the scalars that are the same for every element

    def run(self, body: Region, args: Sequence[UOp], active: UOp) -> list[UOp]:
        """Emit `body` under the mask `active`, and return its results."""
        self.blocks.update(zip(body.args, args))
        for effect in located(body.effects):
            self.blocks[effect] = self._effect(effect, active)
        return self._blocks_of(body.results)

    def _blocks_of(self, scalars: Sequence[UOp]) -> list[UOp]:
        def inputs(scalar: UOp) -> tuple[UOp, ...]:
            known = scalar in self.blocks or scalar in self.uniform
            return () if known or scalar.is_effect else scalar.src

        for scalar in toposort(scalars, inputs):
            if scalar in self.blocks:
                continue
            if any(source in self.blocks for source in inputs(scalar)):
                self.blocks[scalar] = self._pure(scalar)
            else:
                self.uniform.add(scalar)
        return [self._block(scalar) for scalar in scalars]

    def _block(self, scalar: UOp) -> Any:
        if scalar.shape:
            raise CompilationError(f"{_SUBJECT} can only work on scalars")
        return self.blocks[scalar] if scalar in self.blocks else scalar.expand(self.shape)

    def _pure(self, scalar: UOp) -> Any:
        if scalar.op is Op.RESULT:
            return self.blocks[scalar.src[0]][scalar.arg]
        if scalar.shape or scalar.op not in (Op.HINT, Op.CUSTOM, *Group.ELEMENTWISE):
            raise CompilationError(f"{_SUBJECT} can only work on scalars")
        src = tuple(map(self._block, scalar.src))
        if scalar.op is Op.HINT:
            return src[0]
        if scalar.op is Op.CUSTOM:
            return results_of(scalar.with_src(src))
        return scalar.replace(type=Type(scalar.dtype, self.shape), src=src)

    def _effect(self, effect: UOp, active: UOp) -> Any:
        src = self._blocks_of([source for source in effect.src if source.op is not Op.REGION])
        if effect.op is Op.IF:
            taken, other = effect.regions
            values = self.run(taken, (), active & src[0]), self.run(other, (), active & ~src[0])
            return [src[0].where(a, b) for a, b in zip(*values)]
        if effect.op in Group.LOOP:
            return self._loop(effect, src, active)
        if effect.op in Group.MEMORY:
            src[1] &= active
        elif effect.op in (Op.ASSERT, Op.ASSUME):
            src[0] |= ~active
        elif effect.op is not Op.PRINT or not active.is_const(True):
            raise CompilationError(
                f"{_SUBJECT} cannot print in a run-time branch or loop, wait at a barrier "
                "or hold assembly that is not pure"
            )
        type = VOID if effect.type == VOID else Type(effect.dtype, self.shape)
        return emit(UOp(effect.op, type, tuple(src), effect.arg))

    def _loop(self, loop: UOp, src: list[UOp], active: UOp) -> tuple[UOp, ...]:
        """Emit a WHILE that carries the running elements' mask, a FOR's counter, and the values."""
        counted = loop.op is Op.FOR
        if counted:
            trip_count, src = src[0], [src[0].const_like(0), *src[1:]]
            active &= trip_count.ne(0)

        def step(running: UOp, *carried: UOp) -> list[UOp]:
            results = self.run(loop.body, carried, running)
            if counted:
                results = [carried[0] + 1, *results, (carried[0] + 1).ne(trip_count)]
            still = running & results.pop()
            return [still, *map(running.where, results, carried), any_true(still)]

        return emit_while(step, [active, *src])[1 + counted :]


def vectorize_region(scalar_code: Region, blocks: Sequence[UOp]) -> list[UOp]:
    """Emit a region of scalars for each element of `blocks`, and return its results."""
    vectorizer = _Vectorizer(blocks[0].shape)
    return vectorizer.run(scalar_code, blocks, const(True, dtypes.u1, vectorizer.shape))


def _interleaved(parts: Sequence[UOp]) -> UOp:
    """Return the first element of each part, then the second of each, and so on."""
    if len(parts) == 1:
        return parts[0]
    pairs = join(tensor(_interleaved(parts[::2])), tensor(_interleaved(parts[1::2])))
    return pairs.uop.reshape((pairs.numel,))


def pack_size(pack: int) -> int:
    """Check and return `pack`, the number of elements to take at a time."""
    size = constant_int(pack, "`pack`")
    if not is_power_of_2(size):
        raise CompilationError(f"`pack` must be a power of two, not {size}")
    return size


def map_elementwise(scalar_fn: Callable[..., Any], *args: Value, pack: int = 1) -> Any:
    """Apply `scalar_fn`, a kernel function of scalars, to each element of `args`.

    Unlike code on blocks, the function may branch and loop differently for each element. `args`
    broadcast together. With `pack`, the function takes that many elements of the first argument,
    then of the second, and so on, and returns as many elements of each result.
    """
    blocks, pack = semantic.broadcast(*map(node, args)), pack_size(pack)
    if not blocks or blocks[0].numel < pack:
        raise CompilationError(f"`map_elementwise` needs operands of at least {pack} elements")
    shape = blocks[0].shape
    if pack > 1:
        groups = [x.reshape((x.numel // pack, pack)) for x in blocks]
        blocks = [indexing.pick(group, 1, at) for group in groups for at in range(pack)]
    scalars = [UOp(Op.ARG, Type(x.dtype)) for x in blocks]
    with collect_effects() as effects:
        returned = scalar_fn(*map(tensor, scalars))
    values = [node(x) for x in (returned if isinstance(returned, tuple) else (returned,))]
    if len(values) % pack:
        raise CompilationError(f"with `pack` = {pack}, the function cannot return {returned!r}")
    parts = vectorize_region(region(scalars, effects, values), blocks)
    results = [
        tensor(_interleaved(parts[first : first + pack]).reshape(shape))
        for first in range(0, len(parts), pack)
    ]
    return tuple(results) if isinstance(returned, tuple) and len(results) > 1 else results[0]

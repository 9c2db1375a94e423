"""Finds the runs in a block: the stretches of its last axis over which it is evenly spaced.

A flat index that `//` and `%` take apart is affine within each row of the array, but only the run
knows where in a block the rows end. So the answers here are blocks too, and each of their elements
describes the run that goes on from there:

    i = first + arange(256);  x + i // n * pitch + i % n        stride 1, for n - i % n elements

Such a block is never computed whole. codegen/runs.py evaluates it as a scalar, once for each run.
Where a number is negative or about to wrap, the run has one element, which is always true.

"The last axis" means the last one that has more than one element.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

from blockdsl.analysis.masks import Limit
from blockdsl.analysis.memo import Memo
from blockdsl.analysis.splats import as_scalar
from blockdsl.ir.dtypes import INTS, i32, i64, integer, pointee, u32
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.shapes import Shape
from blockdsl.ir.uop import Type, UOp, const

_INDEX_TYPES = (i32, u32, i64)
_LARGEST_STEP = 1 << 10  # of a number that is divided or compared


class Cut(NamedTuple):
    """A division that ends runs. `dividend` changes by `step` from one element to the next."""

    dividend: UOp
    divisor: UOp
    step: int


class Run(NamedTuple):
    """From each element, a block grows by the int64 scalar `stride`, wrapping as its dtype does.

    That holds for as many elements as the least of `limits`, where all `guards` are true.
    """

    stride: UOp
    limits: tuple[UOp, ...] = ()
    guards: tuple[UOp, ...] = ()
    cuts: tuple[Cut, ...] = ()
    has_quotient: bool = False  # Without one, a remainder may only be there to wrap an edge round.

    @property
    def step(self) -> int | None:
        """Return the stride, if it is a small constant."""
        small = self.stride.op is Op.CONST and abs(self.stride.arg) <= _LARGEST_STEP
        return self.stride.arg if small else None

    def length(self, shape: Shape) -> UOp:
        """Return the int32 block of the runs' lengths. A run may reach past the end of the axis."""
        least = functools.reduce(UOp.minimum, self.limits, const(axis_length(shape), i64, shape))
        valid = functools.reduce(operator.and_, self.guards, least.eq(least))
        return valid.where(least.cast(i32), 1)


class Span(NamedTuple):
    """Within a run, some tests hold from `lower` elements on, and up to `upper` elements on."""

    run: Run
    lower: UOp
    upper: UOp


_Answer = Generator[UOp, Run | None, Run | None]


def last_axis(shape: Shape) -> int:
    return max((axis for axis, size in enumerate(shape) if size > 1), default=len(shape) - 1)


def axis_length(shape: Shape) -> int:
    return shape[last_axis(shape)] if shape else 1


class RunAnalysis(Memo[UOp, Run | None]):
    """Maps a block to its `Run`, or to None if it has none.

    `loads` maps what a lowered load gives to that load as it was before.
    """

    def __init__(self, simplify: Callable[[UOp], UOp]) -> None:
        super().__init__(self._simplified)
        self.simplify = simplify
        self.loads: dict[UOp, UOp] = {}

    def span(self, tests: Iterable[UOp], shape: Shape) -> tuple[Span, list[UOp]]:
        """Return the span of the `tests` that have one, and list the others."""
        runs, others = [], []
        lower, upper = const(0, i32, shape), const(axis_length(shape), i32, shape)
        for test in tests:
            if (found := self.run(_crossing(test))) is not None:
                run, count, holds_before = found
                upper = upper.minimum(count) if holds_before else upper
                lower = lower if holds_before else lower.maximum(count)
                runs.append(run)
            elif (uniform := self[test]) is not None and uniform.step == 0:
                upper = test.where(upper, 0)
                runs.append(uniform)
            else:
                others.append(test)
        return Span(_joined(0, runs), self.simplify(lower), self.simplify(upper)), others

    def _simplified(self, node: UOp) -> _Answer:
        found = yield from _answer(self.loads.get(node, node))
        return found and found._replace(stride=self.simplify(found.stride))


def _joined(stride: UOp | int, runs: Iterable[Run]) -> Run:
    """Return a run that ends where the first of `runs` does."""
    runs = list(runs)
    return Run(
        stride if isinstance(stride, UOp) else const(stride, i64),
        tuple(dict.fromkeys(limit for run in runs for limit in run.limits)),
        tuple(dict.fromkeys(guard for run in runs for guard in run.guards)),
        tuple(dict.fromkeys(cut for run in runs for cut in run.cuts)),
        any(run.has_quotient for run in runs),
    )


def _answer(node: UOp) -> _Answer:
    op = node.op
    if op is Op.CONST or node.numel == 1:
        return _joined(0, [])
    if op is Op.IOTA:
        return _joined(1, [])
    if op is Op.HINT:
        return (yield node.src[0])
    if op in (Op.EXPAND, Op.RESHAPE, Op.PERMUTE):
        return (yield from _view(node))
    if op not in Group.ELEMENTWISE and (op is not Op.LOAD or node.arg.fetches_anew):
        return None
    runs = []
    for source in node.src:
        if (found := (yield source)) is None:
            return None
        runs.append(found)
    if all(run.step == 0 for run in runs):
        return _joined(0, runs)
    if (crossing := (yield from _crossing(node))) is not None:
        run, count, _ = crossing
        limit = count.gt(0).where(count, axis_length(node.shape)).cast(i64)
        return run._replace(limits=(*run.limits, limit))
    if op is Op.MIN or op is Op.MAX:
        return (yield from _clamp(node, runs))
    return _elementwise(node, runs)


def _view(view: UOp) -> _Answer:
    (x,), axis = view.src, last_axis(view.shape)
    if view.op is Op.EXPAND and (not x.shape or x.shape[axis] == 1):
        return _joined(0, [])
    if view.op is Op.PERMUTE and view.arg[axis] != last_axis(x.shape):
        return None
    if axis_length(x.shape) != axis_length(view.shape) or (found := (yield x)) is None:
        return None
    limits, guards = (
        tuple(view.replace(type=Type(block.dtype, view.shape), src=[block]) for block in blocks)
        for blocks in (found.limits, found.guards)
    )
    return found._replace(limits=limits, guards=guards)


def _elementwise(node: UOp, runs: list[Run]) -> Run | None:
    op, strides, first = node.op, [run.stride for run in runs], node.src[0]
    if op is Op.INDEX:
        offsets = runs[1] if node.src[1].dtype is i64 else _without_wrapping(node.src[1], runs[1])
        return _joined(strides[0] + offsets.stride, [runs[0], offsets])
    if op is Op.WHERE:
        return _joined(strides[1], runs) if runs[0].step == 0 and strides[1] is strides[2] else None
    if op is Op.BITCAST and node.dtype.is_ptr() and first.dtype.is_ptr():
        return runs[0] if pointee(node.dtype).itemsize == pointee(first.dtype).itemsize else None
    if node.dtype not in INTS or first.dtype not in INTS:
        return None
    if op is Op.CAST or op is Op.BITCAST:
        return _without_wrapping(first, runs[0]) if node.dtype.bits > first.dtype.bits else runs[0]
    if op in (Op.ADD, Op.SUB, Op.NEG):
        return _joined(strides[0].alu(op, *strides[1:]), runs)
    if op is Op.MUL:
        factors = [(run, x) for run, other in zip(runs, node.src[::-1]) if (x := as_scalar(other))]
        return _joined(factors[0][0].stride * factors[0][1].cast(i64), runs) if factors else None
    if op is Op.SHL and node.src[1].op is Op.CONST and 0 <= node.src[1].arg < 31:
        return _joined(strides[0] * (1 << node.src[1].arg), runs)
    if op in (Op.IDIV, Op.MOD, Op.SHR, Op.AND) and runs[1].step == 0 and node.dtype in _INDEX_TYPES:
        return _divide(node, *runs)
    return None


def _without_wrapping(x: UOp, run: Run) -> Run:
    """Return the run of `x` in unbounded integers. An int64 must have a `step`."""
    dtype, size = x.dtype, axis_length(x.shape)
    if run.step == 0:
        return run
    if run.step is not None and dtype.bits >= 32:
        reach = run.step * size
        guard = x.le(dtype.max - reach) if reach > 0 else x.ge(dtype.min - reach)
    else:
        run = run._replace(stride=run.stride.cast(integer(dtype.bits, signed=True)).cast(i64))
        end = x.cast(i64) + run.stride * size
        guard = end.ge(dtype.min) & end.le(dtype.max)
    return run._replace(guards=(*run.guards, guard))


def _divide(node: UOp, dividend: Run, divisor: Run) -> Run | None:
    """Return the run of a quotient or a remainder, or of the shift or mask that stands for one."""
    op, (x, by), step = node.op, node.src, dividend.step
    if step is None:
        return None
    if op in (Op.IDIV, Op.MOD):
        left, is_remainder = x % by, op is Op.MOD
        run = _without_wrapping(x, _joined(step, [dividend, divisor]))
        run = run._replace(guards=(*run.guards, x.ge(0), by.gt(0)))
    else:
        if by.op is not Op.CONST or (op is Op.SHR and not 0 <= by.arg < 31):
            return None
        size = 1 << by.arg if op is Op.SHR else -by.arg if by.arg < 0 else by.arg + 1
        if size & (size - 1) or size > i32.max:
            return None
        left, is_remainder = x & (size - 1), op is Op.AND and by.arg >= 0
        run, by = dividend, by.const_like(size)
    room = (by - 1 - left if step > 0 else left).cast(i64)
    own = Run(run.stride, (room // abs(step) + 1,), (), (Cut(x, by, step),), not is_remainder)
    return _joined(step if is_remainder else 0, [run, own])


def _crossing(test: UOp) -> Generator[UOp, Run | None, tuple[Run, UOp, bool] | None]:
    """Analyse a comparison of which one side varies within a run.

    Return that run, after how many elements the outcome changes, and the outcome before then.
    """
    if test.op not in (Op.CMPLT, Op.CMPLE) or test.src[0].dtype not in _INDEX_TYPES:
        return None
    a, b = (yield test.src[0]), (yield test.src[1])
    if a is None or b is None or a.step is None or b.step is None or bool(a.step) == bool(b.step):
        return None
    upper, step = a.step > b.step, abs(a.step - b.step)
    origin, bound = test.src if upper else test.src[::-1]
    limit = Limit(0, origin, step, bound, (test.op is Op.CMPLT) == upper, upper)
    run = _joined(0, map(_without_wrapping, test.src, (a, b)))
    return run, limit.count_before(axis_length(test.shape)), upper


def _clamp(node: UOp, runs: list[Run]) -> _Answer:
    """Return the run of a MIN or MAX, which is that of its varying operand while that is chosen."""
    varying = int(runs[0].step == 0)
    x, bound = node.src[varying], node.src[1 - varying]
    chosen = x.le(bound) if node.op is Op.MIN else bound.le(x)
    if (found := (yield chosen)) is None:
        return None
    return found._replace(stride=runs[varying].stride, guards=(*found.guards, chosen))

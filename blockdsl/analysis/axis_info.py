"""What is known at compile time of how a block changes with each bit of its index.

    x + row[:, None] * stride + arange(0, 8)[None, :]      # x: *fp32 and stride, multiples of 16

has steps 4, 8, 16 bytes for the column's bits and unknown ones for the row's, and wherever the
column's bits are 0 it is a multiple of 16. So a row is contiguous, and starts on 16 bytes.

A hint may be false. It is believed only on the way to a pointer, and never under a comparison or a
block's division, where it could make unequal elements look equal. So a false `multiple_of` can
misalign an access, but cannot make an aligned one take other elements.
"""

from __future__ import annotations

from collections.abc import Container, Generator, Sequence
from typing import NamedTuple

from blockdsl.analysis.conjuncts import conjuncts
from blockdsl.analysis.index_bits import all_bits, inverted_bits, source_bits
from blockdsl.analysis.memo import Memo
from blockdsl.analysis.no_wrap import is_sign_extension, is_trusted_sum
from blockdsl.analysis.ranges import ANY_DIVISOR, choices, loop_facts_of, power_dividing, range_of
from blockdsl.ir.dtypes import INTS, DType, pointee, u1
from blockdsl.ir.ops import Group, Hint, Op, OpKind
from blockdsl.ir.shapes import axis_bits, log2
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import UOp, under_hints

MAX_DIVISIBILITY = 1 << 30


class AxisInfo(NamedTuple):
    """Powers of two, one for each axis; a scalar has one of each.

    Cut an axis into runs of `contiguity` elements: each run counts up by one element, from a
    multiple of `divisibility` (bytes, for a pointer). Runs of `constancy` elements are equal.
    """

    contiguity: tuple[int, ...]
    divisibility: tuple[int, ...]
    constancy: tuple[int, ...]


class Steps(NamedTuple):
    """Setting bit k of the index adds `steps[k]` (bytes, to a pointer), or something unknown.

    `divisor` divides every element whose index has 0 in all the bits with a known step.
    """

    steps: tuple[int | None, ...]
    divisor: int = 1

    def keeping(self, steps: Sequence[int | None]) -> Steps:
        """With `steps` in place of these, where None forgets one."""
        lost = [power_dividing(old) for old, new in zip(self.steps, steps) if old and new is None]
        return Steps(tuple(steps), min([self.divisor, *lost]))

    @property
    def common_divisor(self) -> int:
        """What divides every element."""
        return self.keeping([None] * len(self.steps)).divisor

    def __or__(self, other: Steps) -> Steps:
        steps = [a if a == b else None for a, b in zip(self.steps, other.steps)]
        return Steps(tuple(steps), min(self.keeping(steps).divisor, other.keeping(steps).divisor))

    def within(self, limit: int) -> tuple[list[int], int]:
        """Bits that only move an element inside an aligned run, and its length (up to `limit`)."""
        run = min(limit, self.divisor, ANY_DIVISOR >> 2)
        while run > 1:
            small = {bit: step for bit, step in enumerate(self.steps) if step and step % run}
            if all(step > 0 for step in small.values()) and sum(small.values()) < run:
                return list(small), run
            run = min(run // 2, MAX_DIVISIBILITY)
        return [], 1


class Key(NamedTuple):
    node: UOp
    trusted: bool = False  # it feeds a pointer, so its signed sums and products do not overflow
    hinted: bool = False  # hints are believed


# Through these, a false divisor leads to no false step.
_KEEP_HINTS = Group.SUM | {Op.INDEX, Op.CAST, Op.BITCAST, Op.SHL, Op.MIN, Op.MAX, Op.WHERE}
_TERMS = Group.VIEW | {Op.INDEX, Op.ADD, Op.CAST, Op.HINT}


def find_steps() -> Memo[Key, Steps]:
    return Memo(_solve)


def hinted_divisor(scalar: UOp) -> int:
    """Return the power of two that divides a scalar if the hints are true. It is for alignment."""
    return max(find_steps()[Key(scalar, hinted=True)].divisor, range_of(scalar).divisor)


def mask_steps(mask: UOp, pointer: UOp, known: Memo[Key, Steps]) -> Steps:
    """Return the steps of an access's mask, believing the hints that its pointer has as terms.

    In `load(x + i, i < n)`, a false hint on `i` misaligns every vector whose mask it misjudges.
    """

    def hints(node: UOp, through: Container[OpKind]) -> set[UOp]:
        behind = toposort([node], lambda n: n.src if n.op in through else ())
        phis = (n for n in behind if n.op in (Op.ARG, Op.RESULT))
        hinted_phis = {n for n in phis if known[Key(n)] != known[Key(n, hinted=True)]}
        return hinted_phis.union(n for n in behind if n.op is Op.HINT)

    shared = hints(pointer, _TERMS)

    def side(x: UOp) -> Steps:
        own = hints(x, Group.ELEMENTWISE | _TERMS)
        return known[Key(x, hinted=bool(own) and own <= shared)]

    if not shared:
        return known[Key(mask)]
    parts = [
        _elementwise(x, list(map(side, x.src))) if x.op in Group.COMPARISON else known[Key(x)]
        for x in conjuncts(mask)
    ]
    return Steps(_unmoved(parts))


def _unit(dtype: DType) -> int:
    return max(pointee(dtype).itemsize, 1) if dtype.is_ptr() else 1


def _signed(steps: Sequence[int | None], bits: int) -> tuple[int | None, ...]:
    """Wrapped, as signed numbers of that width."""
    half = 1 << bits - 1
    return tuple(step and (step + half) % (2 * half) - half for step in steps)


def _solve(key: Key) -> Generator[Key, Steps, Steps]:
    node, trusted, hinted = key
    op, dtype = node.op, node.dtype
    if op in Group.VIEW:
        return _view(node, (yield key._replace(node=node.src[0])))
    if op is Op.HINT:
        *marked, node = under_hints(node)
        hints = [each.arg for each in marked] if hinted else []
        found = yield key._replace(node=node)
        for hint in sorted(hints, key=lambda hint: hint.kind == "multiple_of"):  # it needs the runs
            found = _hinted(node, found, hint)
        return found
    if trusted and is_sign_extension(node):
        return (yield key._replace(node=node.src[0]))
    if trusted and not is_trusted_sum(node):
        found = yield Key(node, False, hinted)
        return found if dtype.bits == 64 else _widened(node, found)
    if op is Op.RESULT and (options := choices(node)):
        return (yield Key(options[0], False, hinted)) | (yield Key(options[1], False, hinted))
    if op is Op.LOAD or op in Group.ELEMENTWISE:
        operands = []
        believes = hinted and (op in _KEEP_HINTS or not node.shape)
        for source in node.src:
            counts = op is Op.INDEX and not source.dtype.is_ptr()
            operands.append(
                (yield Key(source, trusted or counts, believes and source.dtype is not u1))
            )
        found = _elementwise(node, operands)
        if dtype in INTS or dtype.is_ptr():
            return found._replace(steps=_signed(found.steps, 64 if trusted else dtype.bits))
        return found
    bits = all_bits(node.shape)
    if op is Op.IOTA:
        return Steps(tuple(1 << bit for bit in bits), ANY_DIVISOR)
    facts = loop_facts_of(node)
    if (invariant := facts.hinted_steps if hinted else facts.steps) is not None:
        return Steps(*invariant)
    return Steps((0 if op is Op.CONST else None,) * len(bits), _divisor(node))


def _divisor(node: UOp) -> int:
    """A pointer is taken to be aligned to its element."""
    if node.dtype.is_ptr():
        return max(_unit(node.dtype), node.arg.divisor if node.op is Op.PARAM else 1)
    return range_of(node).divisor if node.dtype in INTS else 1


def _view(view: UOp, source: Steps) -> Steps:
    steps = list(source.steps)
    divisor = source.divisor
    for bit in inverted_bits(view):
        if step := steps[bit]:
            divisor, steps[bit] = min(divisor, power_dividing(step)), -step
    return Steps(tuple(0 if bit is None else steps[bit] for bit in source_bits(view)), divisor)


def _widened(node: UOp, found: Steps) -> Steps:
    """The steps that hold in whole numbers too: those that cannot cross a wrap."""
    values = range_of(node)
    if values.high - values.low < 1 << node.dtype.bits - 1:
        return found
    safe, _ = found.within(1 << node.dtype.bits - 1)
    return found.keeping([s if not s or bit in safe else None for bit, s in enumerate(found.steps)])


def _elementwise(node: UOp, operands: list[Steps]) -> Steps:
    op, dtype, a, b = node.op, node.dtype, operands[0], operands[-1]
    if op is Op.WHERE and (dtype in INTS or dtype.is_ptr()):
        both = operands[1] | b
        return both.keeping([step if t == 0 else None for t, step in zip(a.steps, both.steps)])
    if op is Op.INDEX:
        return _add(a, _scale(b, _unit(dtype)))
    source = node.src[0].dtype
    if op is Op.BITCAST and all(side in INTS or side.is_ptr() for side in (source, dtype)):
        return a
    if op is Op.LOAD or source not in INTS:
        return Steps(_unmoved(operands), _divisor(node))
    if op is Op.CAST and dtype in INTS:
        return _widened(node.src[0], a) if dtype.bits > source.bits else a
    if op in (Op.ADD, Op.SUB):
        return _add(a, _scale(b, 1 if op is Op.ADD else -1))
    if op is Op.NEG:
        return _scale(a, -1)
    constant = node.src[-1].arg if node.src[-1].op is Op.CONST else None
    if op is Op.SHL and constant is not None and 0 <= constant < dtype.bits:
        return _scale(a, 1 << constant)
    if op is Op.MUL and constant is not None:
        return _scale(a, constant)
    if op is Op.MUL:
        return Steps(_unmoved(operands), min(a.common_divisor * b.common_divisor, ANY_DIVISOR))
    if op in (Op.MIN, Op.MAX):
        return Steps(_unmoved(operands), min(a.common_divisor, b.common_divisor))
    if op in (Op.IDIV, Op.SHR) and not node.shape and constant is not None and constant > 0:
        by = constant if op is Op.IDIV else 1 << min(constant, dtype.bits)
        return Steps((), max(1 if a.divisor % by else a.divisor // by, _divisor(node)))
    return _in_runs(node, operands, constant)


def _unmoved(operands: list[Steps]) -> tuple[int | None, ...]:
    """The steps of any elementwise op: 0 for a bit that changes no operand, and else unknown."""
    columns = zip(*(operand.steps for operand in operands))
    return tuple(0 if all(step == 0 for step in column) else None for column in columns)


def _in_runs(node: UOp, operands: list[Steps], constant: int | None) -> Steps:
    """An integer op that may treat each aligned run of its first operand as one piece.

    A quotient, a right shift or a comparison is the same over a run; a remainder counts through it.
    """
    op, source, flat = node.op, node.src[0].dtype, list(_unmoved(operands))
    a, b = operands[0], operands[-1]
    if op is Op.CMPLE:  # a <= b is the opposite of b < a
        a, b = b, a
    if op is Op.AND and constant is not None and constant > 0 and not constant & (constant + 1):
        low = Steps(tuple(step and step % (constant + 1) for step in a.steps), a.divisor)
        return _remainder(low, b, constant + 1)
    if op is Op.SHR and constant is not None and 0 <= constant < node.dtype.bits - 1:
        run = 1 << constant
    elif op in (Op.CMPLT, Op.CMPLE, Op.AND) or (op in (Op.IDIV, Op.MOD) and _natural(node.src[0])):
        run = min(b.common_divisor, 1 << source.bits - 1)
    else:
        run = 1
    if op is Op.MOD:
        found = _remainder(a, b, run)
        return found if run > 1 else Steps(tuple(flat), min(a.common_divisor, b.common_divisor))
    # The low bits of `a` do not reach the result.
    for bit in a.within(run)[0]:
        flat[bit] = 0 if b.steps[bit] == 0 else None
    return Steps(tuple(flat), _divisor(node))


def _natural(node: UOp) -> bool:
    """Truncating division treats the runs below 0 differently."""
    return range_of(node).low >= 0


def _remainder(x: Steps, modulus: Steps, run: int) -> Steps:
    """`x` modulo a multiple of `run`."""
    inside, _ = x.within(run)
    steps = [
        step if other == 0 and (step == 0 or bit in inside) else None
        for bit, (step, other) in enumerate(zip(x.steps, modulus.steps))
    ]
    return Steps(tuple(steps), min(x.keeping(steps).divisor, run))


def _add(a: Steps, b: Steps) -> Steps:
    steps = [None if x is None or y is None else x + y for x, y in zip(a.steps, b.steps)]
    return Steps(tuple(steps), min(a.keeping(steps).divisor, b.keeping(steps).divisor))


def _scale(a: Steps, factor: int) -> Steps:
    divisor = min(a.divisor * power_dividing(factor), ANY_DIVISOR)
    return Steps(tuple(step and step * factor for step in a.steps), divisor)


def _bits_along(node: UOp, axis: int) -> range:
    """Hints and alignments give a scalar one axis."""
    return axis_bits(node.shape or (1,), axis)


def _run(node: UOp, found: Steps, axis: int, unit: int) -> range:
    """The low bits of an axis along which a block goes up by `unit`."""
    bits = _bits_along(node, axis)
    for place, bit in enumerate(bits):
        if found.steps[bit] != unit << place:
            return bits[:place]
    return bits


def _hinted(node: UOp, found: Steps, hint: Hint) -> Steps:
    (kind, values), unit = hint, _unit(node.dtype)
    for axis, value in enumerate(map(power_dividing, values)):
        steps = list(found.steps)
        if kind != "multiple_of":
            for place, bit in enumerate(_bits_along(node, axis)[: log2(value)]):
                steps[bit] = unit << place if kind == "max_contiguous" else 0
            found = Steps(tuple(steps), found.divisor)
            continue
        run = _run(node, found, axis, unit)
        # The hint is about the first element of each run, so it says nothing if a run was missed.
        missed = not run and node.shape and (node.op is Op.MOD or any(steps))
        if not missed:
            found = found._replace(divisor=max(found.divisor, value))
    return found


def axis_info_of(node: UOp, found: Steps) -> AxisInfo:
    figures = []
    for axis in range(max(len(node.shape), 1)):
        run = _run(node, found, axis, _unit(node.dtype))
        starts = found.keeping([s if bit in run else None for bit, s in enumerate(found.steps)])
        constancy = 1 << len(_run(node, found, axis, 0))
        figures.append((1 << len(run), min(starts.divisor, MAX_DIVISIBILITY), constancy))
    return AxisInfo(*zip(*figures))

"""Lets a GPU use wide accesses for `(tile * BLOCK + arange(0, BLOCK)) % n`.

That is contiguous in runs only while `tile * BLOCK` is not negative, since `%` truncates. No range
proves it: a tile number comes from dividing a program id by run-time values, and the product may
wrap. So where nothing else could make it negative, and the remainder is an address (a negative one
points before the array), this pass checks the sign at run time, once, and relies on it. An index
with a subtraction, an argument or loaded data in it may be meant to be negative, and is left alone.
"""

from __future__ import annotations

from blockdsl.ir.dtypes import SIGNED
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import sequence, transform
from blockdsl.ir.traverse import Schedule, all_effects, toposort
from blockdsl.ir.uop import VOID, Program, UOp
from blockdsl.passes.address import Addresses
from blockdsl.passes.arithmetic import log2_of
from blockdsl.passes.ranges import range_of

_MESSAGE = "a tile's first index is negative, or has overflowed, before `%` makes it an offset"
_FEEDS = Group.VIEW | {Op.INDEX, Op.ADD, Op.MUL, Op.CAST, Op.HINT}


def check_wrapped_tiles(program: Program, context: object = None) -> Program:
    effects = list(all_effects(program.body))
    counters = {loop.body.args[0] for loop in effects if loop.op is Op.FOR}
    addresses, schedule = Addresses(), None
    trusting: dict[UOp, list[UOp]] = {}  # for an access, the tiles' first indices
    checked: dict[UOp, dict[UOp, None]] = {}  # for an effect, those to check before it
    for access in (effect for effect in effects if effect.op in Group.MEMORY):
        pointer = access.src[0]
        for first in _first_indices(pointer, counters):
            better = addresses.alignment(_clamped(pointer, [first])).contiguity
            if better == addresses.alignment(pointer).contiguity:
                continue
            schedule, place = schedule or Schedule(program.body), access
            while (home := schedule.home[place]) is not schedule.home[first]:
                if schedule.owner[home].op is Op.IF:
                    break
                place = schedule.owner[home]
            trusting.setdefault(access, []).append(first)
            checked.setdefault(place, {})[first] = None
    now: dict[UOp, UOp] = {}

    def change(old: UOp, new: UOp) -> UOp:
        if old in trusting:
            pointer = _clamped(new.src[0], [now[first] for first in trusting[old]])
            new = new.with_src([pointer, *new.src[1:]])
        now[old] = new
        checks = [UOp(Op.ASSERT, VOID, (now[x].ge(0),), _MESSAGE) for x in checked.get(old, ())]
        return sequence([*checks, new], new) if checks else new

    return program.with_body(transform(program.body, change)) if trusting else program


def _behind(pointer: UOp) -> list[UOp]:
    """The blocks that feed a pointer directly, or through a remainder."""

    def follow(node: UOp) -> tuple[UOp, ...]:
        return node.src if node.shape and (node.op in _FEEDS or node.op is Op.MOD) else ()

    return toposort([pointer], follow)


def _first_indices(pointer: UOp, counters: set[UOp]) -> list[UOp]:
    """The scalars `tile * BLOCK` of unknown sign in the dividends that feed `pointer`."""
    direct = toposort([pointer], lambda node: node.src if node.op in _FEEDS else ())
    dividends = [node.src[0] for node in direct if node.op is Op.MOD and node.dtype in SIGNED]
    terms = dict.fromkeys(term for x in dividends for term in _behind(x) if not term.shape)
    products = [x for x in terms if x.op is Op.MUL and x.dtype in SIGNED and log2_of(x.src[1])]
    return [x for x in products if range_of(x).low < 0 and _is_tile_number(x.src[0], counters)]


def _is_tile_number(tile: UOp, counters: set[UOp]) -> bool:
    """Whether only an overflow or a negative divisor could make it negative."""

    def signed_by(node: UOp) -> tuple[UOp, ...]:
        if node.op in (Op.IDIV, Op.MOD, Op.CAST, Op.HINT):
            return node.src[:1] if node.src[0].dtype in SIGNED else ()
        scales = node.op is Op.MUL and node.src[1].op is Op.CONST and node.src[1].arg < 1 << 16
        return node.src if node.op is Op.ADD or scales else ()

    leaves = [node for node in toposort([tile], signed_by) if not signed_by(node)]
    return all(leaf in counters or range_of(leaf).low >= 0 for leaf in leaves)


def _clamped(pointer: UOp, firsts: list[UOp]) -> UOp:
    """`pointer`, in a form from which ranges show that `firsts` are not negative."""
    new = {first: first.maximum(0) for first in firsts}
    for node in _behind(pointer):
        if any(source in new for source in node.src) and node.shape and not node.is_effect:
            new[node] = node.with_src(new.get(source, source) for source in node.src)
    return new.get(pointer, pointer)

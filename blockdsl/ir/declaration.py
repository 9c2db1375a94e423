"""How an op is declared: its named operands, its argument, its memory effects and its type rule.

    class MyOp(OpKind):
        PUT = effect("pointer mask *values", put_rule, arg=Access, writes=[GLOBAL])

Passes ask the declaration, as in `node.operand("mask")` or `GLOBAL in node.op.writes`, and the
verifier checks every node against it.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Collection, Sequence
from types import NoneType, UnionType
from typing import Any


class Nature(enum.Enum):
    """What the graph may do with a node."""

    PURE = "interned, and placed wherever its inputs allow"
    UNIQUE = "has identity, but no place of its own"
    EFFECT = "has identity, and stands once in one region's ordered effects"


class MemorySpace(enum.Enum):
    GLOBAL = "the memory that a kernel's pointers lead to"
    SHARED = "a GPU's shared memory (LDS)"


class Proxy(enum.Enum):
    """The path by which an op reaches shared memory, in the terms of PTX's memory model."""

    GENERIC = "ordinary loads and stores"
    ASYNC = "TMA and wgmma"


PURE, UNIQUE, EFFECT = Nature
GLOBAL, SHARED = MemorySpace

# A type rule gets the node and then its operands, a starred operand as a tuple. It returns whether
# their types, the node's type and the node's argument agree.
TypeRule = Callable[..., bool]


@dataclasses.dataclass(frozen=True)
class Declaration:
    """All that is known of an op. `operands` lists names, of which one may have a star."""

    nature: Nature
    operands: str
    rule: TypeRule
    arg: type | UnionType = NoneType
    reads: Collection[MemorySpace] = ()
    writes: Collection[MemorySpace] = ()
    proxy: Proxy | None = None  # None if the op never needs a proxy fence
    addresses: str = ""  # the operands that are addresses in shared memory
    # The result is in flight until a wait completes it. If `arg.in_place` is true, the operand
    # "acc" may be in flight too.
    asynchronous: bool = False
    # The op returns its first operand, once all but the `arg` newest asynchronous ops are complete.
    waits: bool = False
    renames: bool = False  # The op only reorders registers, so it does not read them.


pure = functools.partial(Declaration, PURE)
unique = functools.partial(Declaration, UNIQUE)
effect = functools.partial(Declaration, EFFECT)


class OpKind(enum.Enum):
    """The base of every level's ops. A member is written as its `Declaration`."""

    declaration: Declaration
    nature: Nature
    reads: Collection[MemorySpace]
    writes: Collection[MemorySpace]
    positions: dict[str, int | slice]  # where each operand is among a node's sources
    __hash__ = object.__hash__  # Enum's own is Python code, and every node hashes its op

    def __new__(cls, declaration: Declaration) -> OpKind:
        member = object.__new__(cls)
        member._value_ = len(cls.__members__)
        member.declaration, member.nature = declaration, declaration.nature
        member.reads, member.writes = declaration.reads, declaration.writes
        member.positions = _positions(declaration.operands.split())
        return member

    def __repr__(self) -> str:
        return self.name

    def bind(self, src: Sequence[Any]) -> list[Any] | None:
        """Return each operand's part of `src`, or None if there are too few or too many sources."""
        count = len(self.positions)
        fits = len(src) >= count - 1 if "*" in self.declaration.operands else len(src) == count
        return [src[position] for position in self.positions.values()] if fits else None


def _positions(names: Sequence[str]) -> dict[str, int | slice]:
    """Return the index or slice of each operand. Those after a starred one count from the end."""
    positions: dict[str, int | slice] = {}
    shift = 0
    for at, name in enumerate(names):
        if name.startswith("*"):
            assert not shift, f"more than one of {names} has a star"
            shift = len(names)
            positions[name[1:]] = slice(at, at + 1 - shift or None)
        else:
            positions[name] = at - shift
    return positions

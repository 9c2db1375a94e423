"""The verifier: it checks a program against its ops' declarations and its level.

A level is a closed set of ops, such as block UOps or thread UOps. A failure is a bug in a pass.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Set

from blockdsl.ir.awaits import unawaited_read
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects, outside_combiners, toposort
from blockdsl.ir.uop import Program, Region, UOp


@dataclasses.dataclass(frozen=True)
class Level:
    """The ops that a program may hold at one stage of the compiler.

    Each of `checks` is a further condition that every node must meet at this level.
    """

    name: str
    ops: frozenset[OpKind]
    checks: tuple[Callable[[UOp], bool], ...] = ()

    def extended(
        self,
        name: str,
        ops: Iterable[OpKind] = (),
        *,
        without: Iterable[OpKind] = (),
        check: Callable[[UOp], bool] | None = None,
    ) -> Level:
        """Return a level that has more ops or fewer, and perhaps one more check."""
        checks = self.checks if check is None else (*self.checks, check)
        return Level(name, self.ops.union(ops).difference(without), checks)


BLOCK = Level("block", frozenset(Op) - {Op.TUPLE, Op.SEQUENCE})


class InvalidProgram(AssertionError):
    """A pass made UOps that break their contract."""

    def __init__(self, node: UOp, problem: str) -> None:
        super().__init__(f"{node} at {node.loc} {problem}")


def verify(program: Program, level: Level = BLOCK) -> None:
    """Check every node, that it is used only where it exists, and that results are awaited."""
    order = toposort([program.body])
    for node in order:
        if problem := node_problem(node, level):
            raise InvalidProgram(node, problem)
    placed: set[UOp] = set()
    for effect in all_effects(program.body):
        if not effect.is_effect or effect in placed:
            raise InvalidProgram(effect, "is no effect, or stands twice")
        placed.add(effect)
    if (stray := used_out_of_scope(program.body)) is not None:
        raise InvalidProgram(stray, "is used where it does not exist")
    asynchronous = any(effect.op.declaration.asynchronous for effect in placed)
    if asynchronous and (read := unawaited_read(program.body, order)):
        raise InvalidProgram(read.reader, f"reads {read.value}, which has not been awaited")


def node_problem(node: UOp, level: Level = BLOCK) -> str | None:
    """Return what is wrong with one node, if anything is."""
    op, declaration = node.op, node.op.declaration
    if op not in level.ops:
        return f"is no op of the {level.name} level"
    operands = op.bind(node.src)
    if operands is None:
        return f"has {len(node.src)} sources for the operands ({declaration.operands})"
    if not isinstance(node.arg, declaration.arg):
        return f"needs an argument of the type {declaration.arg}"
    if not declaration.rule(node, *operands):
        return f"does not fit its operands {dict(zip(op.positions, operands))}"
    if op in Group.REDUCE_SCAN and not _is_closed(node.body):
        return "has a combiner that uses a value from outside"
    for check in level.checks:
        if not check(node):
            return f"of {node.src} fails the {level.name} level's check `{check.__name__}`"
    return None


def _is_closed(combiner: Region) -> bool:
    return all(x.src or x.op is Op.CONST or x in combiner.args for x in toposort(combiner.results))


def used_out_of_scope(region: Region, outside: Set[UOp] = frozenset()) -> UOp | None:
    """Return an effect or argument that is used before it stands, or after its region's end."""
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

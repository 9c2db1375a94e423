"""The simplifier: applies constant folding and the other rules to block UOps until none matches."""

from __future__ import annotations

from blockdsl.ir.declaration import PURE
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Rules
from blockdsl.ir.rewrite import rewrite
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Program, UOp
from blockdsl.passes.arithmetic import arithmetic
from blockdsl.passes.control import control
from blockdsl.passes.movement import movement

# Rules on pure nodes only. They know nothing of a lower level's ops, and leave those alone.
algebra = Rules(arithmetic, movement)
simplifications = Rules(algebra, control)


def simplify(program: Program, context: object = None) -> Program:
    """Apply the algebra, and remove the branches, loops and accesses that it makes pointless."""
    return program.with_body(rewrite(program.body, simplifications))


class Simplifier:
    """Applies the algebra to new expressions over a program's nodes, and remakes no effect."""

    def __init__(self) -> None:
        self._done: dict[UOp, UOp] = {}

    def __call__(self, root: UOp) -> UOp:
        def follow(node: UOp) -> tuple[UOp, ...]:
            if node.op.nature is not PURE or node.op is Op.RESULT:
                self._done[node] = node
            return () if node in self._done else node.src

        toposort([root], follow)
        return rewrite(root, algebra, done=self._done)

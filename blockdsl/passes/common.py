"""The passes that every back end but the interpreter starts with."""

from __future__ import annotations

from blockdsl.ir.pattern import Rules
from blockdsl.ir.rewrite import rewrite
from blockdsl.ir.uop import Program
from blockdsl.passes.accumulate import LaunchContext, accumulate_in_dot
from blockdsl.passes.dce import remove_dead_code
from blockdsl.passes.driver import Pass
from blockdsl.passes.induction import induction
from blockdsl.passes.loop_facts import infer_loop_facts
from blockdsl.passes.simplify import simplifications, simplify

_with_induction = Rules(simplifications, induction)


def simplify_loops(program: Program, context: object = None) -> Program:
    """Simplify the program, and put its induction variables in closed form."""
    return program.with_body(rewrite(program.body, _with_induction))


COMMON_PASSES: tuple[Pass[LaunchContext], ...] = (
    Pass(simplify_loops),
    Pass(infer_loop_facts),
    Pass(simplify),  # again: the ranges of counters make masks and signed division vanish
    Pass(remove_dead_code),
    Pass(accumulate_in_dot),  # after dead code has gone: it counts a dot's users
)

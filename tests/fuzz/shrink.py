"""Cuts a failing kernel down, a statement or expression at a time, while it fails the same way.

Each trial is a compilation, so this works on the kernel's tree, where one trial can drop a whole
loop, and not on the hundreds of integers that Hypothesis drew.
"""

import copy
import math
import time

from tests.fuzz.source import Code


def shrink(draft, fails, seconds):
    """A smaller case. `fails(case)` says whether one still shows the fault."""
    draft, deadline = copy.deepcopy(draft), time.process_time() + seconds

    def keeps(container, where, value):
        old, before = container[where], draft.case()
        container[where] = value
        if time.process_time() < deadline and draft.case() != before and fails(draft.case()):
            return True
        container[where] = old
        return False

    def prune(statements):
        for position in reversed(range(len(statements))):
            statement, whole = statements[position], list(statements)
            for inner in ([], statement.body, statement.orelse):
                if keeps(statements, slice(None), whole[:position] + inner + whole[position + 1 :]):
                    break
            else:
                prune(statement.body)
                prune(statement.orelse)

    def simplify(code):
        for position, part in enumerate(code.parts):
            any(keeps(code.parts, position, simpler) for simpler in _simpler(part))
        for inner in (*code.parts, *code.body, *code.orelse):
            simplify(inner)

    last = None
    while last != draft.case() and time.process_time() < deadline:
        last = draft.case()
        prune(draft.statements)
        for statement in draft.statements:
            simplify(statement)
    keeps(vars(draft), "grid", (1,))
    return draft.case()


def _simpler(code):
    def typed(text, *parts):
        return Code(text, list(parts), code.dtype, code.shape, code.tame)

    if code.text.startswith("bl.full"):
        return
    yield typed(f"bl.full({code.shape}, 1, bl.{code.dtype})")
    if not code.parts:
        return
    for part in code.parts:
        if (part.dtype, part.shape) == (code.dtype, code.shape) and part.tame >= code.tame:
            yield part
    counting = f"bl.reshape(bl.arange(0, {math.prod(code.shape)}) * 7 % 5, {code.shape})"
    yield typed(f"{counting}.to(bl.float32).to(bl.{code.dtype})")

"""A memoising trampoline: recursion over a chain of ops of any length, off Python's stack.

    def depth(node):
        return 1 + (yield node.src[0]) if node.src else 0

    Memo(depth)[node]

The function is a generator: it yields each key whose answer it needs, and is sent that answer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from blockdsl.ir.uop import current_graph

Key = TypeVar("Key")
Answer = TypeVar("Answer")
Result = TypeVar("Result")


class Memo(dict[Key, Answer]):
    """A table that runs the generator `solve` to compute each entry when it is first read."""

    def __init__(self, solve: Callable[[Key], Generator[Key, Answer, Answer]]) -> None:
        self._solve = solve

    def __missing__(self, key: Key) -> Answer:
        stack = [(key, self._solve(key))]
        answer: Any = None
        while stack:
            try:
                needed = stack[-1][1].send(answer)
            except StopIteration as finished:
                answer = self[stack.pop()[0]] = finished.value
                continue
            answer = self.get(needed)
            if needed not in self:
                stack.append((needed, self._solve(needed)))
        return self[key]

    def run(self, work: Generator[Key, Answer, Result]) -> Result:
        """Run another generator on this table's answers, and return its result."""
        try:
            needed = next(work)
            while True:
                needed = work.send(self[needed])
        except StopIteration as finished:
            result: Result = finished.value
            return result


def per_graph(solve: Callable[[Key], Generator[Key, Answer, Answer]]) -> Callable[[Key], Answer]:
    """Turn such a generator into a plain function, which is memoised for the current graph."""

    @functools.wraps(solve)
    def answer(key: Key) -> Answer:
        memos = current_graph().memos
        if solve not in memos:
            memos[solve] = Memo(solve)
        found: Answer = memos[solve][key]
        return found

    return answer

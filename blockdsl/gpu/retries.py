"""Compiles a kernel again, with less shared memory, until it fits.

Each try gives up the least that could make up for the bytes in excess:

1. stages, if each loop can keep two slots;
2. registers and barriers (`Context.frugal`);
3. more stages, down to one slot and then to none;
4. TMA, whose stores need a buffer;
5. pipelining through registers, which keeps operands in shared memory together.

The scheduler already drops the stages that could not fit by themselves, so one more try is usual.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from blockdsl.errors import OutOfResources
from blockdsl.gpu.context import Context
from blockdsl.passes.driver import Trace

C = TypeVar("C", bound=Context)
Compiled = TypeVar("Compiled")


class _Savings(NamedTuple):
    pipeline_limit: int | None = None
    frugal: bool = False
    tma: bool = True


def compile_to_fit(
    new_context: Callable[[bool], C], compile: Callable[[C], Compiled], trace: Trace
) -> Compiled:
    """Return what `compile` does for the first context that fits, or raise the last refusal.

    `new_context` takes whether TMA is allowed. Only the last try stays in the `trace`.
    """
    done, tries = len(trace.stages), _tries()
    savings = next(tries)
    while True:
        context = new_context(savings.tma)
        context.pipeline_limit, context.frugal = savings.pipeline_limit, savings.frugal
        try:
            return compile(context)
        except OutOfResources as refusal:
            if context.shared_bytes <= context.chip.shared_bytes:
                raise
            try:
                savings = tries.send(context)
            except StopIteration:
                raise refusal from None
            del trace.stages[done:]


def _tries() -> Generator[_Savings, Context, None]:
    """Yield the savings of each try. It is sent the context that the failed try left."""
    savings = _Savings()
    context = yield savings
    savings, context = yield from _dropping_stages(savings, context, keeps_two=True)
    savings = savings._replace(frugal=True)
    context = yield savings
    savings, context = yield from _dropping_stages(savings, context)
    if context.tensor_maps or context.tma_reads or context.tma_candidates:
        savings = _Savings(frugal=True, tma=False)
        context = yield savings
        savings, context = yield from _dropping_stages(savings, context)
    if context.is_pipelined:
        yield savings._replace(pipeline_limit=0)


def _dropping_stages(
    savings: _Savings, context: Context, keeps_two: bool = False
) -> Generator[_Savings, Context, tuple[_Savings, Context]]:
    """Take the excess from the multibuffers while that helps, and return the last try that did."""
    while context.pipeline_bytes:
        excess = context.shared_bytes - context.chip.shared_bytes
        limit = max(1, context.pipeline_bytes - excess)
        if keeps_two and limit < context.double_buffer_bytes:
            break
        smaller = yield savings._replace(pipeline_limit=limit)
        if smaller.shared_bytes >= context.shared_bytes:
            break
        savings, context = savings._replace(pipeline_limit=limit), smaller
    return savings, context

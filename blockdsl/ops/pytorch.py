"""Registers each `CustomOp` with `torch.library`. This is the one module that imports PyTorch.

`torch.compile` really runs an import that it meets, so the first use may be in a compiled function.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from blockdsl.ops import custom


def operator(name: str) -> Any:
    library, _, function = name.partition("::")
    return getattr(getattr(torch.ops, library), function).default


def records_gradients(*values: Any) -> bool:
    wanted = any(isinstance(x, torch.Tensor) and x.requires_grad for x in values)
    return wanted and bool(torch.is_grad_enabled())


def _evaluate(function: Callable[..., Any], identity: int, *args: Any) -> Any:
    return function(*args)


_evaluate = torch.compiler.assume_constant_result(_evaluate)


def constant(function: Callable[..., Any], name: str, value: Any) -> Any:
    """`function(name, value)`, which `torch.compile` runs once and does not trace.

    Taking `id(value)` makes it compile again for another object.
    """
    return _evaluate(function, id(value), name, value)


def _add_autograd(definition: Any, op: custom.CustomOp, formula: Callable[..., Any]) -> None:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        saved = inputs if op.save is None else op.save(output, *inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in saved))
        ctx.others = [None if isinstance(x, torch.Tensor) else x for x in saved]

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        found: Any = ()
        if any(grad is not None for grad in grads):
            pairs = zip(ctx.saved_tensors, ctx.others)
            found = formula(*grads, *(other if x is None else x for x, other in pairs))
        found = found if isinstance(found, tuple) else (found,)
        padded = (*found, *[None] * len(ctx.needs_input_grad))
        return tuple(x if needed else None for x, needed in zip(padded, ctx.needs_input_grad))

    definition.register_autograd(backward, setup_context=setup_context)


def register_all() -> None:
    while custom.unregistered:
        op = custom.unregistered.pop()
        definition = torch.library.custom_op(
            op.name, op.run, mutates_args=op.mutated, schema=op.signature
        )
        definition.register_fake(op.allocate)
        if op.backward is not None:
            _add_autograd(definition, op, op.backward)


register_all()

"""Registers and calls each `CustomOp` as a PyTorch operator. Only this module imports PyTorch.

`torch.compile` really runs an import that it meets, so the first use may be in a compiled function.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from blockdsl.ops import custom
from blockdsl.private_apis.pytorch import dispatch_keys, is_in_forward_mode, is_profiling


def _plain_keys() -> int:
    """Return the dispatch keys of dense tensors in a thread with no mode, transform or tracer."""
    names = ["BackendSelect", "ADInplaceOrView"]
    for device in "CPU", "CUDA":
        names += [device, f"Autograd{device}", f"Autocast{device}"]
    bits = 0
    for name in names:
        bits |= torch.DispatchKeySet(getattr(torch.DispatchKey, name)).raw_repr()
    return bits


_PLAIN_KEYS = _plain_keys()


def call(op: custom.CustomOp, args: tuple[Any, ...], tensors: dict[str, Any]) -> Any:
    """Call `op` through PyTorch's dispatcher, or directly where the dispatcher has no effect."""
    if is_in_forward_mode():  # PyTorch would silently treat the operator's derivative as zero
        for name, tensor in tensors.items():
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(
                    f"{op.name} has no forward-mode derivative, but `{name}` has a tangent"
                )
    if op.autocast is not None and (device := _autocast_device(args[0])) in op.autocast.devices:
        dtype = torch.float32 if op.autocast.widens else torch.get_autocast_dtype(device)
        args = tuple(
            x.to(dtype) if parameter.name in op.autocast.arguments and _may_cast(x) else x
            for parameter, x in zip(op.parameters, args)
        )
    if torch.compiler.is_compiling() or not (op.self_contained and _is_plain(*tensors.values())):
        library, _, name = op.name.partition("::")
        return getattr(getattr(torch.ops, library), name).default(*args)
    results = op.run(*args)
    for name in op.mutated:
        torch.autograd.graph.increment_version(tensors[name])
    return results


def _autocast_device(x: Any) -> str | None:
    """Return the kind of device that `x` is on, if autocast is enabled there."""
    device = "cpu" if x.is_cpu else "cuda" if x.is_cuda else None
    return device if device is not None and torch.is_autocast_enabled(device) else None


def _may_cast(x: Any) -> bool:
    return x is not None and x.dtype in (torch.float32, torch.float16, torch.bfloat16)


def _is_plain(*tensors: Any) -> bool:
    """Return whether nothing in PyTorch needs to observe or change a call on these tensors."""
    return not (
        dispatch_keys(tensors) & ~_PLAIN_KEYS
        or records_gradients(*tensors)
        or torch.overrides.has_torch_function(tensors)
        or is_profiling()
    )


def records_gradients(*values: Any) -> bool:
    """Return whether autograd would record a call on these values."""
    for value in values:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            return bool(torch.is_grad_enabled())
    return False


def _evaluate(function: Callable[..., Any], identity: int, *args: Any) -> Any:
    return function(*args)


_evaluate = torch.compiler.assume_constant_result(_evaluate)


def constant(function: Callable[..., Any], name: str, value: Any) -> Any:
    """Return `function(name, value)`, which `torch.compile` runs once and treats as a constant.

    Passing `id(value)` makes it recompile for another object.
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
        if given := [grad for grad in grads if grad is not None]:
            pairs = zip(ctx.saved_tensors, ctx.others)
            # The library's gradients keep the types that the forward pass had.
            device = _autocast_device(given[0]) if op.self_contained else None
            with torch.autocast(device, enabled=False) if device else contextlib.nullcontext():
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

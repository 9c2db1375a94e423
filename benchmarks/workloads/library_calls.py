"""Calls of Liger-Kernel and fla-core as installed, forwards and backwards, at production shapes.

Their tensors are never filled, since `python -m benchmarks static` only compiles their launches.
"""

import pkgutil
from typing import Any

TOKENS, HIDDEN, HEADS, HEAD = 2048, 4096, 16, 128


def _leaf(*shape: int, dtype: str = "bfloat16", grad: bool = True) -> Any:
    import torch

    return torch.empty(shape, dtype=getattr(torch, dtype), requires_grad=grad)


def _rows(count: int) -> list[Any]:
    return [_leaf(TOKENS, HIDDEN) for _ in range(count)]


def _gated() -> list[Any]:
    return [_leaf(256, 14336) for _ in range(2)]


def _rotary() -> list[Any]:
    return [_leaf(1, 32, 512, 128), _leaf(1, 8, 512, 128), *_leaf(2, 1, 512, 128, grad=False)]


def _logits() -> list[Any]:
    return [_leaf(256, 128256), _leaf(256, dtype="int64", grad=False).zero_(), None]


def _heads(count: int) -> list[Any]:
    return [_leaf(1, TOKENS, HEADS, HEAD) for _ in range(count)]


def _per_head(dtype: str = "bfloat16") -> Any:
    return _leaf(1, TOKENS, HEADS, dtype=dtype)


def _liger(module: str, name: str) -> str:
    return f"liger_kernel.ops.{module}:Liger{name}Function.apply"


# For each name, the function's path and what makes its arguments.
CALLS = {
    "liger_rms_norm": (_liger("rms_norm", "RMSNorm"), lambda: (*_rows(1), _leaf(HIDDEN), 1e-6)),
    "liger_layer_norm": (
        _liger("layer_norm", "LayerNorm"),
        lambda: (*_rows(1), _leaf(HIDDEN), _leaf(HIDDEN), 1e-6),
    ),
    "liger_add_rms_norm": (
        _liger("fused_add_rms_norm", "FusedAddRMSNorm"),
        lambda: (*_rows(2), _leaf(HIDDEN), 1e-6),
    ),
    "liger_swiglu": (_liger("swiglu", "SiLUMul"), _gated),
    "liger_geglu": (_liger("geglu", "GELUMul"), _gated),
    "liger_rope": (_liger("rope", "Rope"), _rotary),
    "liger_cross_entropy": (_liger("cross_entropy", "CrossEntropy"), _logits),
    "fla_gla": ("fla.ops.gla:chunk_gla", lambda: _heads(4)),
    "fla_delta": ("fla.ops.delta_rule:chunk_delta_rule", lambda: (*_heads(3), _per_head())),
    "fla_gated_delta": (
        "fla.ops.gated_delta_rule:chunk_gated_delta_rule",
        lambda: (*_heads(3), _per_head("float32"), _per_head()),
    ),
}


def call(name: str) -> None:
    import torch

    path, arguments = CALLS[name]
    outputs = pkgutil.resolve_name(path)(*arguments())
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    outputs = [x for x in outputs if x is not None and x.requires_grad]
    torch.autograd.backward(outputs, [torch.empty_like(x) for x in outputs])

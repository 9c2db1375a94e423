"""Liger-Kernel and fla-core at small sizes, with each launch handed to a function of ours."""

import dataclasses
import pkgutil

import torch

from benchmarks import interception, triton_build
from blockdsl.backends.target import target_named
from tests.peers.sim.launches import Launch

TOKENS, HEAD, ROWS, HIDDEN = 192, 64, 4, 2048


def _leaf(*shape, dtype=torch.bfloat16, convert=lambda x: x):
    return convert(torch.randn(shape)).to(dtype).requires_grad_()


def _heads(count):
    return [_leaf(1, TOKENS, 1, HEAD, convert=lambda x: x / 8) for _ in range(count)]


def _decay(*shape):
    return _leaf(1, TOKENS, 1, *shape, dtype=torch.float32, convert=lambda x: -x.abs() / 8)


def _rate():
    return _leaf(1, TOKENS, 1, convert=torch.sigmoid)


def _rows(count):
    return [_leaf(ROWS, HIDDEN) for _ in range(count)]


def _liger(module, name):
    return f"liger_kernel.ops.{module}:Liger{name}Function.apply"


CALLS = {
    _liger("rms_norm", "RMSNorm"): lambda: (*_rows(1), _leaf(HIDDEN), 1e-6),
    _liger("layer_norm", "LayerNorm"): lambda: (*_rows(1), _leaf(HIDDEN), _leaf(HIDDEN), 1e-6),
    _liger("fused_add_rms_norm", "FusedAddRMSNorm"): lambda: (*_rows(2), _leaf(HIDDEN), 1e-6),
    _liger("group_norm", "GroupNorm"): lambda: (_leaf(1, 4, 512), _leaf(4), _leaf(4), 4, 2, 1e-6),
    _liger("softmax", "Softmax"): lambda: _rows(1),
    _liger("cross_entropy", "CrossEntropy"): lambda: (*_rows(1), torch.arange(ROWS), None),
    "fla.ops.gla:chunk_gla": lambda: (*_heads(3), _decay(HEAD)),
    "fla.ops.delta_rule:chunk_delta_rule": lambda: (*_heads(3), _rate()),
    "fla.ops.gated_delta_rule:chunk_gated_delta_rule": lambda: (*_heads(3), _decay(), _rate()),
}


def call(path):
    """Run one function of `CALLS` forwards and backwards. Return its outputs and gradients."""
    torch.manual_seed(0)
    inputs = CALLS[path]()
    outputs = pkgutil.resolve_name(path)(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    outputs = [x for x in outputs if x is not None and x.requires_grad]
    torch.autograd.backward(outputs, [torch.randn_like(x) for x in outputs])
    return [*outputs, *(x.grad for x in inputs if torch.is_tensor(x) and x.requires_grad)]


def intercept(target, run):
    """From now on, in this process, Triton's launches go to `run(name, launch)`."""

    def launched(kernel, *args, grid, warmup=False, **kwargs):
        sizes = grid(dict(zip(kernel.arg_names, args)) | kwargs) if callable(grid) else grid
        # With fusion, the lanes of a reduction can round apart, and then store to one address.
        options = kwargs | {"enable_fp_fusion": False}
        options["num_warps"] = min(options.get("num_warps", 4), 16)
        built = triton_build.build(kernel, args, options, target)
        built.args = list(map(interception.as_array, built.args))
        run(kernel.fn.__name__, Launch(built, target, tuple(sizes)))

    interception.intercept(launched)
    small = dataclasses.replace(target_named(target).chip, multiprocessors=2, shared_bytes=64 << 10)
    interception.pretend_device(small, target)

"""Liger-Kernel and fla-core at small sizes, with each launch handed to a function of ours."""

import pkgutil
import types

import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)
import numpy as np
import torch
import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from benchmarks import triton_build
from tests.peers.sim.launches import Launch

PREFERRED = {"num_warps": 4, "num_stages": 3, "BK": 64, "BV": 64}  # among autotuning configs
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


def _as_array(value):
    """A tensor becomes a view of its whole storage."""
    if not torch.is_tensor(value):
        return value
    storage = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
    dtype, size = str(value.dtype).removeprefix("torch."), value.element_size()
    strides = [step * size for step in value.stride()]
    return np.ndarray(value.shape, dtype, storage, value.storage_offset() * size, strides)


def _pretend_device(target):
    gpu = triton_build.gpu_target(target)
    limits = {"max_shared_mem": 64 << 10, "multiprocessor_count": 2}
    driver = types.SimpleNamespace(
        get_current_target=lambda: gpu,
        get_current_device=lambda: 0,
        get_active_torch_device=lambda: torch.device("cpu"),
        get_device_properties=lambda device=None: limits,
        get_benchmarker=lambda: None,
    )
    driver.utils = driver
    triton.runtime.driver.set_active(driver)
    capability = divmod(gpu.arch if gpu.backend == "cuda" else 94, 10)
    torch.cuda.get_device_capability = lambda device=None: capability
    torch.cuda.get_device_name = lambda device=None: target
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties = lambda device=None: types.SimpleNamespace(
        multi_processor_count=2, shared_memory_per_block=limits["max_shared_mem"]
    )
    # fla-core looks this up by a tensor's device index, which is None on the CPU.
    hardware = pkgutil.resolve_name("fla.utils.hardware")
    hardware.get_all_max_shared_mem = lambda: dict.fromkeys((0, None), limits["max_shared_mem"])


def intercept(target, run):
    """From now on, in this process, Triton's launches go to `run(name, launch)`."""
    tune = Autotuner.run

    def untuned(tuner, *args, **kwargs):
        def distance(config):
            given = config.all_kwargs()
            return sum(abs(given.get(key, want) / want - 1) for key, want in PREFERRED.items())

        tuner.nargs = dict(zip(tuner.arg_names, args))
        tuner.configs = [min(tuner.prune_configs(kwargs), key=distance)]
        return tune(tuner, *args, **kwargs)

    def launched(kernel, *args, grid, warmup=False, **kwargs):
        sizes = grid(dict(zip(kernel.arg_names, args)) | kwargs) if callable(grid) else grid
        # With fusion, the lanes of a reduction can round apart, and then store to one address.
        options = kwargs | {"enable_fp_fusion": False}
        options["num_warps"] = min(options.get("num_warps", 4), 16)
        built = triton_build.build(kernel, args, options, target)
        built.args = list(map(_as_array, built.args))
        run(kernel.fn.__name__, Launch(built, target, tuple(sizes)))

    Autotuner.run, JITFunction.run = untuned, launched
    _pretend_device(target)

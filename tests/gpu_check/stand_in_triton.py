"""A driver for Triton, which then compiles for an H100 as usual and launches in the simulator."""

import re
import types
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from blockdsl import sim
from blockdsl.backends.nvidia.chips import SM_90
from tests.gpu_check.stand_in_torch import host_pointer

SCRATCH_POINTERS = [0, 0]  # they follow a kernel's own parameters


def launcher(source, metadata):
    kinds = list(source.signature.values())
    ptx = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")).read_text()
    # Triton 3.6 has no proxy fence between cp.async and wgmma, and the simulator insists on one.
    ptx = re.sub(r"cp\.async\.wait_group\s+\d+;", r"\g<0> fence.proxy.async;", ptx)
    shape = {"threads": 32 * metadata.num_warps, "shared_bytes": metadata.shared}

    def launch(x, y, z, *rest):
        given = [arg for arg, kind in zip(rest[-len(kinds) :], kinds) if kind != "constexpr"]
        args = [host_pointer(arg.data_ptr()) if torch.is_tensor(arg) else arg for arg in given]
        sim.run_ptx(ptx, args + SCRATCH_POINTERS, grid=(x, y, z), **shape)

    return launch


def install():
    utils = types.SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": SM_90.shared_bytes},
        load_binary=lambda *args: ("module", "function", 0, 0, SM_90.max_threads),
    )
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", SM_90.arch, SM_90.wave_size),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=launcher,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)

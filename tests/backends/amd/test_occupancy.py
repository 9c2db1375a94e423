"""LLVM keeps to the registers that `waves_per_eu` and `maxnreg` allow."""

import re

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.amd import CHIPS, link
from blockdsl.backends.amd.occupancy import with_one_more_program
from blockdsl.ir.dtypes import fp8e4nv, fp16, fp64
from blockdsl.sim import run_amdgpu
from tests.backends.amd import kernels


@blockdsl.kernel
def hoard(x, SIZE: bl.constexpr):
    at = x + bl.arange(0, SIZE)
    block = bl.load(at)
    bl.debug_barrier()
    bl.store(at, block)


def registers(target, **options):
    size = 128 * (64 if target == "gfx942" else 32)
    built = hoard.compile(np.zeros(size, np.float32), size, target=target, num_warps=1, **options)
    return int(re.search(r"\.vgpr_count:\s+(\d+)", built.asm["amdgcn"])[1])


@pytest.mark.parametrize(
    "target, options, most",
    [
        ("gfx942", {"waves_per_eu": 4}, 128),
        ("gfx942", {"waves_per_eu": 99}, 64),
        ("gfx942", {"maxnreg": 104}, 104),
        ("gfx942", {"maxnreg": 8, "waves_per_eu": 2}, 64),
        ("gfx1100", {"waves_per_eu": 16}, 96),
        ("gfx1100", {"maxnreg": 104}, 104),
    ],
)
def test_a_limit_is_kept(target, options, most):
    assert most - 8 < registers(target, **options) <= most


def test_no_limit_is_the_default():
    assert registers("gfx942") > 128


@blockdsl.kernel
def ratio(x, repeats, SIZE: bl.constexpr):
    at = x + bl.arange(0, SIZE)
    for _ in range(repeats):
        a, b = bl.load(at).to(bl.float32), bl.load(at + SIZE).to(bl.float32)
        bl.store(at, a * b / (a * a + b))


def test_a_kernel_that_is_reordered_for_its_registers_computes_the_same():
    x, y = np.tile(np.linspace(1, 3, 1024, dtype=np.float16), (2, 1))
    llir = ratio.compile(x, 2, 512, target="gfx942").binary.llir
    bounded = with_one_more_program(llir, CHIPS["gfx942"], 70, 0)
    assert bounded.count("\n") == llir.rstrip().count("\n") and "waves-per-eu" in bounded
    for text, array in ((llir, x), (bounded, y)):
        run_amdgpu(text, [array, 2], target="gfx942", grid=1, threads=256)
    assert x[0] != 1 and (x == y).all()


def test_a_few_registers_are_given_up_for_one_more_program():
    x = np.zeros(65536, np.float16)
    binary = ratio.compile(x, 1, 32768, target="gfx942", num_warps=16).binary
    free = link.machine_for("gfx942").assembly(link.optimized(binary.llir, "gfx942"))
    text = link.assembly(binary.llir, "gfx942")
    code = link.generated(link.machine_for("gfx942").object_code, binary.llir, "gfx942", 0)
    assert link._metadata(free, "vgpr_count") > 64 >= link._metadata(text, "vgpr_count")
    assert link._metadata(code, "vgpr_count") == link._metadata(text, "vgpr_count")
    assert link._metadata(text, "vgpr_spill_count") == 0
    assert link.assembly(binary.llir, "gfx942", shared_bytes=40 << 10) == free


@pytest.mark.parametrize(
    "target, dtype", [("gfx950", fp8e4nv), ("gfx942", fp64), ("gfx1100", fp16)]
)
def test_the_widest_matrix_instructions_fit_the_lowest_limit(target, dtype):
    a = np.zeros((64, 64), kernels.numpy_type(dtype))
    out = np.zeros((64, 64), np.float64 if dtype is fp64 else np.float32)
    built = kernels.dot.compile(a, a, out, 64, 64, 64, "ieee", target=target, maxnreg=1)
    assert re.search("v_mfma|v_wmma", text := built.asm["amdgcn"])
    assert link._metadata(text, "vgpr_count") <= 64

"""Triton's code is right on hardware, so it must be right in the simulator; broken, it faults."""

import functools
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import triton.language as tl

from benchmarks import triton_build
from blockdsl import KernelFault
from blockdsl.sim import run_amdgpu

SMALL = triton_build.workloads().SMALL
KERNELS = triton_build.load_kernels(Path(__file__).with_name("dot_kernels.py"))
NUMPY = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
    "float64": np.float64,
    "int8": np.int8,
    "float8e4nv": ml_dtypes.float8_e4m3fn,
    "float8e5": ml_dtypes.float8_e5m2,
    "float8e4b8": ml_dtypes.float8_e4m3fnuz,
    "float8e5b16": ml_dtypes.float8_e5m2fnuz,
}


def run(built, target, grid=1, llir=None):
    return run_amdgpu(
        llir or built.asm["llir"],
        [*built.args, None, None],
        target=target,
        grid=grid,
        threads=built.threads,
        shared_bytes=built.shared_bytes,
    )


def run_workload(name, target, damage=lambda llir: llir, **options):
    case = SMALL[name]()
    built = triton_build.build(case.kernel, case.args, case.meta | options, target)
    run(built, target, case.grid, damage(built.asm["llir"]))
    case.check()


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("name", SMALL)
def test_workloads(name, target):
    run_workload(name, target)


@pytest.mark.parametrize("target", ["gfx90a", "gfx950", "gfx1201"])
@pytest.mark.parametrize("name", ["softmax", "cumsum", "attention-causal-f16"])
def test_workloads_on_other_generations(name, target):
    run_workload(name, target, num_stages=1)  # with more, gfx950 loads straight into LDS


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("name", ["softmax", "transpose", "matmul-f16"])
@pytest.mark.parametrize("removed", [r"call void @llvm.amdgcn.s.barrier", "release", "acquire"])
def test_without_barriers_or_their_fences_there_is_a_race(name, target, removed):
    def damage(llir):
        return re.sub(rf"(?m)^  .*{removed}.*$", "", llir)

    with pytest.raises(KernelFault, match="shared-memory race"):
        run_workload(name, target, damage)


def mfma_cases(target, a, b, instruction, elements):
    """The 16 x 16 and 32 x 32 forms of an instruction whose `a` has that many elements."""
    shapes = [(size, elements // size) for size in (16, 32)]
    return [(target, a, b, m, k, instruction.format(f"{m}x{m}x{k}")) for m, k in shapes]


DOTS = [
    *mfma_cases("gfx90a", "bfloat16", "bfloat16", "mfma.f32.{}bf16.1k", 256),
    *mfma_cases("gfx90a", "int8", "int8", "mfma.i32.{}i8", 256),
    *mfma_cases("gfx942", "float16", "float16", "mfma.f32.{}f16", 256),
    *mfma_cases("gfx942", "float32", "float32", "mfma.f32.{}f32", 64),
    *mfma_cases("gfx942", "int8", "int8", "mfma.i32.{}.i8", 512),
    *mfma_cases("gfx942", "float8e4b8", "float8e5b16", "mfma.f32.{}.bf8.fp8", 512),
    ("gfx942", "float64", "float64", 16, 4, "mfma.f64.16x16x4f64"),
    *mfma_cases("gfx950", "float16", "float16", "mfma.f32.{}.f16", 512),
    *mfma_cases("gfx950", "bfloat16", "bfloat16", "mfma.f32.{}.bf16", 512),
    *mfma_cases("gfx950", "int8", "int8", "mfma.i32.{}.i8", 1024),
    *mfma_cases("gfx950", "float8e4nv", "float8e5", "mfma.f32.{}.bf8.fp8", 512),
    *mfma_cases("gfx950", "float8e4nv", "float8e5", "mfma.scale.f32.{}.f8f6f4", 2048),
    ("gfx1100", "bfloat16", "bfloat16", 16, 16, "wmma.f32.16x16x16.bf16"),
    ("gfx1100", "int8", "int8", 16, 16, "wmma.i32.16x16x16.iu8"),
    ("gfx1201", "bfloat16", "bfloat16", 16, 16, "wmma.f32.16x16x16.bf16"),
    ("gfx1201", "int8", "int8", 16, 16, "wmma.i32.16x16x16.iu8"),
    ("gfx1201", "float8e4nv", "float8e5", 16, 16, "wmma.f32.16x16x16.bf8.fp8"),
]


@pytest.mark.parametrize(("target", "a_type", "b_type", "size", "k", "instruction"), DOTS)
def test_matrix_instructions(target, a_type, b_type, size, k, instruction):
    draw, k = functools.partial(np.random.default_rng(0).integers, -4, 5), max(k, 16)
    a, b = draw((size, k)), draw((k, size))
    out = np.zeros((size, size), {"int8": "i4", "float64": "f8"}.get(a_type, "f4"))
    args = [a.astype(NUMPY[a_type]).view("u1"), b.astype(NUMPY[b_type]).view("u1"), out]
    meta = {"A": getattr(tl, a_type), "B": getattr(tl, b_type), "SIZE": size, "K": k}
    built = triton_build.build(KERNELS.dot, args, {**meta, "num_warps": 1}, target)
    assert f"@llvm.amdgcn.{instruction}" in built.asm["llir"]
    run(built, target)
    np.testing.assert_array_equal(out, a @ b)


@pytest.mark.parametrize("kind", ["float8e4b8", "float8e5b16"])
def test_fp8_conversions(kind):
    rng, largest = np.random.default_rng(0), float(ml_dtypes.finfo(NUMPY[kind]).max)
    x = (rng.standard_normal(256) * 2.0 ** rng.integers(-20, 18, 256)).astype("f4")
    codes, back = np.zeros(256, "u1"), np.zeros(256, "f4")
    meta = {"KIND": getattr(tl, kind), "num_warps": 1}
    built = triton_build.build(KERNELS.through_fp8, [x, codes, back], meta, "gfx942")
    assert "@llvm.amdgcn.cvt.pk.f32." in built.asm["llir"]
    run(built, "gfx942")
    np.testing.assert_array_equal(codes, x.clip(-largest, largest).astype(NUMPY[kind]).view("u1"))
    np.testing.assert_array_equal(back, np.arange(256, dtype="u1").view(NUMPY[kind]).astype("f4"))

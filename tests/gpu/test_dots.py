"""`dot` is exact on small integers for every dtype, tile, order in memory and launch option."""

import random
import re

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.gpu.products import DTYPES, multiply, small_integers, sweep


@pytest.mark.parametrize("seed", range(48))
def test_a_seeded_sweep(seed):
    target = ["sm_80", "sm_90a", "sm_75", "sm_90a", "sm_100a", "sm_89"][seed % 6]
    arguments = sweep(random.Random(seed))
    if arguments["dtype"] == "fp64" or target == "sm_75":  # to fit in shared memory
        arguments.update(num_stages=2, tile=tuple(min(size, 32) for size in arguments["tile"]))
    multiply(target, **arguments)


@pytest.mark.parametrize(
    "target, dtype, instruction",
    [
        ("sm_75", "fp16", "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"),
        ("sm_75", "i8", "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32"),
        ("sm_80", "fp16", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"),
        ("sm_80", "bf16", "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"),
        ("sm_80", "fp32", "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"),
        ("sm_80", "fp64", "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64"),
        ("sm_80", "u8", "mma.sync.aligned.m16n8k32.row.col.s32.u8.u8.s32"),
        ("sm_80", "fp8e5", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"),
        ("sm_89", "fp8e4nv", "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"),
        ("sm_90a", "bf16", "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16"),
        ("sm_90a", "fp32", "wgmma.mma_async.sync.aligned.m64n32k8.f32.tf32.tf32"),
        ("sm_90a", "i8", "wgmma.mma_async.sync.aligned.m64n32k32.s32.s8.s8"),
        ("sm_90a", "fp8e5", "wgmma.mma_async.sync.aligned.m64n32k32.f32.e5m2.e5m2"),
    ],
)
def test_each_type_has_its_tensor_core_instruction(target, dtype, instruction):
    assert instruction in multiply(target, dtype, (64, 32, 32), turned="b").asm["ptx"]


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("turned", ["", "a", "b", "ab"])
def test_a_transposed_operand_takes_no_extra_pass(target, turned):
    ptx = multiply(target, "fp16", (64, 64, 64), turned=turned).asm["ptx"]
    last_product = ptx.rindex("mma")
    assert "st.shared" not in ptx[:last_product] and "stmatrix" not in ptx[:last_product]


def test_ieee_keeps_off_tf32():
    ptx = multiply("sm_80", "fp32", (32, 32, 16), precision="ieee").asm["ptx"]
    assert "tf32" not in ptx and "fma.rn.f32" in ptx


@blockdsl.kernel
def chain(a, b, c, out, BATCH: bl.constexpr, N: bl.constexpr, PRECISION: bl.constexpr):
    at = bl.arange(0, N)[:, None] * N + bl.arange(0, N)[None, :]
    if BATCH:
        at = bl.arange(0, BATCH)[:, None, None] * N * N + at[None]
    first = bl.dot(bl.load(a + at), bl.load(b + at), input_precision=PRECISION)
    second = bl.dot(first.to(c.dtype.element_ty), bl.load(c + at), input_precision=PRECISION)
    bl.store(out + at, second)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", ["fp16", "fp32", "i8"])
@pytest.mark.parametrize("batch, size", [(0, 64), (2, 16), (8, 4)])
def test_one_product_into_the_next(target, dtype, batch, size):
    shape = (batch, size, size)[not batch :]
    a, b, c = (np.sign(small_integers(shape, np.int8, i)).astype(DTYPES[dtype]) for i in range(3))
    out = np.zeros(shape, np.float32)
    with blockdsl.use_backend(f"sim:{target}"):
        built = chain[1](a, b, c, out, batch, size, "tf32")
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float) @ c.astype(float))
    if target == "sm_80" and not batch:  # the first result is an operand where it lies
        assert "shfl.sync" not in built.asm["ptx"]


@blockdsl.kernel
def from_the_left(a, out, count):
    """Each product is the right operand of the next."""
    at = bl.arange(0, 64)[:, None] * 64 + bl.arange(0, 64)[None, :]
    state = bl.load(a + at).to(bl.float32)
    for i in range(count):
        state = bl.dot(bl.load(a + i * 4096 + at), (state % 2).to(bl.float16))
    bl.store(out + at, state)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_product_is_transposed_to_stay_in_registers_as_a_right_operand(target):
    a, out = small_integers((3, 64, 64), np.float16), np.zeros((64, 64), np.float32)
    with blockdsl.use_backend(f"sim:{target}"):
        built = from_the_left[1](a, out, 3)
    state = a[0].astype(float)
    for each in a:
        state = each @ np.fmod(state, 2)
    np.testing.assert_array_equal(out, state)
    assert re.search(r"dot\[.*transposed", built.asm["uops_layouts"])


def test_a_dot_with_few_rows_fills_its_instructions():
    ptx = multiply("sm_80", "fp16", (8, 64, 16), num_warps=1).asm["ptx"]
    assert ptx.count("mma.sync") == 64 // 16


def test_a_row_major_tf32_operand_is_loaded_as_vectors():
    ptx = multiply("sm_80", "fp32", (64, 64, 16)).asm["ptx"]
    assert "ld.shared.v4" in ptx and "ld.shared.b32" not in ptx


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize(
    "precision, error, instruction",
    [("tf32x3", 2e-5, "[tx]f32"), ("bf16x3", 4e-4, "bf16"), ("bf16x6", 2e-5, "bf16")],
)
def test_split_operands_are_nearly_fp32(target, precision, error, instruction):
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64)).astype(np.float32)
    out = np.zeros((64, 64), np.float32)
    with blockdsl.use_backend(f"sim:{target}"):
        built = chain[1](np.eye(64, dtype="f"), a, b, out, 0, 64, precision)
    assert np.abs(out - a.astype(float) @ b).max() < error  # tf32 alone is off by 2e-2
    used = re.findall(r"(?:mma\.sync|mma_async|mfma)\S*", built.asm.get("ptx") or built.asm["llir"])
    assert used and all(re.search(instruction, each) for each in used)


@pytest.mark.parametrize("precision", ["tf32x3", "bf16x3", "bf16x6"])
def test_pipelined_operands_are_split_after_they_are_loaded(precision):
    ptx = multiply("sm_80", "fp32", (32, 32, 16), precision=precision).asm["ptx"]
    assert "cp.async" in ptx and "st.shared" not in ptx[: ptx.rindex("mma")]

"""The short forms of casts to bf16 and fp16: their values, and the work that they leave out."""

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.ir.ops import Op
from tests.backends.cpu.stages import after, arrays, nodes

bf16 = ml_dtypes.bfloat16


@blockdsl.kernel
def converted(x, narrow, wide, MASK: bl.constexpr, LOW: bl.constexpr):
    i = bl.program_id(0) * 64 + bl.arange(0, 64)
    value = ((bl.load(x + i) & MASK) + LOW).to(narrow.dtype.element_ty)
    bl.store(narrow + i, value)
    bl.store(wide + i, value.to(bl.float32))


@pytest.mark.parametrize(
    "source, target, mask, low",
    [
        ("int32", bf16, 511, -256),
        ("int32", bf16, 511, -254),  # 257 is the first that bf16 lacks
        ("int64", bf16, 2**25 - 1, -(2**24)),
        ("int32", bf16, -1, 0),
        ("uint32", bf16, 2**32 - 1, 0),
        ("int32", "float16", 4095, -2046),
    ],
)
def test_an_integer_is_rounded_once(agree, source, target, mask, low):
    ties = [
        (code << shift) + off
        for code in (257, 259, 511)
        for shift in range(24)
        for off in (-1, 0, 1)
    ]
    x = np.resize([*ties, *(-n for n in ties), *range(4096), 2**31 - 1, -(2**31)], 4544).astype(
        source
    )
    agree(converted, (71,), x, np.zeros(4544, target), np.zeros(4544, "float32"), mask, low)


def test_a_small_integer_reaches_bf16_with_no_rounding():
    x, narrow, wide = *arrays(1, "int32"), *arrays(1, bf16), *arrays(1)
    program = after("legalize", converted, x, narrow, wide, 15, -8, bounds_check=False)
    assert not nodes(program, Op.WHERE) and len(nodes(program, Op.SHR)) == 1


@blockdsl.kernel
def chained(x, y, z, out):
    i = bl.program_id(0) * 64 + bl.arange(0, 64)
    a, b, c = bl.load(x + i), bl.load(y + i), bl.load(z + i).to(bl.bfloat16)
    bl.store(out + i, (a * b - c).to(bl.float32))


def test_bf16_arithmetic_rounds_each_step_and_keeps_every_nan(agree):
    random = np.random.default_rng(0)
    x, y = random.integers(1 << 16, size=(2, 4096), dtype="uint16")
    z = random.integers(1 << 32, size=4096, dtype="uint32")
    x[:4], y[:4], z[4:7] = (0x7FFF, 0xFFFF, 0x7F81, 0x7F80), 0, (2**31 - 1, 2**32 - 1, 0x7F800001)
    agree(chained, (64,), x.view(bf16), y.view(bf16), z.view("float32"), np.zeros(4096, "float32"))


def test_only_a_cast_of_unknown_bits_tests_for_nan():
    program = after("legalize", chained, *arrays(2, bf16), *arrays(2), bounds_check=False)
    assert len(nodes(program, Op.WHERE)) == 1


@blockdsl.kernel
def dequantize(codes, scales, out):
    """Multiply two scales by every code. Each weight is the only term of its sum."""
    batch, i = bl.arange(0, 2)[:, None, None], bl.arange(0, 256)[None, None, :]
    scale = bl.load(scales + bl.program_id(0) * 2 + batch)
    weights = bl.load(codes + batch * 256 + i).to(scale.dtype) * scale
    ones = bl.full((2, 1, 1), 1, scale.dtype)
    bl.store(out + (bl.program_id(0) * 2 + batch) * 256 + i, bl.dot(ones, weights))


@pytest.mark.parametrize("narrow, integer", [(bf16, "int8"), ("float16", "uint8")])
def test_every_code_times_any_scale_is_rounded_rightly_in_a_thin_dot(narrow, integer):
    scales = np.arange(1 << 16, dtype="uint16").reshape(-1, 2)[::21].ravel().view(narrow)
    codes, out = np.arange(512).astype(integer), np.zeros((len(scales), 256), "float32")
    dequantize[(len(scales) // 2,)](codes, scales, out)
    with np.errstate(all="ignore"):
        wanted = (scales.astype("float32")[:, None] * codes[:256]).astype(narrow)
    np.testing.assert_array_equal(out, wanted.astype("float32"))
    (product,) = nodes(after("lower_dots", dequantize, codes, scales, out), CpuOp.STREAMED)
    assert product.operand("b").op is CpuOp.GUARDED


@blockdsl.kernel
def centred(x, out, MASK: bl.constexpr, ZERO: bl.constexpr):
    i = bl.arange(0, 64)
    field = (bl.load(x + i) & MASK).to(bl.float32)
    for place, value in enumerate((field - ZERO, ZERO + field, ZERO - field)):
        bl.store(out + place * 64 + i, value)


@pytest.mark.parametrize("mask", [15, 2**23 - 1, 2**23, -16])
@pytest.mark.parametrize("zero", [8.0, 0.3, 2.0**23 - 1, 2.0**24 + 2])
def test_a_bit_field_and_a_constant_are_added_exactly(agree, mask, zero):
    x = np.resize([*range(-17, 18), 2**23 - 1, 2**23, 2**23 + 1, 2**31 - 1], 64).astype("int32")
    agree(centred, (1,), x, np.zeros(192, "float32"), mask, zero)


def test_a_bit_field_less_a_constant_needs_no_conversion():
    @blockdsl.kernel
    def weights(x, out):
        i = bl.arange(0, 64)
        bl.store(out + i, (bl.load(x + i) & 15).to(bl.float32) - 8)

    program = after("legalize", weights, *arrays(1, "int32"), *arrays(1), bounds_check=False)
    assert not [cast for cast in nodes(program, Op.CAST) if cast.dtype is bl.float32]

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.backends.amd import kernels

IN_HARDWARE = {
    "gfx942": ["fp8e4b8", "fp8e5b16"],
    "gfx950": ["fp8e4nv", "fp8e5"],
    "gfx1201": ["fp8e4nv", "fp8e5"],
    "gfx1100": [],
}


@pytest.mark.parametrize("kind", ["fp8e4nv", "fp8e5", "fp8e4b8", "fp8e5b16"])
@pytest.mark.parametrize("target", IN_HARDWARE)
def test_fp8_saturates_and_uses_the_hardware_for_its_own_kinds(target, kind):
    dtype, options = kernels.NARROW_FLOATS[kind], {"BLOCK": 256, "num_warps": 1}
    codes, values = np.arange(256, dtype="u1").view(dtype), np.zeros(256, "f4")
    widening = kernels.launch(target, kernels.convert, codes, values, **options)
    assert_array_equal(values, codes.astype("f4"))
    largest, narrow = float(ml_dtypes.finfo(dtype).max), np.zeros(256, dtype)
    for factor in np.float32([1, 1.0625, 1.125, 3, 2**-10, np.inf]):
        with np.errstate(invalid="ignore"):
            x = values * factor
        narrowing = kernels.launch(target, kernels.convert, x, narrow, **options)
        assert_array_equal(
            narrow.astype("f4"), x.clip(-largest, largest).astype(dtype).astype("f4")
        )
    for asm in (widening, narrowing):
        assert bool(re.search(r"v_cvt_pk_\w*(fp8|bf8)", asm["amdgcn"])) == (
            kind in IN_HARDWARE[target]
        )


@pytest.mark.parametrize("block", [1, 64, 128])
def test_fewer_fp8_values_than_fill_a_word(block):
    x = np.arange(block, dtype="f2") % 8
    narrow, back = np.zeros(block, ml_dtypes.float8_e4m3fnuz), np.zeros(block, "f8")
    kernels.launch("gfx942", kernels.convert, x, narrow, block, num_warps=1)
    kernels.launch("gfx942", kernels.convert, narrow, back, block, num_warps=1)
    assert_array_equal(back, x)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_bf16_rounds_to_nearest_even(target):
    x = (np.arange(256, dtype="u4") * 0x4000 + 0x3F800000).view("f4")
    out = np.zeros(256, ml_dtypes.bfloat16)
    asm = kernels.launch(target, kernels.convert, x, out, 256, num_warps=1)
    assert_array_equal(out.view("u2"), x.astype(out.dtype).view("u2"))
    assert ("v_cvt_pk_bf16_f32" in asm["amdgcn"]) == (target == "gfx950")

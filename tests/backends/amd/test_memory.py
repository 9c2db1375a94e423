import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import blockdsl
import blockdsl.language as bl
from tests.backends.amd import kernels


@pytest.mark.parametrize(("target", "wide"), [("gfx942", "dwordx4"), ("gfx1100", "b128")])
def test_masked_accesses_are_wide_and_have_no_branch(target, wide):
    x, out = np.arange(4000, dtype="f4"), np.zeros(4000, "f4")
    text = kernels.launch(target, kernels.copy, x, out, 4000, 0, 4096)["amdgcn"]
    assert_array_equal(out, x)
    assert f"buffer_load_{wide}" in text and f"buffer_store_{wide}" in text
    assert "s_cbranch" not in text and "saveexec" not in text


def test_a_view_reaches_back_into_its_allocation():
    x, out = np.arange(1000, dtype="i2"), np.zeros(300, "i2")
    asm = kernels.launch("gfx942", kernels.copy, x[900:], out, 300, -900, 512)
    assert_array_equal(out, x[:300])
    assert "buffer.load" in asm["llir"]


def test_an_allocation_over_2_gib_takes_64_bit_addresses():
    x, out = np.zeros(2**32 + 512, "u1"), np.zeros(300, "u1")  # its pages are never touched
    x[2**32 :] = 5
    asm = kernels.launch("gfx1100", kernels.copy, x, out, 300, 2**32, 512)
    assert (out == 5).all()
    assert "global_load" in asm["amdgcn"]


@pytest.mark.parametrize("shift", [-1, 1, 2**29, 2**30, -(2**30), 2**32, 2**62])
def test_no_stray_offset_passes_for_a_mask_or_wraps_into_range(shift):
    x, out = np.zeros(256, "f4"), np.zeros(256, "f4")
    with pytest.raises(blockdsl.KernelFault, match=r"kernels.py:\d+: \w+ out of bounds"):
        kernels.launch("gfx942", kernels.copy, x, out, 256, shift, 256)


@blockdsl.kernel
def count(totals, old, SEM: bl.constexpr, SCOPE: bl.constexpr):
    i = bl.arange(0, 1024)
    bl.store(old + i, bl.atomic_add(totals + i, 1, mask=i < 512, sem=SEM, scope=SCOPE))


@pytest.mark.parametrize(
    ("dtype", "sem", "scope", "present", "absent"),
    [
        ("f4", "relaxed", "gpu", ["buffer_atomic_add_f32"], ["buffer_wbl2", "buffer_inv"]),
        ("i4", "acq_rel", "gpu", ["buffer_atomic_add", "wbl2 sc1", "inv sc1"], ["global_atomic"]),
        ("i4", "release", "sys", ["global_atomic_add", "wbl2 sc0 sc1"], ["buffer_inv"]),
        ("i8", "acquire", "cta", ["global_atomic_add_x2"], ["buffer_wbl2"]),
        ("f2", "relaxed", "gpu", ["global_atomic_pk_add_f16"], ["cmpswap"]),
    ],
)
def test_atomics_have_their_ordering_and_scope(dtype, sem, scope, present, absent):
    totals, old = np.full(1024, 3, dtype), np.ones(1024, dtype)
    text = kernels.launch("gfx942", count, totals, old, sem, scope)["amdgcn"]
    assert_array_equal(totals, np.repeat([4, 3], 512))
    assert_array_equal(old, np.repeat([3, 0], 512))
    assert [word for word in present + absent if word in text] == present


def test_a_float_atomic_in_memory_that_others_share_is_no_buffer_instruction():
    totals = np.frombuffer(mmap.mmap(-1, 4096), "f4")
    text = kernels.launch("gfx90a", count, totals, np.ones(1024, "f4"), "relaxed", "gpu")["amdgcn"]
    assert_array_equal(totals, np.repeat([1, 0], 512))
    assert "global_atomic_cmpswap" in text and "buffer_atomic" not in text

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from blockdsl import KernelFault
from tests.sim.amdgpu.snippets import each

LANE = np.arange(64)


def dpp(control, rows=15, zero_fill="true"):
    operands = f"i32 -1, i32 %t, i32 {control}, i32 {rows}, i32 15, i1 {zero_fill}"
    return f"%r = call i32 @llvm.amdgcn.update.dpp.i32({operands})"


@pytest.mark.parametrize(
    ("target", "text", "expected"),
    [
        ("gfx942", dpp(0xB1), LANE ^ 1),
        ("gfx942", dpp(0x141), LANE ^ 7),
        ("gfx942", dpp(0x128), LANE ^ 8),
        ("gfx942", dpp(0x112), np.where(LANE % 16 < 2, 0, LANE - 2)),
        ("gfx942", dpp(0x101, zero_fill="false"), np.where(LANE % 16 == 15, -1, LANE + 1)),
        ("gfx942", dpp(0x142, rows=10), np.repeat([-1, 15, -1, 47], 16)),
        ("gfx1100", dpp(0x165), LANE ^ 5),
        ("gfx942", "%r = call i32 @llvm.amdgcn.ds.swizzle(i32 %t, i32 16415)", LANE ^ 16),
        ("gfx942", "%r = call i32 @llvm.amdgcn.ds.bpermute(i32 264, i32 %t)", [2] * 64),
        ("gfx1100", "%r = call i32 @llvm.amdgcn.readlane.i32(i32 %t, i32 3)", LANE & 32 | 3),
        (
            "gfx1100",
            "%r = call i32 @llvm.amdgcn.permlanex16.i32"
            "(i32 0, i32 %t, i32 1985229328, i32 -19088744, i1 true, i1 false)",
            LANE ^ 16,
        ),
    ],
)
def test_which_lane_is_read(target, text, expected):
    assert_array_equal(each(text, "i4", target=target), expected)


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("gfx942", dpp(0x165)),
        ("gfx1100", dpp(0x142)),
        ("gfx1100", "%r = call i32 @llvm.amdgcn.cvt.pk.fp8.f32(float 0.0, float 0.0, i32 0, i1 0)"),
        ("gfx90a", "%m = call <4 x float> @llvm.amdgcn.mfma.f32.16x16x32.fp8.fp8(i64 0, i64 0)"),
    ],
)
def test_an_instruction_of_another_chip_is_refused(target, text):
    with pytest.raises(KernelFault, match="has no"):
        each(text, "i4", target=target)


def test_a_lane_that_does_not_exist_gives_an_undefined_value():
    with pytest.raises(KernelFault, match="undefined"):
        each("%r = call i32 @llvm.amdgcn.readlane.i32(i32 %t, i32 50)", "i4", threads=48)


def wmma(operand):
    args = "<16 x half> %v, <16 x half> splat (half 1.0), <8 x float> zeroinitializer"
    return f"""%n = {operand}
        %h = uitofp i32 %n to half
        %v = insertelement <16 x half> splat (half 1.0), half %h, i32 0
        %d = call <8 x float> @llvm.amdgcn.wmma.f32.16x16x16.f16.v8f32.v16f16({args})
        %r = extractelement <8 x float> %d, i32 3"""


def test_rdna3_wants_the_upper_lanes_to_repeat_the_lower():
    got = each(wmma("and i32 %t, 15"), "f4", target="gfx1100", threads=32)
    assert_array_equal(got, 15 + np.repeat([6, 7], 16))
    with pytest.raises(KernelFault, match="thread 16 .* does not repeat"):
        each(wmma("and i32 %t, 31"), "f4", target="gfx1100", threads=32)


def test_a_matrix_instruction_needs_the_whole_wave():
    with pytest.raises(KernelFault, match="every lane"):
        each(wmma("and i32 0, 0"), "f4", target="gfx1100", threads=16)

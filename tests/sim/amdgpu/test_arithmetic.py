import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from blockdsl import KernelFault
from tests.sim.amdgpu.snippets import each

LOWEST = -(2**31)


@pytest.mark.parametrize(
    ("text", "a", "b", "expected"),
    [
        ("sdiv i32 %x0, %x1", -7, 2, -3),
        ("srem i32 %x0, %x1", -7, 2, -1),
        ("udiv i32 %x0, %x1", -2, 2, 2**31 - 1),
        ("ashr i32 %x0, %x1", -8, 2, -2),
        ("lshr i32 %x0, %x1", -8, 28, 15),
        ("mul i32 %x0, %x1", 2**16 + 1, 2**16, 2**16),
        ("shl nsw i32 %x0, %x1", -1, 31, LOWEST),
        ("call i32 @llvm.smin.i32(i32 %x0, i32 %x1)", -1, 1, -1),
        ("call i32 @llvm.umin.i32(i32 %x0, i32 %x1)", -1, 1, 1),
        ("call i32 @llvm.usub.sat.i32(i32 %x0, i32 %x1)", 3, 5, 0),
        ("call i32 @llvm.abs.i32(i32 %x0, i1 false)", LOWEST, 0, LOWEST),
        ("call i32 @llvm.fshl.i32(i32 %x0, i32 %x1, i32 36)", 1, LOWEST, 24),
        ("call i32 @llvm.fshr.i32(i32 %x0, i32 %x1, i32 0)", 1, 7, 7),
        ("call i32 @llvm.bitreverse.i32(i32 %x0)", 6, 0, 0x60000000),
        ("call i32 @llvm.ctpop.i32(i32 %x0)", -2, 0, 31),
        ("call i32 @llvm.ctlz.i32(i32 %x0, i1 false)", 5, 0, 29),
        ("call i32 @llvm.cttz.i32(i32 %x0, i1 false)", 0, 0, 32),
        ("call i32 @llvm.amdgcn.perm(i32 %x0, i32 %x1, i32 202179584)", 0xAB, 0xCD, 0xFFABCD),
    ],
)
def test_integers(text, a, b, expected):
    assert each(f"%r = {text}", "i4", np.int32([a]), np.int32([b])) == expected


@pytest.mark.parametrize(
    ("name", "type", "expected"), [("bitreverse", "i5", 0b01100), ("bswap", "i48", 6 << 40)]
)
def test_reversing_an_odd_width(name, type, expected):
    body = f"""%narrow = trunc i64 %x0 to {type}
        %turned = call {type} @llvm.{name}.{type}({type} %narrow)
        %r = zext {type} %turned to i64"""
    assert each(body, "i8", np.int64([6])) == expected


@pytest.mark.parametrize(
    ("text", "a", "b"),
    [
        ("shl i32 %x0, %x1", 1, 32),
        ("add nsw i32 %x0, %x1", 2**31 - 1, 1),
        ("sub nuw i32 %x0, %x1", 0, 1),
        ("mul nsw i32 %x0, %x1", 2**29, 4),
        ("shl nuw i32 %x0, %x1", 2, 31),
        ("or disjoint i32 %x0, %x1", 3, 1),
        ("lshr exact i32 %x0, %x1", 3, 1),
        ("and i32 poison, %x1", 0, 0),
        ("fptosi float 3.0e9 to i32", 0, 0),
        ("trunc nsw i64 4294967295 to i32", 0, 0),
        ("zext nneg i8 -1 to i32", 0, 0),
    ],
)
def test_poison_faults_when_stored_but_not_when_passed_over(text, a, b):
    inputs = np.int32([a]), np.int32([b])
    with pytest.raises(KernelFault, match="the value stored is undefined"):
        each(f"%r = {text}", "i4", *inputs)
    assert each(f"%p = {text}\n%r = select i1 false, i32 %p, i32 7", "i4", *inputs) == 7


@pytest.mark.parametrize(("op", "a", "b"), [("udiv", 1, 0), ("srem", LOWEST, -1)])
def test_undefined_division_faults_even_if_unused(op, a, b):
    with pytest.raises(KernelFault, match="division"):
        each(f"%q = {op} i32 %x0, %x1\n%r = add i32 0, 0", "i4", np.int32([a]), np.int32([b]))


def test_odd_and_wide_integers():
    x = np.uint64([2**64 - 1, 2**63 + 12345])
    high = "%w = zext i64 %x0 to i128\n%m = mul nuw i128 %w, %w\n%h = lshr i128 %m, 64\n"
    assert each(high + "%r = trunc i128 %h to i64", "u8", x).tolist() == [
        int(v) ** 2 >> 64 for v in x
    ]
    narrow = "%n = trunc i64 %x0 to i3\n%s = add i3 %n, 3\n%r = sext i3 %s to i32"
    assert each(narrow, "i4", x).tolist() == [2, -4]


def test_bitcasts_regroup_bytes_and_bits():
    x = np.uint32([0x11223344])
    swap = """%v = bitcast i32 %x0 to <2 x i16>
        %s = shufflevector <2 x i16> %v, <2 x i16> poison, <2 x i32> <i32 1, i32 0>
        %r = bitcast <2 x i16> %s to i32"""
    assert each(swap, "u4", x) == 0x33441122
    flags = """%v = bitcast i32 %x0 to <4 x i8>
        %c = icmp ugt <4 x i8> %v, splat (i8 40)
        %b = bitcast <4 x i1> %c to i4
        %r = zext i4 %b to i32"""
    assert each(flags, "u4", x) == 0b0011


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        ("1.500000e+00", 1.5),
        ("0x3FF8000000000000", 1.5),
        ("f0x3FC00000", 1.5),
        ("-inf", -np.inf),
        ("+qnan", np.nan),
    ],
)
def test_each_spelling_of_a_float(literal, value):
    assert_array_equal(each(f"%r = fmul float {literal}, 1.0", "f4", threads=1), [value])


def test_fma_rounds_once():
    x = np.float32([1 + 2**-12])
    assert each("%r = call float @llvm.fma.f32(float %x0, float %x0, float -1.0)", "f4", x) == (
        2**-11 + 2**-24
    )


def test_only_the_bare_instruction_flushes_subnormals():
    x = np.float32([-130])
    assert each("%r = call float @llvm.exp2.f32(float %x0)", "f4", x) == 2.0**-130
    assert each("%r = call float @llvm.amdgcn.exp2.f32(float %x0)", "f4", x) == 0


def test_comparisons_with_nan():
    a, b = np.float32([np.nan, 1, 2]), np.float32([1, 1, 1])
    for predicate, expected in {"one": "001", "une": "101", "ule": "110", "ord": "011"}.items():
        got = each(f"%c = fcmp {predicate} float %x0, %x1\n%r = zext i1 %c to i8", "u1", a, b)
        assert "".join(map(str, got)) == expected


def test_saturating_conversion():
    x = np.float32([np.nan, -1e30, 1e30, -2.9])
    got = each("%r = call i64 @llvm.fptosi.sat.i64.f32(float %x0)", "i8", x)
    assert got.tolist() == [0, -(2**63), 2**63 - 1, -2]


@pytest.mark.parametrize(
    ("target", "name", "dtype"),
    [
        ("gfx942", "fp8", ml_dtypes.float8_e4m3fnuz),
        ("gfx942", "bf8", ml_dtypes.float8_e5m2fnuz),
        ("gfx950", "fp8", ml_dtypes.float8_e4m3fn),
        ("gfx1201", "bf8", ml_dtypes.float8_e5m2),
    ],
)
def test_one_fp8_instruction_means_each_chips_own_format(target, name, dtype):
    codes = np.arange(256, dtype="u1")
    values = codes.view(dtype).astype("f4")
    decode = f"%r = call float @llvm.amdgcn.cvt.f32.{name}(i32 %x0, i32 0)"
    assert_array_equal(each(decode, "f4", codes.astype("u4"), target=target), values)
    with np.errstate(invalid="ignore"):
        x = np.concatenate([values * np.float32(factor) for factor in (1, 1.0625, 1.125, 3)])
    pack = f"""%w = call i32 @llvm.amdgcn.cvt.pk.{name}.f32(float %x0, float 0.0, i32 0, i1 false)
        %r = trunc i32 %w to i8"""
    got = each(pack, "u1", x, target=target).view(dtype)
    assert_array_equal(got.astype("f4"), x.astype(dtype).astype("f4"))

"""Every code of each 8- and 16-bit float, and every tie between two, against ml_dtypes."""

import functools

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.libm.evaluation import assert_same, edges

BLOCK = 512

# ml_dtypes has no fp8e4b15. Its codes are fp8e4nv's, worth 2**-8 as much, and none is NaN.
REFERENCES = {
    bl.float16: np.float16,
    bl.bfloat16: ml_dtypes.bfloat16,
    bl.float8e4nv: ml_dtypes.float8_e4m3fn,
    bl.float8e5: ml_dtypes.float8_e5m2,
    bl.float8e4b8: ml_dtypes.float8_e4m3fnuz,
    bl.float8e5b16: ml_dtypes.float8_e5m2fnuz,
    bl.float8e4b15: ml_dtypes.float8_e4m3fn,
}
each_narrow = pytest.mark.parametrize("dtype", REFERENCES, ids=str)


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


@blockdsl.kernel
def convert_bits(x, outputs, count, source: bl.constexpr, casts: bl.constexpr):
    i = bl.program_id(0) * BLOCK + bl.arange(0, BLOCK)
    value = bl.load(x + i, mask=i < count).to(source, bitcast=True)
    for k in bl.static_range(len(casts)):
        result = value.to(casts[k][0], fp_downcast_rounding=casts[k][1])
        bl.store(outputs[k] + i, result.to(outputs[k].dtype.element_ty, bitcast=True), i < count)


def convert(x, source, *casts):
    """Return the results, as float64 or integers, of each (dtype, rounding) on the bits of `x`."""
    outputs = tuple(np.zeros(x.size, f"u{dtype.itemsize}") for dtype, _ in casts)
    words = x.view(f"u{x.itemsize}")
    convert_bits[blockdsl.cdiv(x.size, BLOCK)](words, outputs, x.size, source, casts)
    return [
        values(dtype)[out] if dtype in REFERENCES else out.view(dtype.name.replace("fp", "float"))
        for out, (dtype, _) in zip(outputs, casts)
    ]


def codes(dtype):
    return np.arange(2**dtype.bits).astype(f"u{dtype.itemsize}")


@functools.cache
def values(dtype):
    """Return the value of each code of `dtype`."""
    numbers = codes(dtype).view(REFERENCES[dtype]).astype(np.float64)
    if dtype is bl.float8e4b15:
        numbers[[127, 255]] = 480, -480
        numbers /= 256
    return numbers


def nearest(x, dtype):
    """Return fp32 values rounded by ml_dtypes, but saturated as a cast to fp8 is."""
    x, scale = x.astype(np.float32), 1
    if dtype is bl.float8e4b15:
        x, scale = np.where(np.isnan(x), np.inf, x), 256
    if dtype.is_fp8():
        limit = float(ml_dtypes.finfo(REFERENCES[dtype]).max)
        x = np.clip(x * scale, -limit, limit)
    return x.astype(REFERENCES[dtype]).astype(np.float64) / scale


def sizes(dtype):
    return np.unique(np.abs(values(dtype)[np.isfinite(values(dtype))]))


def toward_zero(x, dtype):
    below = sizes(dtype)[np.searchsorted(sizes(dtype), np.abs(x), "right") - 1]
    return nearest(np.where(np.isfinite(x), np.copysign(below, x), x), dtype)


def ties(dtype):
    """Return the midpoints, with the one past the largest value. Every third is negative."""
    points = sizes(dtype)
    points = np.append(points, 2 * points[-1] - points[-2])
    return (points[1:] + points[:-1]) / 2 * np.resize([1, 1, -1], points.size - 1)


def around(x):
    """Return each of x, with its neighbouring values towards and away from zero."""
    if x.dtype.kind == "f":
        return np.concatenate([x, np.nextafter(x, 0), np.nextafter(x, 2 * x)])
    return np.concatenate([x, x - np.sign(x), x + np.sign(x)])


@each_narrow
def test_every_code_converts_to_other_types(backend, dtype):
    others = [other for other in REFERENCES if other is not dtype]
    targets = [bl.float32, bl.float64, bl.int8, bl.uint32, *others]
    exact = values(dtype)
    for target, got in zip(targets, convert(codes(dtype), dtype, *((t, None) for t in targets))):
        if target.is_int():
            wanted = np.clip(np.nan_to_num(exact), target.min, target.max).astype(got.dtype)
        else:
            wanted = nearest(exact, target) if target in others else exact
        assert_same(got, wanted, np.broadcast_to(str(target), exact.shape), exact)


@each_narrow
def test_fp32_rounds_at_every_tie(backend, dtype):
    points = np.concatenate([ties(dtype), sizes(dtype)]).astype(np.float32)
    low_nans = np.array([0x7F800001, 0xFF800001, 0x7FFFFFFF, 0xFFFFFFFF], "u4").view("f4")
    x = np.concatenate([around(points), edges(np.float32), low_nans])
    to_even, to_zero = convert(x, bl.float32, (dtype, None), (dtype, "rtz"))
    assert_same(to_even, nearest(x, dtype), x)
    assert_same(to_zero, toward_zero(x, dtype), x)


@each_narrow
@pytest.mark.parametrize("source", [bl.float64, bl.int32, bl.int64], ids=str)
def test_a_wider_value_next_to_a_tie_rounds_once(backend, dtype, source):
    """In fp32 it would be the tie itself, so the reference takes fp32's neighbour of the tie."""
    points = ties(dtype)
    if source.is_int():
        points = points[(np.abs(points) >= 2**24) & (np.abs(points) < source.max)]
        small = np.arange(-4200, 4200) * 17
        x = np.concatenate([around(points.astype(source.name)), small]).astype(source.name)
        stand_ins = np.concatenate([around(points.astype(np.float32)), small])
        (got,) = convert(x, source, (dtype, None))
    else:
        x, stand_ins = around(points), around(points.astype(np.float32))
        got, to_zero = convert(x, source, (dtype, None), (dtype, "rtz"))
        assert_same(to_zero, toward_zero(x, dtype), x)
    assert_same(got, nearest(stand_ins, dtype), x)


def test_fp64_to_fp32_toward_zero(backend):
    largest = float(np.finfo(np.float32).max)
    x = np.array([1 + 2**-23 - 2**-50, -1 + 2**-50, 1e300, -np.inf, np.nan, -1e-300, 2.9 * 2**-149])
    (got,) = convert(x, bl.float64, (bl.float32, "rtz"))
    assert_same(got, [1, -1 + 2**-24, largest, -np.inf, np.nan, -0.0, 2 * 2**-149], x)

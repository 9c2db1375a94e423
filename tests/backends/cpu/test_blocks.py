"""Views, reductions, scans, dots and loops, at shapes on each side of the vector width."""

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl

SHAPES = [(1, 1), (2, 4), (64, 2), (8, 8), (1, 128), (32, 64)]


def whole_numbers(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)


@blockdsl.kernel
def offsets(M: bl.constexpr, N: bl.constexpr):
    return bl.arange(0, M)[:, None] * N + bl.arange(0, N)[None, :]


@blockdsl.kernel
def views(x, out, M: bl.constexpr, N: bl.constexpr):
    at = offsets(M, N)
    v = bl.load(x + at)
    bl.store(out + offsets(N, M), bl.trans(v))
    bl.store(out + M * N + at, bl.flip(v, 0) + 2 * bl.flip(v, 1))
    left, right = bl.split(bl.reshape(bl.trans(bl.join(v, v * v), 2, 1, 0), (M, N, 2)))
    bl.store(out + 2 * M * N + at, left - 3 * right)
    bl.store(out + 3 * M * N + at, bl.gather(v, at * 7 % M, 0) - bl.gather(v + 1, at * 5 % N, 1))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_views(agree, shape):
    x = whole_numbers(shape)
    agree(views, (1,), x, np.zeros((4, *shape), "float32"), *shape)


@blockdsl.kernel
def permuted(x, out, ORDER: bl.constexpr):
    i = bl.arange(0, 512)
    v = bl.reshape(bl.load(x + i), (4, 2, 8, 4, 2))
    bl.store(out + i, bl.reshape(bl.permute(v, ORDER), (512,)))


@pytest.mark.parametrize("seed", range(3))
def test_any_permutation(agree, processor, seed):
    order = tuple(np.random.default_rng(seed).permutation(5).tolist())
    agree(permuted, (1,), np.arange(512, dtype="int16"), np.zeros(512, "int16"), order)


@blockdsl.kernel
def compose(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@blockdsl.kernel
def reduce_and_scan(x, out, rows, cols, M: bl.constexpr, N: bl.constexpr, AXIS: bl.constexpr):
    at = offsets(M, N)
    inside = (bl.arange(0, M)[:, None] < rows) & (bl.arange(0, N)[None, :] < cols)
    v = bl.load(x + at, mask=inside, other=-3)
    remaining = bl.arange(0, N if AXIS == 0 else M)
    bl.store(out + remaining, bl.sum(v, AXIS) + 100 * bl.argmax(v, AXIS) + bl.min(v))
    bl.store(out + M * N + at, bl.cumsum(v, AXIS))
    _, chained = bl.associative_scan((v | 1, v), AXIS, compose, reverse=True)
    bl.store(out + 2 * M * N + at, chained)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_reductions_and_scans(agree, shape, axis):
    out, (rows, cols) = np.zeros((3, *shape), "int32"), shape
    agree(
        reduce_and_scan,
        (1,),
        whole_numbers(shape, "int32"),
        out,
        rows - 3,
        cols * 3 // 4,
        *shape,
        axis,
    )


@blockdsl.kernel
def sorted_rows(x, out):
    bl.store(out + offsets(2, 64), bl.sort(bl.load(x + offsets(2, 64))))


def test_a_sorting_network(agree):
    agree(sorted_rows, (1,), whole_numbers(128), np.zeros(128, "float32"))


@blockdsl.kernel
def batched_dot(a, b, out, B: bl.constexpr, M: bl.constexpr, N: bl.constexpr, K: bl.constexpr):
    left = bl.reshape(bl.load(a + bl.arange(0, B * M * K)), (B, M, K))
    right = bl.reshape(bl.load(b + bl.arange(0, B * K * N)), (B, K, N))
    at = bl.reshape(bl.arange(0, B * M * N), (B, M, N))
    bl.store(out + at, bl.dot(left, right, bl.load(out + at), out_dtype=out.dtype.element_ty))


@pytest.mark.parametrize(
    "dtype, total, sizes",
    [
        ("float32", "float32", (1, 1, 1, 1)),
        ("float32", "float32", (2, 2, 256, 4)),
        ("float16", "float32", (1, 16, 64, 8)),
        (ml_dtypes.bfloat16, "float32", (2, 8, 32, 16)),
        (ml_dtypes.float8_e4m3fn, "float32", (1, 4, 4, 2)),
        ("float64", "float64", (2, 16, 32, 4)),
        ("int8", "int32", (2, 16, 64, 32)),
        ("int8", "int32", (1, 2, 4, 1)),
    ],
)
def test_dots(agree, processor, dtype, total, sizes):
    batch, m, n, k = sizes
    scale = 15 if dtype == "int8" else 1
    a, b = (whole_numbers(batch * k * size, dtype, size) * scale for size in (m, n))
    agree(
        batched_dot,
        (1,),
        a.astype(dtype),
        b.astype(dtype),
        whole_numbers(batch * m * n, total),
        *sizes,
    )


@pytest.mark.parametrize(
    ("a_exponent", "b_exponent", "sum_exponent"),
    [(-130, 20, -110), (20, -130, -110), (-70, -70, -140), (-60, -52, -112), (None, 1, -140)],
)
def test_a_bf16_dot_keeps_subnormal_operands_and_sums(agree, a_exponent, b_exponent, sum_exponent):
    def scaled(size, exponent, dtype):
        return (whole_numbers(size, float, size) * (2.0**exponent if exponent else 0)).astype(dtype)

    a = scaled(2 * 16 * 32, a_exponent, ml_dtypes.bfloat16)
    b = scaled(2 * 32 * 128, b_exponent, ml_dtypes.bfloat16)
    agree(batched_dot, (1,), a, b, scaled(2 * 16 * 128, sum_exponent, "float32"), 2, 16, 128, 32)


@pytest.mark.parametrize("side", [0, 1])
def test_a_bf16_dot_finds_one_subnormal_wherever_it_is(side):
    for at in (0, 1, 300, 511, 1023):
        operands = [np.full(1024, 2.0**40 * (n != side), ml_dtypes.bfloat16) for n in range(2)]
        operands[side][at], out = -(2.0**-133), np.zeros(512, "float32")
        batched_dot[1](*operands, out, 2, 16, 16, 32)
        assert out.sum() == -16 * 2.0**-93


@blockdsl.kernel
def carried(x, out, iterations):
    at = offsets(16, 16)
    start = bl.load(x + at)
    a, b, c, d = start, start + 1, start * 2, start % 2
    for iteration in range(iterations):
        a, b = b, a + c
        c = bl.trans(c) + start
        before = d
        d = bl.dot(d, start % 2, d) % 5
        if iteration % 2 == 0:
            c = c - before
        for _ in range(iteration):
            a = bl.flip(a, 0) + b
    bl.store(out + at, a + 3 * b + 5 * c + 7 * d)


@pytest.mark.parametrize("iterations", [0, 5])
def test_carried_blocks_that_read_each_other(agree, iterations):
    agree(carried, (1,), whole_numbers(256), np.zeros(256, "float32"), iterations)


@blockdsl.kernel
def divide(a, b, out):
    i = bl.program_id(0) * 64 + bl.arange(0, 64)
    x, y = bl.load(a + i), bl.load(b + i)
    bl.store(out + 2 * i, x // y)
    bl.store(out + 2 * i + 1, x % y)


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_vector_division_is_exact(agree, dtype):
    top = np.iinfo(dtype).max
    values = np.array(
        [
            top,
            top - 1,
            -top - 1 if dtype == "int32" else 1 << 31,
            top // 3,
            1,
            -1,
            2,
            3,
            -3,
            7,
            49,
            98,
            107,
            65535,
            65537,
            -49,
        ]
    )
    a, b = (grid.ravel().astype(dtype) for grid in np.meshgrid(values, values))
    agree(divide, (4,), a, b, np.zeros(512, dtype))


@blockdsl.kernel
def divide_by_zero(out, zero):
    i = bl.arange(0, 16)
    bl.store(out + i, (i + 5) // zero * 100 + (i + 5) % zero)
    bl.store(out + 16, 5 // zero * 100 + 5 % zero)


def test_vectors_and_scalars_divide_by_zero_alike():
    out = np.zeros(17, "int32")
    divide_by_zero[(1,)](out, 0)
    assert out[0] == out[16]


@blockdsl.kernel
def keep_the_peak(x, out, scale, shift):
    i = bl.program_id(0) * 64 + bl.arange(0, 64)
    scaled = bl.load(x + i) * scale
    score = scaled + shift
    bl.store(out + i, bl.where(score == bl.max(score), scaled, 0))


def test_a_value_that_is_computed_twice_rounds_alike(processor):
    x = np.random.default_rng(0).permutation(50 * 64).reshape(50, 64).astype("float32") + 1
    out = np.zeros_like(x)
    blockdsl.kernel(keep_the_peak.fn)[(50,)](x, out, 1.1, 0.3)
    np.testing.assert_array_equal(out, np.where(x == x.max(1)[:, None], x * np.float32(1.1), 0))


@blockdsl.kernel
def multiply_adds(x, out):
    a, b, c, d, e = bl.load(x), bl.load(x + 1), bl.load(x + 2), bl.load(x + 3), bl.load(x + 4)
    bl.store(out, a * b + -e)
    bl.store(out + 1, a * c - e)
    bl.store(out + 2, e - a * d)


@pytest.mark.parametrize("fusion", [False, True])
def test_a_multiply_with_one_user_is_contracted_if_it_may_be(processor, fusion):
    x, out = np.array([1 + 2**-12] * 4 + [1 + 2**-11], "float32"), np.zeros(3, "float32")
    blockdsl.kernel(multiply_adds.fn)[(1,)](x, out, enable_fp_fusion=fusion)
    error = 2**-24 * (fusion and processor.has_fma)
    assert out.tolist() == [error, error, -error]

"""Products: what a store masks off, thin ones, chunks of k, and panels that programs share."""

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.cpu.codegen import streamed
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.passes import dot_loops
from blockdsl.backends.cpu.target import CPUS
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import toposort
from tests.backends.cpu.stages import after, arrays, nodes

random = np.random.default_rng(0)


def small(*shape, dtype="float32"):
    return random.integers(-4, 5, shape).astype(dtype)


@blockdsl.kernel
def gemm(a, b, c, M, N, K, b_k, b_n, BM: bl.constexpr, BN: bl.constexpr, BK: bl.constexpr):
    rows = (bl.program_id(0) * BM + bl.arange(0, BM))[:, None]
    cols = (bl.program_id(1) * BN + bl.arange(0, BN))[None, :]
    acc = bl.zeros((BM, BN), c.dtype.element_ty)
    for start in range(0, K, BK):
        ks = start + bl.arange(0, BK)
        left = bl.load(a + rows * K + ks[None, :], (rows < M) & (ks < K)[None, :], 0)
        right = bl.load(b + ks[:, None] * b_k + cols * b_n, (ks < K)[:, None] & (cols < N), 0)
        acc += bl.dot(left, right)
    bl.store(c + rows * N + cols, acc, (rows < M) & (cols < N))


@blockdsl.kernel
def batched(a, b, c, M, b_k, b_n):
    rows, cols = bl.arange(0, 16)[:, None], bl.program_id(0) * 32 + bl.arange(0, 32)[None, :]
    acc = bl.zeros((16, 32), bl.float32)
    for start in range(0, 1100, 32):
        ks = start + bl.arange(0, 32)
        left = bl.load(a + rows * 1100 + ks[None, :], (rows < M) & (ks < 1100)[None, :])
        right = bl.load(b + ks[:, None] * b_k + cols * b_n, (ks < 1100)[:, None] & (cols < 40))
        acc = bl.dot(left, right, acc)
    bl.store(c + rows * 40 + cols, acc, (rows < M) & (cols < 40))


def check_gemm(kernel, m, n, k, tile, dtype="float32", along_k=False):
    a, b = small(m, k, dtype=dtype), small(k, n, dtype=dtype)
    b = np.asfortranarray(b) if along_k else b
    c = np.zeros((m, n), {"int8": "int32", "float64": "float64"}.get(dtype, "float32"))
    strides = (1, k) if along_k else (n, 1)
    kernel[-(-m // tile[0]), -(-n // tile[1])](a, b, c, m, n, k, *strides, *tile)
    np.testing.assert_array_equal(c, a.astype("float32") @ b.astype("float32"))


@pytest.mark.parametrize("dtype, along_k", [("float32", True), ("int8", False)])
def test_any_number_of_rows_columns_and_chunks(processor, dtype, along_k):
    kernel = blockdsl.kernel(gemm.fn)
    for m in (2, 4, 5, 8, 9, 13, 17, 21, 26, 31, 33, 130):
        for n, k in ((3, 5), (83, 1100), (47, 257)):
            check_gemm(kernel, m, n, k, (32, 32, 32), dtype, along_k)


@pytest.mark.parametrize(
    "m, n, tile, dtype, along_k",
    [
        (1, 50, (16, 32, 64), ml_dtypes.bfloat16, True),
        (1, 50, (16, 32, 16), "float64", True),
        (50, 1, (32, 16, 32), "float32", False),
        (7, 70, (8, 64, 16), "float16", False),
        (3, 3, (2, 2, 4), "int8", True),
        (3, 19, (4, 8, 4), "float64", True),
    ],
)
def test_thin_products(m, n, tile, dtype, along_k):
    check_gemm(gemm, m, n, 4200, tile, dtype, along_k)


@pytest.mark.parametrize("along_k, fusion", [(False, True), (True, False)])
def test_a_rows_bits_do_not_depend_on_how_many_rows_there_are(along_k, fusion):
    kernel = blockdsl.kernel(batched.fn)
    a, b = (random.standard_normal(shape, "float32") for shape in [(16, 1100), (1100, 40)])
    b, strides = (np.asfortranarray(b), (1, 1100)) if along_k else (b, (40, 1))
    results = [np.zeros((m, 40), "float32") for m in (13, 1, 3)]
    for c in results:
        kernel[(2,)](a, b, c, len(c), *strides, enable_fp_fusion=fusion)
        np.testing.assert_array_equal(c, results[0][: len(c)])
    np.testing.assert_allclose(results[0], a[:13] @ b, atol=1e-3)


@pytest.mark.parametrize("lanes, segment", [(16, 4), (8, 2), (2, 2), (1, 1)])
def test_a_square_of_any_width_is_transposed(lanes, segment):
    class Vector(list):
        def shuffle(self, picks, other):
            return Vector((self + other)[pick] for pick in picks)

    square = np.arange(lanes * lanes).reshape(lanes, lanes)
    assert streamed._transposed(list(map(Vector, square)), segment) == square.T.tolist()


def lowered(m, n, strides, tile=(64, 64, 32), name="lower_dots", cpu=CPUS["avx2"]):
    return after(name, gemm, *arrays(3), m, n, 4096, *strides, *tile, cpu=cpu)


def test_one_row_is_streamed_and_only_the_left_operand_is_packed():
    program = lowered(1, 512, (1, 4096))
    (product,), (pack,) = nodes(program, CpuOp.STREAMED), nodes(program, CpuOp.PACK)
    assert product.arg[:3] == (1, 8, True) and pack.operand("x").shape == (64, 32)
    assert product.operand("b").op is Op.LOAD and not nodes(program, CpuOp.MATMUL)


def test_one_column_is_streamed_as_the_transposed_product():
    (product,) = nodes(lowered(512, 1, (1, 1), (64, 16, 32)), CpuOp.STREAMED)
    assert product.shape == (16, 64) and product.arg[:3] == (1, 8, True)


@pytest.mark.parametrize("m, versions", [(5, 1), (512, 0)])
def test_a_thin_version_is_made_only_if_the_rows_may_be_few(m, versions):
    program = lowered(m, 512, (512, 1))
    assert (len(nodes(program, CpuOp.STREAMED)), len(nodes(program, CpuOp.MATMUL))) == (versions, 1)


def test_sums_stay_in_registers_for_a_chunk_and_each_panel_has_its_own_key():
    program = lowered(512, 512, (512, 1))
    (product,) = nodes(program, CpuOp.MATMUL)
    assert (product.arg.depth, product.arg.step) == (256, 32)
    keys = [toposort(panels.src) for panels in nodes(program, CpuOp.PANELS)]
    assert [[x.arg for x in key if x.op is Op.PROGRAM_ID] for key in keys] == [[0], [1]]


def test_panels_of_an_array_that_the_kernel_writes_are_not_kept():
    a, b = arrays(2)
    program = after("lower_dots", gemm, a, b, a, 512, 512, 512, 512, 1, 64, 64, 32)
    assert [bool(panels.src) for panels in nodes(program, CpuOp.PANELS)] == [False, True]


@blockdsl.kernel
def scheduled(a, b, c, jobs, SIGN: bl.constexpr = 1):
    """Each program multiplies the tiles that it is told to, over a depth of its own."""
    job, i = jobs + bl.program_id(0) * 3, bl.arange(0, 16)
    a += (bl.load(job) * 16 + i[:, None]) * 2048 + i[None, :]
    b += i[:, None] * 256 + bl.load(job + 1) * 16 + i[None, :]
    acc = bl.zeros((16, 16), bl.float32)
    for step in range(bl.load(job + 2)):
        left = bl.load(a + step * 16)
        acc = bl.dot(left, bl.load(b + step * 4096), acc * SIGN)
    bl.store(c + bl.program_id(0) * 256 + i[:, None] * 16 + i[None, :], acc)


@pytest.mark.parametrize("sign", [1, -1])  # With -1, the dot stays in its iteration.
def test_panels_are_right_in_any_order_of_programs_and_in_a_small_cache(
    monkeypatch, tmp_path, sign
):
    monkeypatch.setenv("BLOCKDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dot_loops, "_KEPT_BYTES", 256 << 10)  # 7 chunks for each operand
    kernel = blockdsl.kernel(scheduled.fn)
    for tiles, steps in ((3, [5]), (16, [16]), (2, [0, 1, 17, 33]), (3, [3, 40, 128]), (2, [128])):
        a, b, c = small(256, 2048), small(2048, 256), np.zeros((100, 16, 16), "float32")
        jobs = np.c_[random.integers(tiles, size=(100, 2)), random.choice(steps, 100)]
        args = a.astype("float16"), b.astype("float16"), c, jobs.astype("int32"), sign
        kernel[(100,)](*args)
        a *= sign ** (np.arange(2048) // 16)
        rows, columns = a.reshape(16, 16, 2048), b.reshape(2048, 16, 16)
        wanted = [rows[i, :, : 16 * n] @ columns[: 16 * n, j] * sign ** (n + 1) for i, j, n in jobs]
        np.testing.assert_array_equal(c, wanted)
    assert [bool(x.src) for x in nodes(after("lower_dots", kernel, *args), CpuOp.PANELS)] == [
        True
    ] * 2


def test_the_first_fault_in_a_chunk_is_the_one_reported():
    jobs, c = np.array([[0, 0, 20], [0, 0, 20], [0, 0, 30]], "int32"), np.zeros(768, "float32")
    a, b = np.ones(15 * 2048 + 16 * 23, "float32"), np.ones(4096 * 22, "float32")
    with pytest.raises(blockdsl.KernelFault, match=r"(?s)\(2, 0, 0\).*bl.load\(b"):
        scheduled[(3,)](a, b, c, jobs)
    assert (c[:512] == 320).all()


@blockdsl.kernel
def attend(q, k, v, out, live, n, BY_DATA: bl.constexpr):
    i, j = bl.arange(0, 32)[:, None], bl.arange(0, 32)[None, :]
    wanted = bl.load(live + i) != 0 if BY_DATA else i < bl.load(live)
    query, acc, peak = (
        bl.load(q + i * 32 + j),
        bl.zeros((32, 32), bl.float32),
        bl.zeros((32,), bl.float32),
    )
    for step in range(n):
        scores = bl.dot(query, bl.trans(bl.load(k + step * 1024 + i * 32 + j)))
        peak = bl.maximum(peak, bl.max(scores, 1))
        weights = bl.maximum(scores - peak[:, None], -3)
        acc = bl.dot(weights, bl.load(v + step * 1024 + i * 32 + j), -acc)
    bl.store(out + i * 32 + j, acc + peak[:, None], wanted)


@pytest.mark.parametrize("by_data", [False, True])
def test_rows_that_are_masked_off_are_left_out_of_every_nest_between_two_dots(agree, by_data):
    inputs = small(1024), small(3072), small(3072), np.zeros(1024, "float32")
    live = np.array([9, 0, 1, *[0] * 10, 1, *[0] * 18], "int32")
    agree(attend, (1,), *inputs, live, 3, by_data)
    fused = after("plan_fusion", attend, *inputs, live, 3, by_data)
    (loop,), products = nodes(fused, Op.FOR), nodes(fused, CpuOp.MATMUL)
    between = [
        x
        for x in fused.plan.all_nests()
        if x.region is loop.body and products[0] in toposort([x.node])
    ]
    assert len(between) >= 5
    assert all(list(nest.limits.values()) == [products[0].operand("rows")] for nest in between)


@blockdsl.kernel
def also_needed(a, out, counts, HOW: bl.constexpr):
    i, j = bl.arange(0, 16)[:, None], bl.arange(0, 16)[None, :]
    x, at = bl.load(a + i * 16 + j), out + i * 16 + j
    if HOW == "in a later iteration":
        for step in range(2):
            count = bl.load(counts + step)
            x = bl.dot(x, bl.load(a + step + i * 16 + j))
            bl.store(at + step * 256, x, i < count)
    else:
        count = bl.load(counts)
        x = bl.dot(x, x)
        if HOW == "by another store":
            bl.store(at + 256, x, i < count + 9)
        elif HOW == "as a mask":
            bl.store(at + 256, 1.0, x > 0)
        elif HOW == "by a sum":
            x += bl.sum(x, 0)[None, :]
        elif HOW == "by a scan":
            x = bl.cumsum(x, 0, reverse=True)
        else:
            x = bl.flip(x, 0) + bl.trans(x)
        bl.store(at, x, i < count)


@pytest.mark.parametrize(
    "how",
    ["in a later iteration", "by another store", "as a mask", "by a sum", "by a scan", "by a view"],
)
def test_a_row_that_one_store_masks_off_is_computed_if_it_is_needed(agree, how):
    agree(also_needed, (1,), small(257), np.zeros(512, "float32"), np.array([2, 15], "int32"), how)


@blockdsl.kernel
def gated(a, b, out, steps):
    tile = bl.arange(0, 16)[:, None] * 16 + bl.arange(0, 16)[None, :]
    gate, acc = bl.dot(bl.load(b + tile), bl.load(a + tile)), bl.zeros((16, 16), bl.float32)
    for step in range(steps):
        acc = bl.dot(bl.load(a + step + tile), bl.load(b + step + tile), acc)
    bl.store(out + tile, acc, (bl.sum(gate, 1) > 0)[:, None])


def test_a_dot_may_decide_which_rows_of_another_are_stored(agree):
    agree(gated, (1,), small(258), small(258), np.zeros(256, "float32"), 3)


@blockdsl.kernel
def chained(a, out, n, AS: bl.constexpr):
    i, j = bl.arange(0, 64)[:, None], bl.arange(0, 64)[None, :]
    tile = i * 64 + j
    if AS == "columns":
        first = bl.dot(bl.load(a + tile), bl.load(a + 1 + tile)).to(bl.bfloat16)
        bl.store(out + tile, bl.dot(bl.load(a + 2 + tile), bl.trans(first)), j < n)
    else:
        scales = bl.dot(bl.load(a + tile), bl.load(a + i))
        x = (bl.load(a + 1 + tile) * scales).to(bl.bfloat16)
        bl.store(out + tile, bl.dot(x, bl.load(a + 2 + tile)) * x, i < n)


@blockdsl.kernel
def fill_scratch(words, word):
    at = bl.arange(0, 1 << 16)
    bl.store(words + at, bl.cumsum(bl.where(at == 0, word, 0), 0))


@pytest.mark.parametrize("used_as", ["rows", "columns"])
def test_a_dots_bits_do_not_depend_on_what_scratch_memory_held(used_as):
    a = (random.standard_normal(4098) ** 3).astype(ml_dtypes.bfloat16)
    outs = np.zeros((2, 4096), "float32")
    for out, pair_of_bf16 in zip(outs, (0, 0x0040_0040)):  # zeros, and then subnormals
        fill_scratch[(1,)](np.zeros(1 << 16, "int32"), pair_of_bf16)
        chained[(1,)](a, out, 21, used_as)
    np.testing.assert_array_equal(*outs)


@blockdsl.kernel
def gemv(w, x, y, K, AXIS: bl.constexpr, FORM: bl.constexpr):
    N: bl.constexpr = 8 if AXIS else 256
    rows, ks = bl.expand_dims(bl.arange(0, N), AXIS), bl.expand_dims(bl.arange(0, 32), 1 - AXIS)
    total, terms = bl.full((N,), 3, bl.float32), (rows + ks).to(bl.float32)
    for start in range(0, K, 32):
        at = rows * K + start + ks if AXIS else (start + ks) * N + rows
        product = bl.load(w + at, start + ks < K) * bl.load(x + start + ks, start + ks < K)
        if FORM == "summed last":
            terms += product
        else:
            total = (total if FORM == "accumulated" else -total) + bl.sum(product, AXIS)
    bl.store(y + bl.arange(0, N), total + bl.sum(terms, AXIS))


@pytest.mark.parametrize(
    "axis, form, chunked",
    [
        (1, "summed last", True),
        (1, "accumulated", True),
        (0, "summed last", False),
        (1, "negated", False),
    ],
)
def test_a_sum_of_a_tile_times_a_vector_is_streamed(agree, axis, form, chunked):
    args = small(256 * 101), small(101), np.zeros(256, "float32"), 101, axis, form
    agree(gemv, (1,), *args)
    program = after("lower_dots", gemv, *args)
    (product,) = nodes(program, CpuOp.STREAMED)
    assert product.arg.along_k == axis and bool(nodes(program, CpuOp.PACK)) == chunked
    assert not nodes(after("lower_dots", gemv, *args, enable_fp_fusion=False), CpuOp.STREAMED)


@blockdsl.kernel
def routed(a, slots, out, used):
    slot, i = bl.load(slots + bl.arange(0, 4))[:, None], bl.arange(0, 32)[None, :]
    bl.store(out + bl.arange(0, 4)[:, None] * 32 + i, bl.load(a + slot * 32 + i, slot < used, 9))


def test_a_gathered_row_that_is_masked_off_passes_the_quick_bounds_check(agree):
    args = small(3, 32), np.array([2, 7, 0, 7], "int32"), np.zeros((4, 32), "float32")
    agree(routed, (1,), *args, 7)
    with pytest.raises(blockdsl.KernelFault, match="offset 224 of `a`"):
        routed[(1,)](*args, 9)
    check = nodes(after("lower_accesses", routed, *args, 7), Op.IF)[1]
    assert "used" in [x.arg.name for x in toposort(check.src[:1]) if x.op is Op.PARAM]

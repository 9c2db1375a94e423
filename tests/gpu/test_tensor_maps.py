"""The tensor maps that are inferred from pointers and masks, and launches that refuse them."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from benchmarks.workloads import cases
from blockdsl.backends.nvidia.binary import PtxBinary
from tests.gpu.products import small_integers

SIZE = 32


@pytest.fixture
def maps(monkeypatch):
    """The tensor maps of each launch on `sm_90a`."""
    found, variant = [], PtxBinary.variant

    def noted(binary, args):
        chosen, tensors = variant(binary, args)
        found.append(tensors)
        return chosen, tensors

    monkeypatch.setattr(PtxBinary, "variant", noted)
    with blockdsl.use_backend("sim:sm_90a"):
        yield found


def as_mapped(array):
    return array.ctypes.data, array.shape[::-1], array.strides[-2::-1]


def test_the_maps_of_the_workloads_are_their_arrays(maps):
    product = cases.matmul(80, 48, 72, np.float16, 64, 32, 32)
    attention = cases.attention(2, 80, 32, np.float16, 64, 32, causal=True)
    for case, arrays in ((product, product.args[:3]), (attention, attention.args[1:4])):
        case.run()
        case.check()
        mapped = [(tensor.address, tensor.sizes, tensor.strides) for tensor in maps[-1]]
        assert [each for each in mapped if len(each[1]) < 4] == list(map(as_mapped, arrays))


@blockdsl.kernel
def gram(x, out, starts, shift, divisor, rows, pitch, FORM: bl.constexpr):
    """The product of a tile of `x` and its transpose, over two blocks of columns."""
    i, program = bl.arange(0, 32), bl.program_id(0)
    first = program * 32
    if FORM == "shifted":
        first += shift * 32
    if FORM == "scaled":
        first *= shift
    if FORM == "divided":
        first = program // divisor * 32
    if FORM == "loaded":
        first = bl.load(starts + program)
    if FORM == "subtracted":
        first = 32 - first
    m, acc = first + i[:, None], bl.zeros((32, 32), bl.float32)
    for k in range(0, 64, 32):
        tile = bl.load(x + m * pitch + k + i[None, :], mask=m < rows)
        acc = bl.dot(tile, tile.T, acc)
    bl.store(out + program * 1024 + i[:, None] * 32 + i[None, :], acc)


def check_gram(form, firsts, shift=0, divisor=2):
    """The argument is the middle of its allocation, so negative rows exist."""
    whole, rows = small_integers((256, 64), np.float16), 50
    out = np.zeros((3, SIZE, SIZE), np.float32)
    gram[3](whole[128:], out, np.array(firsts, np.int32), shift, divisor, rows, 64, form)
    for first, product in zip(firsts, out):
        m = first + np.arange(SIZE)
        tile = whole[128 + m].astype(float) * (m < rows)[:, None]
        np.testing.assert_array_equal(product, tile @ tile.T)


@pytest.mark.parametrize(
    "form, firsts, shift, uses_tma",
    [
        ("shifted", (0, 32, 64), 0, True),
        ("shifted", (-64, -32, 0), -2, True),
        ("scaled", (0, 0, 0), 0, True),
        ("scaled", (0, -64, -128), -2, False),
        ("divided", (0, 0, 32), 0, True),
        ("loaded", (-40, 0, 40), 0, True),
        ("subtracted", (32, 0, -32), 0, True),
    ],
)
def test_rows_before_the_argument_are_not_clipped(maps, form, firsts, shift, uses_tma):
    check_gram(form, firsts, shift)
    assert any(tensor.itemsize == 2 for tensor in maps[-1]) == uses_tma


def test_a_negative_divisor_gives_the_rows_before_the_argument(maps):
    check_gram("divided", (0, 0, -32), divisor=-2)
    assert not maps[-1]


@blockdsl.kernel
def anywhere(q, x, out, divisor, rows, columns, pitch, FORM: bl.constexpr):
    """Each program's tiles start at a quotient, along the axis that `FORM` names."""
    i, first = bl.arange(0, 64), bl.program_id(0) // (divisor - 3)
    m, n = i[:, None] + first * 64 * ("rows" in FORM), i[None, :] + first * 64 * ("columns" in FORM)
    at, mask = m * pitch + n + first * 16384 * ("batch" in FORM), (m < rows) & (n < columns)
    left, acc = bl.load(q + i[:, None] * 64 + i[None, :]), bl.zeros((64, 64), bl.float32)
    for step in range(4):
        tile = bl.load(x + at + step * 8 * pitch, mask, 0)
        if "chained" in FORM:
            acc = bl.dot(bl.dot(left, tile).to(bl.float16), tile, acc)
        else:
            acc = bl.dot(left, tile, acc)
    bl.store(out + at, acc, mask)


@pytest.mark.parametrize(
    "form, options",
    [
        ("rows", {}),
        ("columns", {"wgmma": False}),
        ("batch", {"num_warps": 8}),
        ("columns chained", {}),
        ("rows chained", {"overlap": False}),
    ],
)
@pytest.mark.parametrize("rows", [40, -64])
def test_tiles_at_negative_coordinates_are_loaded_and_stored(maps, form, options, rows):
    q, x = np.sign(small_integers((64, 64), np.float16)), small_integers((512, 128), np.float16)
    outs = np.zeros((2, 512, 128), np.float32)
    for backend, out in zip(("interpreter", "sim:sm_90a"), outs):
        with blockdsl.use_backend(backend):
            anywhere[2](q, x[256:], out[256:], 2, rows, 48, 128, form, **options)
    np.testing.assert_array_equal(outs[1], outs[0])
    assert (outs[0, :256].any() and len(maps[-1]) >= 2) == (rows > 0)


@blockdsl.kernel
def clipped_copy(x, out, divisor, rows, columns):
    m = bl.program_id(0) // (divisor - 3) * 64 + bl.arange(0, 64)[:, None]
    n = bl.arange(0, 64)[None, :]
    tile = bl.load(x + m * 64 + n, (m < rows) & (n < columns), 0)
    bl.store(out + bl.program_id(0) * 4096 + bl.arange(0, 4096).reshape(64, 64), tile)


def test_a_lone_tile_at_a_negative_row(maps):
    x, out = small_integers((128, 64), np.float16), np.ones((2, 64, 64), np.float16)
    clipped_copy[2](x[64:], out, 2, 50, 41)
    expected = x.reshape(2, 64, 64)[::-1] * (np.arange(64) < 41)
    expected[0, 50:] = 0
    np.testing.assert_array_equal(out, expected)
    assert [len(tensor.sizes) for tensor in maps[-1]] == [2, 4]


@blockdsl.kernel
def banded(a, b, out, M, N, K, WRAPS: bl.constexpr):
    """Tiles in bands of two rows. A program past the last tile gets a negative column."""
    program, down, across = bl.program_id(0), bl.cdiv(M, 64), bl.cdiv(N, 64)
    top, within = program // (2 * across) * 2, program % (2 * across)
    height, i = min(down - top, 2), bl.arange(0, 64)
    m, n = (top + within % height) * 64 + i[:, None], within // height * 64 + i[None, :]
    acc, is_spare = bl.zeros((64, 64), bl.float32), program >= down * across
    for k in range(0, K if WRAPS == "masked" else bl.where(is_spare, 0, K), 64):
        left = bl.load(a + m * K + k + i[None, :], m < M, 0)
        at = b + (k + i[:, None]) * N + (n % N if WRAPS else n)
        acc += bl.dot(left, bl.load(at, ~is_spare if WRAPS == "masked" else None))
    bl.store(out + m * N + n, acc, (m < M) & (n < N))


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize("wraps", ["", "no iterations", "masked"])
def test_spare_programs_that_access_nothing_do_not_fault(target, wraps):
    a, b = small_integers((192, 128), np.float16), small_integers((128, 128), np.float16)
    out = np.zeros((192, 128), np.float32)
    with blockdsl.use_backend(f"sim:{target}"):
        banded[12](a, b, out, 192, 128, 128, wraps)
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float))


@blockdsl.kernel
def sum_of_tiles(x, out, M, N):
    source, total = bl.make_tensor_descriptor(x, [M, N], [N, 1], [128, 128]), 0.0
    for j in bl.static_range(4):
        total += source.load([j * 128, 0])
    bl.store(out + bl.arange(0, 128), bl.sum(total, 0))


def test_tiles_that_do_not_fit_in_shared_memory_go_without_tma(maps):
    x, out = small_integers((500, 36), np.float32), np.zeros(128, np.float32)
    sum_of_tiles[1](x, out, *x.shape, num_warps=16)
    np.testing.assert_array_equal(out, np.pad(x.sum(0), (0, 92)))


@blockdsl.kernel
def chosen_rows(x, out, parts, batch, M, N):
    source = bl.make_tensor_descriptor(x, [2, M, N], [M * N, N, 1], [1, 64, 64])
    i = bl.arange(0, 64)
    tile = source.load([bl.load(batch), bl.sum(bl.load(parts + bl.arange(0, 512))), 0])
    bl.store(out + i[:, None] * 64 + i[None, :], tile.reshape(64, 64))


@pytest.mark.parametrize("batch", [-1, 1, 2])
def test_coordinates_from_a_load_and_from_a_reduction(maps, batch):
    x, out = small_integers((2, 80, 40), np.float16), np.ones((64, 64), np.float16)
    parts = (np.arange(512) % 25 == 0).astype(np.int32)
    chosen_rows[1](x, out, parts, np.array([batch], np.int32), 80, 40)
    expected = np.zeros_like(out)
    expected[:59, :40] = x[1, 21:] * (batch == 1)
    np.testing.assert_array_equal(out, expected)
    assert len(maps[-1]) == 1


def test_a_batch_past_the_array_is_a_fault(maps):
    case = cases.attention(2, 64, 32, np.float16, 64, 32, causal=False)
    q, k, *rest = case.args
    with pytest.raises(blockdsl.KernelFault, match="`k`"):
        case.kernel[case.grid](q, k[:1].copy(), *rest, **case.meta)
    assert maps[-1]

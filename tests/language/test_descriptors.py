"""Tensor descriptors and block pointers."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.language import TensorDescriptor
from tests.language.harness import assert_same, name, offsets, refused, sample

row_major = bl.constexpr_function(offsets)


def window(a, start, shape, fill):
    """Return the block of `a` at `start`, padded with `fill`."""
    padded = np.pad(a, 32, constant_values=fill)
    return padded[tuple(slice(32 + at, 32 + at + size) for at, size in zip(start, shape))]


@blockdsl.kernel
def read_and_mark(source, target, out, start):
    block = source.load(start)
    bl.store(out + row_major(source.block_shape), block)
    bl.store_tensor_descriptor(target, start, bl.full(block.shape, 7, bl.int32))


@pytest.mark.parametrize(
    ("dtype", "shape", "block", "start", "padding"),
    [
        (np.int8, (21,), (16,), (16,), "zero"),
        (np.float16, (5, 20), (4, 16), (-1, 8), "nan"),
        (np.float32, (3, 2, 6), (2, 1, 8), (2, 1, -4), "zero"),
        (np.float64, (4, 4), (2, 2), (9, 0), "nan"),
    ],
)
def test_a_host_descriptor_pads_loads_and_drops_stores(
    backend, dtype, shape, block, start, padding
):
    inside = tuple(map(slice, shape))
    whole = sample(dtype, (*shape[:-1], 32))
    marked, out = np.zeros_like(whole), np.ones(block, dtype)
    source = TensorDescriptor.from_tensor(whole[inside], block, padding)
    read_and_mark[1](source, TensorDescriptor.from_tensor(marked[inside], block), out, start)
    assert_same(out, window(whole[inside], start, block, np.nan if padding == "nan" else 0))
    wanted = np.zeros_like(whole)
    wanted[inside][tuple(slice(max(0, at), at + size) for at, size in zip(start, block))] = 7
    assert_same(marked, wanted)


@blockdsl.kernel
def matmul_by_descriptors(a, b, c, m, n, k):
    a = bl.make_tensor_descriptor(a, [m, k], [k, 1], [16, 16])
    b = bl.make_tensor_descriptor(b, [k, n], [n, 1], [16, 16])
    c = bl.make_tensor_descriptor(c, [m, n], [n, 1], [16, 16])
    row, column = bl.program_id(0) * 16, bl.program_id(1) * 16
    total = bl.zeros(c.block_shape, bl.float32)
    for step in range(0, a.shape[1], 16):
        total += a.load([row, step]) @ bl.load_tensor_descriptor(b, [step, column])
    c.store([row, column], total.to(c.dtype))


@blockdsl.kernel
def matmul_by_block_pointers(a, b, c, m, n, k):
    row, column = bl.program_id(0) * 16, bl.program_id(1) * 16
    a = bl.make_block_ptr(a, (m, k), (k, 1), (row, 0), (16, 16), (1, 0))
    b = bl.make_block_ptr(b, (n, k), (1, n), (column, 0), (16, 16), (0, 1))
    c = bl.make_block_ptr(c, (m, n), (n, 1), (row, column), (16, 16), (1, 0))
    total = bl.zeros((16, 16), bl.float32)
    for _ in range(0, k, 16):
        left = bl.load(a, boundary_check=(0, 1), padding_option="zero")
        total += left @ bl.load(b, boundary_check=(0, 1)).T
        a, b = bl.advance(a, (0, 16)), b.advance((0, 16))
    bl.store(c, total.to(c.dtype.element_ty), boundary_check=(0, 1))


@pytest.mark.parametrize("matmul", [matmul_by_descriptors, matmul_by_block_pointers])
def test_a_product_with_ragged_edges(backend, matmul):
    a, b = sample(np.float16, (19, 40), limit=3), sample(np.float16, (40, 24), 1, limit=3)
    c = np.zeros((19, 24), np.float16)
    matmul[2, 2](a, b, c, 19, 24, 40)
    assert_same(c, a @ b)


def test_a_block_pointer_checks_only_the_axes_listed(backend):
    @blockdsl.kernel
    def corner(source, out):
        pointer = bl.make_block_ptr(source, (3, 3), (8, 1), (1, -1), (4, 4), (1, 0))
        bl.store(out + row_major((4, 4)), pointer.load(boundary_check=(1,), padding_option="nan"))

    a, out = sample(np.float32, (8, 8)), np.zeros((4, 4), np.float32)
    corner[1](a, out)
    assert_same(out, window(a[:, :3], (1, -1), (4, 4), np.nan))


def test_rows_are_gathered_and_scattered(backend):
    @blockdsl.kernel
    def move(source, target, rows):
        at = bl.load(rows + bl.arange(0, 8))
        target.scatter(source.gather(at, 4), 7 - at, 0)

    a, b = sample(np.int32, (6, 8)), np.full((8, 8), -1, np.int32)
    rows = np.array([5, 0, 7, 2, -1, 1, 3, 9], np.int32)
    move[1](*(TensorDescriptor.from_tensor(x, (1, 8)) for x in (a, b)), rows)
    wanted = window(a, (0, 4), (8, 8), 0)
    wanted[[4, 6]] = -1
    assert_same(b, wanted[::-1])


@pytest.mark.parametrize("dtype", [np.uint32, np.float32], ids=name)
def test_descriptor_atomics(backend, dtype):
    @blockdsl.kernel
    def combine(cells, KINDS: bl.constexpr):
        value = bl.arange(0, 8)[None, :] + bl.program_id(0)
        for row, kind in enumerate(KINDS):
            getattr(cells, "atomic_" + kind)([row, 0], value)

    folds = {"add": np.add, "max": np.maximum, "min": np.minimum}
    if dtype is np.uint32:
        folds |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    cells, values = np.full((len(folds), 8), 3, dtype), np.arange(7, dtype=dtype)
    combine[2](TensorDescriptor.from_tensor(cells[:, :6], (1, 8)), tuple(folds))
    for row, fold in zip(cells, folds.values()):
        np.testing.assert_array_equal(row, [*fold(fold(values[:6], 3), values[1:]), 3, 3])


def test_a_host_descriptor_may_change_between_launches(backend):
    a, out = np.arange(1, 17, dtype=np.int32), np.zeros(8, np.int32)
    source, target = (TensorDescriptor(array, [8], [1], [8]) for array in (a, a.copy()))
    for size, start in [(8, 0), (8, 0), (8, 0), (5, 0), (5, 8)]:
        source.shape[0], source.base = size, a[start:] if start else a
        read_and_mark[1](source, target, out, (0,))
        assert_same(out, window(a[start : start + size], (0,), (8,), 0))
    source.base = a[1:]
    with pytest.raises(ValueError, match="aligned"):
        read_and_mark[1](source, target, out, (0,))


def test_rounding_to_tf32(backend):
    a = np.array([1 + 2**-11, 1 + 3 * 2**-11, -1 - 2**-11 - 2**-20, np.nan], np.float32)
    source, out = TensorDescriptor.from_tensor(a, [4], round_f32_to_tf32=True), np.zeros_like(a)
    read_and_mark[1](source, TensorDescriptor.from_tensor(a.copy(), [4]), out, (0,))
    assert_same(out, a.astype(np.float16).astype(np.float32))


@pytest.mark.parametrize(
    ("message", "array", "block", "padding"),
    [
        ("last stride must be 1", np.zeros((8, 8), np.int32).T, (4, 4), "zero"),
        ("multiple of 16 bytes", np.zeros((8, 6), np.int32), (4, 4), "zero"),
        ("base must be aligned", np.zeros(8, np.int32)[1:], (4,), "zero"),
        ("must have one length", np.zeros(8, np.int32), (4, 4), "zero"),
        ("not a power of two", np.zeros(8, np.int32), (6,), "zero"),
        ("no NaN", np.zeros(8, np.int32), (4,), "nan"),
    ],
)
def test_bad_host_descriptors(message, array, block, padding):
    with pytest.raises(ValueError, match=message):
        TensorDescriptor.from_tensor(array, block, padding)


def line(p):
    return bl.make_tensor_descriptor(p, [64], [1], [8])


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("`offsets` needs 1 integer scalars", lambda p: line(p).load([0, 0])),
        ("cannot pick rows", lambda p: line(p).gather(bl.arange(0, 8), 0)),
        ("does not broadcast", lambda p: line(p).store([0], bl.arange(0, 16))),
        ("multiple of 16 bytes", lambda p: bl.make_tensor_descriptor(p, [4, 4], [5, 1], [4, 4])),
        ("takes a block pointer", lambda p: bl.advance(p, [1])),
        ("is for block pointers", lambda p: bl.load(p, boundary_check=(0,))),
        ("not `mask`", lambda p: bl.load(bl.make_block_ptr(p, [8], [1], [0], [8], [0]), True)),
    ],
)
def test_refusals(message, function):
    refused(message, function)

"""The tensors that bulk copies find behind pointers and masks, and launches that refuse them."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from benchmarks.workloads import cases
from blockdsl.backends.nvidia.binary import PtxBinary
from tests.simt.products import small_integers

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
        assert mapped == list(map(as_mapped, arrays))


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
    "form, firsts, shift, bulk",
    [
        ("shifted", (0, 32, 64), 0, True),
        ("shifted", (-64, -32, 0), -2, True),
        ("scaled", (0, 0, 0), 0, True),
        ("scaled", (0, -64, -128), -2, False),
        ("divided", (0, 0, 32), 0, True),
        ("loaded", (-40, 0, 40), 0, False),
        ("subtracted", (32, 0, -32), 0, False),
    ],
)
def test_rows_before_the_argument_are_not_clipped(maps, form, firsts, shift, bulk):
    check_gram(form, firsts, shift)
    assert any(tensor.itemsize == 2 for tensor in maps[-1]) == bulk


def test_a_negative_divisor_is_a_fault_and_not_zeros(maps):
    with pytest.raises(blockdsl.KernelFault, match="negative divisor"):
        check_gram("divided", (0, 0, -32), divisor=-2)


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

"""A sum of broadcast products becomes a dot that is at least as exact."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.ir.dtypes import fp16, fp32, i8, i32
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import toposort
from tests.gpu.stages import after


@blockdsl.kernel
def product(a, b, out, FORM: bl.constexpr, M: bl.constexpr):
    x = bl.load(a + bl.arange(0, M * 16)).reshape(M, 16)
    y = bl.load(b + bl.arange(0, 16 * 32)).reshape(16, 32)
    if FORM == "plain":
        total = bl.sum(x[:, :, None] * y[None], 1)
    elif FORM == "widened":
        wide: bl.constexpr = out.dtype.element_ty
        total = bl.sum(y.to(wide)[None] * x[:, :, None].to(wide), 1, keep_dims=True)
    elif FORM == "k last":
        total = bl.sum(x[:, None, :] * y.T[None], 2, dtype=bl.float32)
    elif FORM == "k first":
        total = bl.sum(x.T[:, None, :] * y[:, :, None], 0).T
    elif FORM == "permuted":
        total = bl.sum((x[:, :, None] * y[None]).permute(1, 2, 0), 0).T
    elif FORM == "batches":
        both = bl.join(y, y).permute(2, 0, 1)
        total = bl.sum(x.reshape(2, M // 2, 16, 1) * both[:, None], 2)
    else:
        terms = x[:, :, None] * y[None]
        total = bl.sum(terms, 1) + bl.max(terms, 1) * 0
    bl.store(out + bl.arange(0, M * 32), total.reshape(M * 32))


def arguments(form, dtype, rows=16):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in ((rows, 16), (16, 32)))
    return a, b, np.zeros((rows, 32), np.int32 if a.dtype.kind == "i" else np.float32), form, rows


def dots(args, target="sm_80", **options):
    program, _ = after("sums_to_dots", product, args, target, **options)
    return [node for node in toposort([program.body]) if node.op is Op.DOT]


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize(
    "form, dtype, operand",
    [
        ("plain", np.float32, fp32),
        ("plain", np.int32, i32),
        ("widened", np.float16, fp16),
        ("widened", np.int8, i8),
        ("k last", np.float16, fp16),
        ("k first", np.float32, fp32),
        ("permuted", np.float32, fp32),
        ("batches", np.float32, fp32),
    ],
)
def test_each_spelling_is_a_dot(form, dtype, operand, target):
    a, b, out, *_ = args = arguments(form, dtype)
    [dot] = dots(args, target)
    assert (dot.src[0].dtype, dot.arg.precision) == (operand, "ieee")
    with blockdsl.use_backend(f"sim:{target}"):
        product[1](*args)
    np.testing.assert_array_equal(out, a.astype(out.dtype) @ b.astype(out.dtype))


def test_no_bit_of_an_operand_is_lost():
    a, b, out, *_ = args = arguments("plain", np.float32)
    a[:], b[:] = np.eye(16), b + 2.0**-19
    with blockdsl.use_backend("sim:sm_80"):
        product[1](*args)
    np.testing.assert_array_equal(out, b)
    [dot] = dots(arguments("widened", np.float16), "gfx90a")  # It would flush subnormal halves.
    assert dot.src[0].dtype is fp32


def test_a_sum_stays_where_a_dot_would_round_otherwise_or_be_slower():
    assert not dots(arguments("plain", np.float32), enable_fp_fusion=False)
    assert not dots(arguments("plain", np.int8))  # Its products wrap.
    assert not dots(arguments("plain", np.float32, rows=2))
    assert not dots(arguments("used twice", np.float32))


def test_multiply_adds_stand_between_the_loads_of_their_operands():
    ptx = product.compile(*arguments("plain", np.float32, rows=128), target="sm_80").asm["ptx"]
    before, _, rest = ptx.partition("fma.rn")
    assert before.count("ld.shared") < rest.count("ld.shared")

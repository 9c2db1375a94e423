"""Kernels that Triton takes are taken, and read as it reads them."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.kernel_files import load_module

PRELUDE = """
import collections, enum
from blockdsl.language.core import get_int_dtype
Pair = collections.namedtuple("Pair", "a b")
Mode = enum.Enum("Mode", "A B")
A, B = bl.constexpr(Mode.A), bl.constexpr(Mode.B)

@bl.aggregate
class Flag:
    x: bl.tensor
    @blockdsl.kernel
    def __not__(self): return "negated"
    @blockdsl.kernel
    def logical_and(self, other): return other

@blockdsl.kernel
def k(out, n, N: bl.constexpr):
    i = bl.arange(0, 4)
"""
TRUE = [
    "isinstance(N.type, bl.constexpr_type) and N.type.value == 7",
    "N.type != bl.int32 and 'a'.type == bl.constexpr_type('a')",
    "(n, N).type == bl.tuple_type([bl.int32, bl.constexpr_type(7)])",
    "(n, (i,)).type[1][0] == i.type and hasattr((), 'type')",
    "Pair(n, n).type.fields == ['a', 'b'] and str(Pair(n, n).type) == '[a:int32,b:int32]'",
    "A.value == A != B.value and A.value in (B, A) and A.value.value == A.value == 1",
    "(n, i).values[1] is i",
    "Flag(n).type == Flag(n + 1).type != Flag(i).type",
    "(not Flag(n)) == 'negated' and (Flag(n) and 5) == 5",
    "isinstance(i.type, bl.dtype) and isinstance(Flag(n), bl.core.base_value)",
    "i.dtype.kind() == bl.dtype.KIND.INTEGRAL != bl.float16.kind()",
    "hasattr(i.dtype, 'int_bitwidth') and not hasattr(bl.float16, 'int_bitwidth')",
    "not hasattr(i.dtype, 'fp_mantissa_width')",
    "bl.core.get_int_dtype(16, False) == get_int_dtype(16, False) == bl.core.uint16",
    "bl.standard._log2(N + 1) == 3 and bl.standard.zeros is bl.zeros",
    "bl.static_assert(N == 7, not_defined) is None",
]


@pytest.fixture(autouse=True)
def on_the_interpreter():
    with blockdsl.use_backend("interpreter"):
        yield


def run(tmp_path, body, n=2):
    out = np.zeros(4, np.int32)
    load_module(tmp_path, PRELUDE + "".join(f"    {line}\n" for line in body)).k[1](out, n, 7)
    return out.tolist()


@pytest.mark.parametrize("claim", TRUE)
def test_what_a_kernel_can_ask_of_its_values(claim, tmp_path):
    assert run(tmp_path, [f"bl.store(out + i, 1 if {claim} else 2)"]) == [1] * 4


def test_tritons_private_combiner_keeps_the_first_index(tmp_path):
    fold = "bl.reduce((i // 2, i), 0, bl.standard._argmax_combine_tie_break_left)"
    assert run(tmp_path, [f"bl.store(out, {fold}[1])"])[0] == 2


@pytest.mark.parametrize(
    "body",
    [
        ["bl.static_assert(n == 1)", "bl.store(out, 5)"],
        ["bl.store(out + bl.arange(0, n), 5)"],
        ["for j in bl.static_range(n): bl.store(out + j, 5)"],
        ["x = 5 if n == 1 else i", "bl.store(out, x)"],
    ],
    ids=["assertion", "block size", "unrolling", "branch"],
)
def test_an_argument_that_is_1_is_a_constant_where_it_must_be(body, tmp_path):
    assert run(tmp_path, body, 1) == [5, 0, 0, 0]
    with pytest.raises(blockdsl.CompilationError):
        run(tmp_path, body, 2)


@blockdsl.kernel
def halve(out, n, stride):
    bl.static_print("once")
    bl.static_assert(stride == 1)
    bl.store(out, -n // 2)


def test_the_other_arguments_that_are_1_stay_tensors(capsys):
    out = np.ones(1, np.int32)
    halve[1](out, 1, 1)
    assert out[0] == 0 and capsys.readouterr().out == "once\n"  # a constant would give -1


@blockdsl.kernel
def walk(source: bl.const, target: "bl.const", out, n, WRITE: bl.constexpr):
    at = target
    for _ in range(n):
        at += 1
    bl.store(out + bl.load(source), bl.atomic_load(at))
    if WRITE == "store":
        bl.store(bl.where(n > 0, out, at), 1)
    elif WRITE == "atomic":
        bl.atomic_add(source + bl.arange(0, 2), 1)


def test_a_const_pointer_cannot_be_written_through():
    zeros, fives, out = np.zeros(4, np.int32), np.full(4, 5, np.int32), np.zeros(1, np.int32)
    walk[1](zeros, fives, out, 2, None)
    assert out[0] == 5
    for write, name in (("store", "target"), ("atomic", "source")):
        with pytest.raises(blockdsl.CompilationError, match=f"writes through `{name}`"):
            walk[1](zeros, fives, out, 2, write)

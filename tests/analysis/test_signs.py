"""Which values could make an index negative, and which bounds on arguments rule that out."""

import pytest

from blockdsl.analysis.signs import HASH_FACTOR, is_nonnegative, params_proving_sign, sign_sources
from blockdsl.ir.dtypes import i32
from blockdsl.ir.ops import Op, Param
from blockdsl.ir.uop import Graph, Type, UOp


@pytest.fixture
def scalars():
    with Graph().active():
        params = [UOp(Op.PARAM, Type(i32), (), Param(at, name)) for at, name in enumerate("nm")]
        yield UOp(Op.PROGRAM_ID, Type(i32), (), 0), *params


def test_the_sign_is_followed_past_overflow_and_divisors(scalars):
    pid, n, m = scalars
    index = pid // n * 128 + m
    assert not is_nonnegative(pid // n * 128)
    assert [x for x in sign_sources([index]) if not is_nonnegative(x)] == [m]


def test_the_search_ends_at_a_difference_a_hash_or_where_it_is_told_to(scalars):
    pid, n, _ = scalars
    for index in (pid - n, pid * HASH_FACTOR):
        assert sign_sources([index]) == [index]
    assert sign_sources([pid // n], stop=lambda node: node.op is Op.IDIV) == [pid // n]


def test_bounded_arguments_prove_a_sign_only_if_nothing_can_overflow(scalars):
    pid, n, m = scalars
    assert params_proving_sign(pid % n // m, 1000) == [m]
    assert params_proving_sign(n * m, 1000) == [n, m]
    assert params_proving_sign(n * m, 1 << 20) is None

"""Which multiplications FMA contraction fuses, under each policy."""

import pytest

from blockdsl.ir.dtypes import PointerType, fp32, i32
from blockdsl.ir.ops import Op, Rounding
from blockdsl.ir.uop import Graph
from blockdsl.passes.contraction import ContractionPolicy, contract_fmas
from tests.ir.programs import param, program, store


@pytest.fixture
def abc():
    with Graph().active():
        yield [param(name, fp32) for name in "abc"]


def contracted(*values, round_the_rest=False, negated_factor=0):
    stores = [store(param("out", PointerType(value.dtype)), value) for value in values]
    result = contract_fmas(program(*stores), ContractionPolicy(round_the_rest, negated_factor))
    return [effect.src[2] for effect in result.body.effects]


def test_either_operand_of_a_sum_or_difference_fuses(abc):
    a, b, c = abc
    assert contracted(a * b + c) == contracted(c + a * b) == [a.mulacc(b, c)]
    assert contracted(a * b - c) == [a.mulacc(b, -c)]
    assert contracted(c - a * b, negated_factor=0) == [(-a).mulacc(b, c)]
    assert contracted(c - a * b, negated_factor=1) == [a.mulacc(-b, c)]
    assert contracted((a * b + c) * a + b * c) == [a.mulacc(b, c).mulacc(a, b * c)]


def test_a_multiplication_with_two_uses_stays(abc):
    a, b, c = abc
    assert contracted(a * b + c, a * b) == [a * b + c, a * b]
    assert contracted(a * b + a * b) == [a * b + a * b]
    rounded = (a * b).alu(Op.ADD, c, arg=Rounding.NEAREST)
    assert contracted(a * b + c, a * b, round_the_rest=True) == [rounded, a * b]


def test_explicit_roundings_and_integers_stay(abc):
    (a, b, c), i = abc, param("i", i32)
    nearest = Rounding.NEAREST
    for value in (
        a.alu(Op.MUL, b, arg=nearest) + c,
        (a * b).alu(Op.ADD, c, arg=nearest),
        i * i + i,
    ):
        assert contracted(value) == [value]

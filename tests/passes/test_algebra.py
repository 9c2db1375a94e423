"""Every algebraic rule, against the values of random expressions."""

from collections import Counter

import numpy as np
import pytest

from blockdsl.ir import numerics
from blockdsl.ir.dtypes import FLOATS, INTS, fp32, i32, u1
from blockdsl.ir.ops import Op, Param
from blockdsl.ir.pattern import Rules
from blockdsl.ir.rewrite import rewrite
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Graph, Type, UOp, iota
from blockdsl.ir.verify import node_problem
from blockdsl.passes.simplify import algebra
from tests.passes.expressions import Expressions, Values


def assert_same(before, after, values, why):
    assert after.type == before.type, why
    a, b = values[before], values[after]
    if before.dtype.is_floating():
        a, b = (
            np.where(np.isnan(x), np.nan, x)
            for x in (numerics.decode(y, before.dtype) for y in (a, b))
        )
        if before.op in (Op.MAX, Op.MIN):  # of 0.0 and -0.0 they give either
            a, b = np.asarray(a + 0.0), np.asarray(b + 0.0)
        a, b = a.view(np.int64), b.view(np.int64)
    assert np.array_equal(a, b), f"{why}: {before} of {before.src} became {after} of {after.src}"


def check_rules(seed, fired):
    draw = Expressions(seed)
    samples = [Values(draw, wild) for wild in (0.1, 0.4, 0.8)]

    def checked(function):
        def rule(node, **captures):
            result = function(node, **captures)
            if result is not None:
                fired[function] += 1
                assert node_problem(result) is None
                for values in samples:
                    assert_same(node, result, values, f"seed {seed}, {function.__name__}")
            return result

        return rule

    rules = Rules()
    rules.rules = [(pattern, checked(function)) for pattern, function in algebra.rules]
    roots = [
        draw.any(draw.choice((*INTS, *FLOATS, u1, u1, i32)), draw.shape(), 4) for _ in range(4)
    ]
    done = {}
    for root in roots + (draw.unusual(draw.shape()) if seed % 4 == 0 else []):
        done |= {node: node for node in toposort([root]) if node.is_effect}
        rewrite(root, rules, done=done)


def test_each_rule_keeps_every_value():
    fired = Counter()
    for seed in range(300):
        with Graph().active():
            check_rules(seed, fired)
    assert [rule.__name__ for _, rule in algebra.rules if fired[rule] < 3] == []


@pytest.fixture
def graph():
    with Graph().active():
        yield


def param(dtype, divisor=1):
    return UOp(Op.PARAM, Type(dtype), (), Param(0, "p", divisor))


def test_what_is_not_exact_on_floats_stays(graph):
    x = param(fp32)
    for node in (x + 0.0, x * 0.0, x - x, x.eq(x), ~x.lt(1.0), x / 3.0, (x + 1.0) + 2.0):
        assert rewrite(node, algebra) is node


def test_division_is_a_shift_only_where_the_sign_is_known(graph):
    pid = UOp(Op.PROGRAM_ID, Type(i32), (), 0)
    assert rewrite(pid // 8, algebra) is pid >> 3
    assert rewrite(pid % 8, algebra) is pid & 7
    assert rewrite(param(i32, 16) // 8, algebra) is param(i32, 16) >> 3
    for node in (param(i32) // 8, (pid * 3) % 8):
        assert rewrite(node, algebra) is node


def test_a_mask_that_is_always_true_vanishes(graph):
    assert rewrite(iota(64).lt(64) & iota(64).ge(0), algebra).is_const(True)
    assert rewrite(iota(64).lt(63), algebra).op is Op.CMPLT


def test_a_broadcast_comes_after_the_arithmetic(graph):
    rows, limit = iota(64).reshape((64, 1)), param(i32)
    assert rewrite(rows.expand((64, 32)).lt(limit), algebra) is rows.lt(limit).expand((64, 32))

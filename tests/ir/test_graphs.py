"""Interning, patterns, rewriting, copying and scheduling."""

import math
import types

import pytest

from blockdsl.backends.options import Options
from blockdsl.errors import Location
from blockdsl.ir.dtypes import fp16, fp32, i8, i32, u8
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.rewrite import inline, rewrite, sequence, substitute, transform
from blockdsl.ir.traverse import Schedule, all_effects, toposort, users
from blockdsl.ir.uop import Graph, Type, UOp, const, region, results_of
from blockdsl.ir.verify import verify
from blockdsl.passes.common import COMMON_PASSES
from blockdsl.passes.driver import Trace, run_passes
from tests.ir.programs import array, branch, load, loop, param, program, store


def rules_of(pattern, function):
    rules = Rules()
    rules.rule(pattern)(function)
    return rules


def test_pure_nodes_are_interned_in_one_graph_only():
    total = param("a") + 1
    assert total is param("a") + 1
    with Graph().active():
        assert total is not param("a") + 1


def test_effects_and_arguments_have_identity():
    assert load(array()) is not load(array())
    assert UOp(Op.ARG, Type(i32)) is not UOp(Op.ARG, Type(i32))


def test_constants_are_interned_by_their_bits():
    assert const(0.0, fp32) is not const(-0.0, fp32)
    assert const(math.nan, fp32) is const(math.nan, fp32)
    assert const(1, fp32) is const(1.0, fp32) is not const(1, i32)
    assert const(2049.0, fp16) is const(2048.0, fp16)
    assert (const(200, i8).arg, const(-1, u8).arg) == (-56, 255)


def test_a_location_is_no_part_of_a_nodes_identity(graph):
    graph.location = Location("k.py", 1)
    first = param("a") + 1
    graph.location = Location("k.py", 2)
    assert param("a") + 1 is first and first.loc.line == 1


def test_patterns_commute_only_where_the_op_does():
    a, one = param("a"), const(1, i32)
    for op, ways in ((Op.ADD, [{"x": a}]), (Op.SUB, [])):
        assert Pat(op, "x", Pat(Op.CONST)).matches(one.alu(op, a), {}) == ways


def test_a_name_used_twice_is_one_node():
    a, twice = param("a"), Pat(Op.SUB, "x", "x")
    assert twice.matches(a - a, {}) and not twice.matches(a - 1, {})


def test_a_rule_that_declines_lets_the_next_try():
    rules = Rules(*(rules_of(Pat(Op.ADD), lambda _, r=r: r) for r in (None, "second", "third")))
    assert rules.apply(param("a") + 1) == "second"
    assert rules.apply(param("a") - 1) is None


def test_what_a_rule_returns_is_rewritten_too_and_keeps_the_location(graph):
    rules = Rules(
        rules_of(Pat(Op.SUB, "a", "b"), lambda _, a, b: a + -b),
        rules_of(Pat(Op.NEG, "a"), lambda _, a: a * -1),
    )
    a, b = param("a"), param("b")
    graph.location = Location("k.py", 7)
    difference = a - b
    graph.location = None
    result = rewrite(difference, rules)
    assert result is a + b * -1 and result.loc.line == 7


def test_rules_that_never_end_are_caught():
    with pytest.raises(AssertionError, match="an expression of itself"):
        rewrite(-param("a"), rules_of(Pat(Op.NEG), lambda node: node + 1))


def test_new_effects_take_the_place_of_an_old_one():
    x, y, z = array("x"), array("y"), array("z")
    old = load(x)
    body = program(store(z, const(1, i32)), old, store(z, old)).body
    rules = rules_of(Pat(Op.LOAD), lambda node: load(y) + load(z) if node is old else None)
    _, a, b, last = rewrite(body, rules).effects
    assert (a.src[0], b.src[0], last.src[2]) == (y, z, a + b)


def test_a_sequence_stands_for_a_tuple():
    a = param("a")
    choice = branch(a.lt(0), ([], [a, a + 1]), ([], [a, a]))
    body = program(choice, store(array(), results_of(choice)[1])).body
    rules = rules_of(Pat(Op.IF), lambda node: sequence([], node.regions[0].results))
    (only,) = rewrite(body, rules).effects
    assert only.src[2] is a + 1


def test_substitute_shares_the_effects_that_it_leaves_alone():
    a, first = param("a"), load(array())
    (body,) = substitute([program(first, store(array(), first + a)).body], {a: a + 1})
    assert body.effects[0] is first and body.effects[1].src[2] is first + (a + 1)


def test_transform_sees_each_old_node_once():
    a = param("a")
    assert (
        transform((a + 1) * 2, lambda old, new: new + 1 if old is a + 1 else None)
        is (a + 1 + 1) * 2
    )


def test_inline_copies_a_regions_own_effects_only():
    outside, arg = load(array()), UOp(Op.ARG, Type(i32))
    inner = loop(param("n"), [], lambda i: ([store(array(), outside + i)], []))
    body = region([arg], [inner], [arg + outside])
    copies = [inline(body, [const(value, i32)]) for value in (1, 2)]
    assert [results for _, results in copies] == [[const(v, i32) + outside] for v in (1, 2)]
    assert len({effects[0].body.args[0] for effects, _ in copies} | {inner.body.args[0]}) == 3
    verify(program(outside, *copies[0][0], *copies[1][0]))


def test_inline_shares_an_outside_effect_that_uses_one_of_the_regions():
    fallback = load(array())
    outside = load(array()).with_operands(other=fallback)
    (copy,), results = inline(region((), [fallback], [outside]), ())
    assert copy is not fallback
    assert results == [outside]


def test_traversals_keep_program_order():
    first, second, third = load(array()), load(array()), load(array())
    repeated = loop(first, [], lambda _: ([second], []))
    body = program(first, repeated, third).body
    assert list(all_effects(body)) == [first, repeated, second, third]
    assert users(toposort([body]))[first] == [repeated, body]


def test_the_schedule_hoists_from_loops_and_sinks_into_branches():
    a, made = param("a"), {}

    def iteration(i):
        made.update(invariant=a * 3, varying=i * 5, shared=i * 7)
        then = [store(array(), made["invariant"] + made["varying"] + made["shared"])], []
        return [branch(i.lt(a), then, ([store(array(), made["shared"])], []))], []

    body = program(repeated := loop(a, [], iteration)).body
    schedule, then = Schedule(body), repeated.body.effects[0].regions[0]
    assert [schedule.region_of[node] for node in made.values()] == [body, then, repeated.body]
    assert schedule.encloses(body, then) and not schedule.encloses(then, body)
    assert schedule[body].index(made["invariant"]) < schedule[body].index(repeated)


def test_a_chain_of_ten_thousand_operations_needs_no_stack():
    value = param("a")
    for step in range(5000):
        value = (value + param("b")) ^ step
    long = program(store(array().index(value), value))
    context = types.SimpleNamespace(options=Options())
    (only,) = run_passes(long, COMMON_PASSES, context, Trace(verify=True)).body.effects
    assert len(toposort([only])) > 10_000

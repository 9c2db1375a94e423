"""Named operands, memory effects, and the source lines of changed nodes."""

import pytest

from blockdsl.errors import Location
from blockdsl.ir.declaration import GLOBAL
from blockdsl.ir.dtypes import fp32, i32, u1
from blockdsl.ir.ops import Access, Atomic, Op, Print
from blockdsl.ir.rewrite import substitute, transform
from blockdsl.ir.uop import VOID, Type, UOp, const, iota, located, location_of
from blockdsl.ir.verify import node_problem
from tests.ir.programs import array, load, loop, param, store


def test_operands_are_found_by_name_on_both_sides_of_a_star():
    n, a, b = param("n"), const(1, i32), const(2, i32)
    for initial in ((), (a,), (a, b)):
        made = loop(n, initial, lambda _, *carried: ([], carried))
        assert made.operand("trip_count") is n and made.operand("body") is made.body
        assert made.operands("initial") == initial
        assert made.operands("initial", "trip_count") == (*initial, n)
    assert made.with_operands(trip_count=a, initial=(b, a)).src == (a, b, a, made.body)


def test_ops_state_their_memory_effects():
    assert {op for op in Op if GLOBAL in op.writes} == {Op.STORE, Op.ATOMIC, Op.CUSTOM_EFFECT}
    assert {op for op in Op if GLOBAL in op.reads} == {Op.LOAD, Op.ATOMIC, Op.CUSTOM_EFFECT}


MALFORMED = {
    "has 2 sources": lambda x: x.with_src(x.src[:2]),
    "has 4 sources": lambda x: x.with_src((*x.src, x.src[2])),
    "needs an argument": lambda x: x.replace(arg=Print("")),
    "does not fit": lambda x: x.with_operands(other=const(0, fp32)),
}


@pytest.mark.parametrize("problem", MALFORMED)
def test_a_node_is_checked_against_its_declaration(problem):
    assert node_problem(load(array())) is None
    assert problem in node_problem(MALFORMED[problem](load(array())))


def test_only_a_compare_and_swap_has_an_expected_value():
    src = (array(), const(True, u1), const(1, i32), const(0, i32))
    for kind, count in (("add", 3), ("cas", 4)):
        assert node_problem(UOp(Op.ATOMIC, Type(i32), src[:count], Atomic(kind))) is None
        assert node_problem(UOp(Op.ATOMIC, Type(i32), src[: 7 - count], Atomic(kind)))


def test_a_changed_node_keeps_its_source_line(graph):
    x, y = array(), array("y", 1)
    graph.location = own = Location("k.py", 3)
    old = store(x, const(1, i32))
    graph.location = Location("k.py", 9)
    copies = [
        old.with_src((y, *old.src[1:])),
        old.with_operands(pointer=y),
        old.replace(arg=Access(".cg")),
        *substitute([old], {x: y}),
        transform(old, lambda was, _: UOp(Op.BARRIER, VOID) if was is old else None),
    ]
    assert old not in copies
    assert [copy.loc for copy in copies] == [own] * 5


def test_new_nodes_take_the_line_of_the_node_that_they_are_made_for(graph):
    olds = []
    for line in (1, 2):
        graph.location = Location("k.py", line)
        olds.append(iota(1 << line))
    graph.location = Location("k.py", 9)
    assert [(old + 1).loc.line for old in located(olds)] == [1, 2]
    with location_of(olds[0]):
        assert iota(16).loc.line == 1
    assert iota(32).loc.line == 9

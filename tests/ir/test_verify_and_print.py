import pytest

from blockdsl.errors import Location
from blockdsl.ir.dtypes import fp32, i32, i64
from blockdsl.ir.ops import Accuracy, Op, Pick, Print
from blockdsl.ir.printer import format_program
from blockdsl.ir.uop import VOID, Type, UOp, const, iota, results_of
from blockdsl.ir.verify import InvalidProgram, verify
from tests.ir.programs import array, branch, load, loop, param, program, store

ILL_TYPED = {
    "mixed dtypes": lambda a: UOp(Op.ADD, a.type, (a, a.cast(i64))),
    "mixed shapes": lambda a: UOp(Op.ADD, a.type, (a, iota(8))),
    "a sum of bools": lambda a: a.lt(0) + a.lt(1),
    "a shift of floats": lambda a: a.cast(fp32) << 1,
    "a root of integers": lambda a: a.alu(Op.SQRT),
    "a choice by a number": lambda a: UOp(Op.WHERE, a.type, (a, a, a)),
    "a bitcast that widens": lambda a: a.bitcast(i64),
    "a float offset": lambda a: array().index(a.cast(fp32)).bitcast(i64),
    "a reshape that grows": lambda a: a.reshape((8,)),
    "an expand of a long axis": lambda a: a.expand((8,)),
    "a pick outside": lambda a: UOp(Op.SHRINK, Type(i32, (1,)), (a,), Pick(0, 4)),
    "a dot of the wrong depth": lambda a: UOp(
        Op.DOT,
        Type(i32, (2, 2)),
        (a.reshape((2, 2)), a.reshape((4, 1)), a.reshape((2, 2))),
        Accuracy(),
    ),
}


def keep(value):
    """An effect that takes a value of any type."""
    return UOp(Op.PRINT, VOID, (value,), Print(""))


@pytest.mark.parametrize("what", ILL_TYPED)
def test_the_verifier_refuses_wrong_types(what):
    verify(program(keep(iota(4))))
    with pytest.raises(InvalidProgram, match="does not fit"):
        verify(program(keep(ILL_TYPED[what](iota(4)))))


def test_the_verifier_refuses_control_flow_that_changes_a_type():
    a = param("a")
    for wrong in (
        loop(a, [a], lambda _, x: ([], [x.cast(i64)])),
        branch(a.lt(0), ([], [a]), ([], [a.cast(i64)])),
        branch(iota(4).lt(0), ([], []), ([], [])),
    ):
        with pytest.raises(InvalidProgram, match="does not fit"):
            verify(program(wrong))


def test_the_verifier_refuses_a_value_outside_its_scope():
    value = load(array())
    repeated = loop(param("n"), [], lambda _: ([value], []))
    for effects in (
        [keep(value), value],
        [repeated, keep(value)],
        [repeated, keep(repeated.body.args[0])],
    ):
        with pytest.raises(InvalidProgram, match="does not exist"):
            verify(program(*effects))
    with pytest.raises(InvalidProgram, match="stands twice"):
        verify(program(value, value))


def test_a_program_prints_in_schedule_order(graph):
    x, n = array(), param("n", position=1)
    graph.location = Location("/somewhere/sum.py", 3)

    def iteration(i, total):
        value = load(x.index(i))
        return [value], [total + value * (n + 1)]

    summed = loop(n, [const(0, i32)], iteration)
    graph.location = Location("/somewhere/sum.py", 4)
    text = format_program(program(summed, store(x, results_of(summed)[0]), params=[x, n]))
    assert [" ".join(line.split()) for line in text.splitlines()] == [
        "kernel k(x: *i32, n: i32) {",
        "%0 = add n, 1 : i32 # sum.py:3",
        "%1 = for n, 0",
        "(%2: i32, %3: i32) {",
        "%4 = index x, %2 : *i32",
        "%5 = load %4, True, 0 : i32",
        "%6 = mul %5, %0 : i32",
        "%7 = add %3, %6 : i32",
        "yield %7",
        "}",
        "store x, True, %1.0 # sum.py:4",
        "}",
    ]

"""Small programs, built by hand inside `Graph().active()`."""

from blockdsl.ir.dtypes import PointerType, i32, pointee, u1
from blockdsl.ir.ops import Access, Loop, Op, Param
from blockdsl.ir.uop import VOID, Program, Type, UOp, const, current_graph, region


def param(name, dtype=i32, position=0):
    return UOp(Op.PARAM, Type(dtype), (), Param(position, name))


def array(name="x", position=0):
    return param(name, PointerType(i32), position)


def load(pointer):
    other = const(0, pointee(pointer.dtype), pointer.shape)
    return UOp(Op.LOAD, other.type, (pointer, const(True, u1, pointer.shape), other), Access())


def store(pointer, value):
    return UOp(Op.STORE, VOID, (pointer, const(True, u1, pointer.shape), value), Access())


def loop(trip_count, initial, iteration):
    """Return a FOR. `iteration(counter, *carried)` returns the body's effects and results."""
    args = [UOp(Op.ARG, value.type) for value in (trip_count, *initial)]
    return UOp(Op.FOR, VOID, (trip_count, *initial, region(args, *iteration(*args))), Loop())


def branch(test, then, otherwise):
    """Each side is its effects and results."""
    return UOp(Op.IF, VOID, (test, region((), *then), region((), *otherwise)))


def program(*effects, params=()):
    return Program("k", tuple(params), region((), effects), current_graph())

"""Expands scalar offsets into polynomials, to tell what a launch knows from what varies inside it.

A term is the product of a constant, some arguments and some *variables*. A variable is an integer
that is neither a sum nor a product, such as a program id, a loop's counter or a quotient.
So `q + (head * length + 64 * i) * 128` is

    128 * length * head  +  8192 * i

elements from `q`. The arithmetic is exact, which the IR allows for an address. For a map that the
kernel encodes, the variables that it knows by then count as arguments too.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from blockdsl.analysis.ranges import range_of
from blockdsl.gpu.tma.tensor_map import Formula
from blockdsl.ir.dtypes import DType, i32, i64
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import UOp, const

MOST_FACTORS = 64  # in all terms together; an expression with more stays one variable


def _position(argument: UOp) -> int:
    return int(argument.arg.position) if argument.op is Op.PARAM else -1


class Term(NamedTuple):
    factor: int
    arguments: tuple[UOp, ...] = ()
    variables: tuple[UOp, ...] = ()

    def times(self, other: Term) -> Term:
        arguments = sorted(self.arguments + other.arguments, key=_position)
        return Term(self.factor * other.factor, tuple(arguments), self.variables + other.variables)

    @property
    def coefficient(self) -> Polynomial:
        """The constant times the arguments, which is the part that a launch knows."""
        return Polynomial((Term(self.factor, self.arguments),))

    @property
    def divisor(self) -> int:
        """A number that certainly divides it."""
        parts = self.arguments + self.variables
        return self.factor * math.prod(range_of(part).divisor for part in parts)


@dataclasses.dataclass(frozen=True)
class Polynomial:
    terms: tuple[Term, ...] = ()

    @classmethod
    def sum_of(cls, terms: Iterable[Term]) -> Polynomial:
        merged: dict[tuple[int, ...], Term] = {}
        for term in terms:
            parts = tuple(sorted(map(id, term.arguments + term.variables)))
            like = merged.get(parts)
            merged[parts] = like._replace(factor=like.factor + term.factor) if like else term
        return cls(tuple(term for term in merged.values() if term.factor))

    @classmethod
    def constant(cls, value: int) -> Polynomial:
        return cls.sum_of([Term(value)])

    @classmethod
    def variable(cls, node: UOp) -> Polynomial:
        return cls.constant(node.arg) if node.op is Op.CONST else cls((Term(1, (), (node,)),))

    def __add__(self, other: Polynomial) -> Polynomial:
        return self.sum_of(self.terms + other.terms)

    def __neg__(self) -> Polynomial:
        return self * self.constant(-1)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        return self.sum_of(a.times(b) for a, b in itertools.product(self.terms, other.terms))

    @property
    def fixed(self) -> Polynomial:
        """The terms that have no variable."""
        return Polynomial(tuple(term for term in self.terms if not term.variables))

    @property
    def varying(self) -> Polynomial:
        return Polynomial(tuple(term for term in self.terms if term.variables))

    @property
    def parts(self) -> set[UOp]:
        """The arguments and variables of all its terms."""
        return {part for term in self.terms for part in term.arguments + term.variables}

    def knowing(self, is_known: Callable[[UOp], bool]) -> Polynomial:
        """Return this polynomial with the known variables among its arguments."""

        def split(term: Term) -> Term:
            known = tuple(filter(is_known, term.variables))
            others = tuple(x for x in term.variables if x not in known)
            return Term(term.factor, known + term.arguments, others)

        return Polynomial(tuple(map(split, self.terms)))

    def formula(self) -> Formula:
        """Return the form that a launch evaluates. No term may have a variable."""
        return Formula(
            tuple(
                (term.factor, tuple(param.arg.position for param in term.arguments))
                for term in self.terms
            )
        )

    def node(self, dtype: DType) -> UOp:
        """Return the UOp that evaluates this polynomial in the kernel."""
        total = const(0, dtype)
        for factor, arguments, variables in self.terms:
            parts = [part.cast(dtype) for part in arguments + variables]
            total += functools.reduce(operator.mul, [*parts, const(factor, dtype)])
        return total


def _operands(node: UOp) -> tuple[UOp, ...]:
    """Return the sources of `node` if it is a polynomial in them, and otherwise nothing."""
    arithmetic = node.op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.INDEX, Op.HINT)
    widens = node.op is Op.CAST and (node.src[0].dtype, node.dtype) == (i32, i64)
    return node.src if arithmetic or widens else ()


def _combined(node: UOp, operands: list[Polynomial]) -> Polynomial:
    if node.op is Op.ADD or node.op is Op.INDEX:
        return operands[0] + operands[1]
    if node.op is Op.SUB:
        return operands[0] - operands[1]
    if node.op is Op.MUL:
        return operands[0] * operands[1]
    return -operands[0] if node.op is Op.NEG else operands[0]


def pointer_root(pointer: UOp) -> UOp:
    """Return the scalar pointer that `pointer` adds its offsets to."""
    while pointer.op is Op.INDEX or pointer.op is Op.HINT:
        pointer = pointer.src[0]
    return pointer


def expand_polynomial(
    value: UOp, is_variable: Callable[[UOp], bool] = lambda node: False
) -> Polynomial | None:
    """Return an int32 or int64 scalar as a polynomial, or None if it cannot be one.

    For a scalar pointer, return its distance in elements from its `pointer_root`. A node for which
    `is_variable` is true is not expanded.
    """

    def follow(node: UOp) -> tuple[UOp, ...]:
        return () if is_variable(node) else _operands(node)

    found: dict[UOp, Polynomial] = {}
    for node in toposort([value], follow):
        operands = [found[source] for source in follow(node)]
        if node.dtype.is_ptr():
            found[node] = _combined(node, operands) if operands else Polynomial()
        elif node.dtype not in (i32, i64):
            return None
        elif node.op is Op.CONST:
            found[node] = Polynomial.constant(node.arg)
        elif node.op is Op.PARAM:
            found[node] = Polynomial((Term(1, arguments=(node,)),))
        elif operands and _length(combined := _combined(node, operands)) <= MOST_FACTORS:
            found[node] = combined
        else:
            found[node] = Polynomial.variable(node)
    return found[value]


def _length(polynomial: Polynomial) -> int:
    return sum(len(term.arguments) + len(term.variables) for term in polynomial.terms)

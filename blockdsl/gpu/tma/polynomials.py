"""Scalar offsets multiplied out, to tell what a launch knows from what varies inside it.

A term is a constant, times arguments, times *variables*: the integers that are no sum or product,
such as a program id, a loop's counter or a quotient. So `q + (head * length + 64 * trip) * 128` is

    128 * length * head  +  8192 * trip

elements from `q`. The arithmetic is exact, as the IR lets that of an address be.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from blockdsl.analysis.ranges import range_of
from blockdsl.gpu.tma.tensor_map import Formula
from blockdsl.ir.dtypes import DType, i32, i64
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import UOp, const

MOST_FACTORS = 64  # in all terms together; an expression with more stays one variable


class Term(NamedTuple):
    factor: int
    arguments: tuple[UOp, ...] = ()  # PARAMs, by position
    variables: tuple[UOp, ...] = ()

    def times(self, other: Term) -> Term:
        arguments = sorted(self.arguments + other.arguments, key=lambda param: param.arg.position)
        return Term(self.factor * other.factor, tuple(arguments), self.variables + other.variables)

    @property
    def coefficient(self) -> Polynomial:
        """The part that a launch knows."""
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
        factors: dict[tuple[tuple[UOp, ...], tuple[UOp, ...]], int] = {}
        for factor, arguments, variables in terms:
            factors[arguments, variables] = factors.get((arguments, variables), 0) + factor
        return cls(tuple(Term(factor, *parts) for parts, factor in factors.items() if factor))

    @classmethod
    def constant(cls, value: int) -> Polynomial:
        return cls.sum_of([Term(value)])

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

    def formula(self) -> Formula:
        """For a launch to evaluate. No term has a variable."""
        return Formula(
            tuple(
                (term.factor, tuple(param.arg.position for param in term.arguments))
                for term in self.terms
            )
        )

    def node(self, dtype: DType) -> UOp:
        """For the kernel to evaluate."""
        total = const(0, dtype)
        for factor, arguments, variables in self.terms:
            parts = [part.cast(dtype) for part in arguments + variables]
            total += functools.reduce(operator.mul, [*parts, const(factor, dtype)])
        return total


def _operands(node: UOp) -> tuple[UOp, ...]:
    """The sources that a node is a polynomial of, if it is one."""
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


def multiplied_out(value: UOp) -> Polynomial | None:
    """An int32 or int64 scalar, or the count of elements from an argument to a scalar pointer."""
    found: dict[UOp, Polynomial] = {}
    for node in toposort([value], _operands):
        operands = [found[source] for source in _operands(node)]
        if node.dtype.is_ptr():
            if not operands and node.op is not Op.PARAM:
                return None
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
            found[node] = Polynomial((Term(1, variables=(node,)),))
    return found[value]


def _length(polynomial: Polynomial) -> int:
    return sum(len(term.arguments) + len(term.variables) for term in polynomial.terms)

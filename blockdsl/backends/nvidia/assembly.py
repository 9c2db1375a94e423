"""Renders the user's inline assembly: its PTX text, with registers for its operands.

The constraints are LLVM's: a letter for each operand's type, the outputs first and marked with `=`.
A digit makes an input start out in that output's register.
"""

from __future__ import annotations

import re

from blockdsl.backends.nvidia.function import Function, Sources, Vector
from blockdsl.backends.nvidia.writer import Operands, chunks
from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp

_CONSTRAINTS = {"b": "pred", "c": "b16", "h": "b16", "r": "b32", "f": "b32", "l": "b64", "d": "b64"}

rules = Rules[Operands]()


def _as_kind(f: Function, register: str, old: str, new: str) -> str:
    if old == new:
        return register
    if old == "pred":
        return f.pure(new, f"selp.{new}", "1", "0", register)
    if new == "pred":
        return f.pure(new, f"setp.ne.{old}", register, "0")
    return f.pure(new, f"cvt.u{new[1:]}.u{old[1:]}", register)


def _operand(dtype: dtypes.DType, pack: int) -> Vector:
    """Return how `pack` elements fill an operand's registers. Bools are never packed."""
    return Vector(dtype, 1 if dtype is dtypes.u1 else pack)


def _constraints(node: UOp, outputs: int, inputs: int) -> tuple[list[str], list[str]]:
    """Return each operand's constraint and register type. Clobbers mean nothing in PTX."""
    listed = node.arg.constraints
    constraints = [each.strip() for each in listed.split(",") if each.strip() and "~" not in each]
    letters = [each.lstrip("=&+") for each in constraints]
    letters = [letters[int(x)] if x.isdigit() and int(x) < outputs else x for x in letters]
    if len(letters) != outputs + inputs or not set(letters) <= set(_CONSTRAINTS):
        raise CompilationError(
            f"the constraints {listed!r} do not fit this assembly's operands",
            f"With pack={node.arg.pack} it has {outputs} output and {inputs} input registers. "
            f"Give each one of: {', '.join(_CONSTRAINTS)}.",
            node.loc,
        )
    return constraints, [_CONSTRAINTS[letter] for letter in letters]


@rules.rule(Pat((Op.CUSTOM, Op.CUSTOM_EFFECT)))
def _assembly(f: Function, sources: Sources, node: UOp) -> Operands:
    """Return the operands of every result, end to end. Narrow elements share registers."""
    types, pack = node.arg.results, node.arg.pack
    outputs = [_operand(dtype, pack) for dtype in types]
    inputs = [_operand(source.dtype, pack) for source in node.src]
    count, input_count = (
        sum(vector.length * pack // vector.width for vector in side) for side in (outputs, inputs)
    )
    constraints, kinds = _constraints(node, count, input_count)
    results: list[list[str]] = [[] for _ in types]
    calls = (len(sources[0]) if sources else pack) // pack
    for call in range(calls):
        given = [
            (register, vector.kind)
            for vector, source in zip(inputs, sources)
            for part in chunks(source[call * pack : (call + 1) * pack], pack // vector.width)
            for register in vector.pack(f, part)
        ]
        values = [_as_kind(f, *each, kind) for each, kind in zip(given, kinds[count:])]
        registers = _run(f, node, constraints, kinds, values)
        made = iter(zip(registers, kinds))
        for vector, result in zip(outputs, results):
            for _ in range(pack // vector.width):
                parts = [_as_kind(f, *next(made), vector.kind) for _ in range(vector.length)]
                result += vector.unpack(f, parts)
    return [element for result in results for element in result]


def _run(
    f: Function, node: UOp, constraints: list[str], kinds: list[str], inputs: Operands
) -> Operands:
    """Emit one copy of the text, and return its output registers.

    Its operands get names of their own, since the text may declare a register named like ours.
    """
    count = len(kinds) - len(inputs)
    outputs = [f.register(kind) for kind in kinds[:count]]
    names = [f"$operand{tie if tie.isdigit() else at}" for at, tie in enumerate(constraints)]
    f.verbatim("\t{")
    for name, kind in dict(zip(names, kinds)).items():
        f.verbatim(f"\t.reg .{kind} {name};")
    for name, value, kind in zip(names[count:], inputs, kinds[count:]):
        f.copy(name, value, kind)
    f.verbatim(_filled_in(node.arg.text, names, node))
    for output, name, kind in zip(outputs, names, kinds):
        f.do(f"mov.{kind}", output, name)
    f.verbatim("\t}")
    return outputs


def _filled_in(text: str, registers: Operands, node: UOp) -> str:
    def operand(match: re.Match[str]) -> str:
        if match[1] == "$":
            return "$"
        position = int(match[1].strip("{}").partition(":")[0])
        if position >= len(registers):
            cause = f"the assembly uses ${position}, but has only {len(registers)} operands"
            raise CompilationError(cause, "Operands count from $0, outputs first.", node.loc)
        return registers[position]

    body = re.sub(r"\$(\$|\d+|\{\d+(?::\w+)?\})", operand, text)
    body = body.encode("ascii", "replace").decode()  # PTX allows nothing else, even in a comment
    return f"\t{{\n\t{body.strip()}\n\t}}"

"""PTX that holds the user's own text: prints, assertions and inline assembly.

Strings are written as arrays of bytes, so nothing in them can be read as PTX.
"""

from __future__ import annotations

import re

from blockdsl.backends.nvidia.alu import Function, Sources
from blockdsl.backends.nvidia.memory import Vector
from blockdsl.backends.nvidia.writer import TRUE, Operands, chunks
from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp
from blockdsl.simt.ops import ThreadOp

LOCAL_MEMORY = "$local"
_VPRINTF = ".extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 values);"
_ASSERTFAIL = (
    ".extern .func __assertfail(.param .b64 message, .param .b64 file, .param .b32 line, "
    ".param .b64 function, .param .b64 size);"
)
_CONSTRAINTS = {"b": "pred", "c": "b16", "h": "b16", "r": "b32", "f": "b32", "l": "b64", "d": "b64"}

rules = Rules[Operands]()


def _string(f: Function, text: str) -> str:
    """A register with the generic address of `text`."""
    data = [*text.encode(errors="backslashreplace"), 0]
    name = f.strings.setdefault(text, f"$text{len(f.strings)}")
    f.module[f".global .align 1 .b8 {name}[{len(data)}] = {{{', '.join(map(str, data))}}};"] = None
    return f.pure("b64", "cvta.global.u64", f.pure("b64", "mov.u64", name))


def _call(f: Function, name: str, arguments: list[tuple[str, str]], result: str = "") -> None:
    f.verbatim("\t{")
    for at, (kind, value) in enumerate(arguments):
        f.verbatim(f"\t.param .{kind} $argument{at};")
        f.do(f"st.param.{kind}", f"[$argument{at}]", value)
    listed = f"({', '.join(f'$argument{at}' for at in range(len(arguments)))})"
    if result:
        f.verbatim(f"\t.param .{result} $result;")
    f.do("call", *["($result)"] * bool(result), name, listed)
    f.verbatim("\t}")


@rules.rule(Pat(ThreadOp.PRINT))
def _print(f: Function, sources: Sources, node: UOp) -> Operands:
    [first], *columns = sources
    f.module[_VPRINTF] = None
    f.local_bytes = max(f.local_bytes, 8 * len(columns))
    text, after = _string(f, node.arg), f.label()
    local = f.pure("b64", "mov.u64", LOCAL_MEMORY)
    values = f.pure("b64", "cvta.local.u64", local)
    rows = [[f.held(value, "b64") for value in row] for row in zip(*columns)]
    if first != TRUE:
        f.do("bra", after, when=f"!{first}")
    for row in rows:
        for at, value in enumerate(row):
            f.do("st.local.b64", f"[{local}+{8 * at}]", value)
        _call(f, "vprintf", [("b64", text), ("b64", values)], "b32")
    f.verbatim(f"{after}:")
    return ()


@rules.rule(Pat(ThreadOp.ASSERT))
def _assert(f: Function, sources: Sources, node: UOp) -> Operands:
    """Replicas trap too: after a trap of some threads, `ptxas` takes no value to be uniform."""
    [holds], [original] = sources
    if f.traps:
        f.do("trap", when=f"!{f.held(holds, 'pred')}")
        return ()
    f.module[_ASSERTFAIL] = None
    file, line = (node.loc.file, node.loc.line) if node.loc else ("", 0)
    after = f.label()
    f.do("bra", after, when=holds)
    if original != TRUE:
        f.do("bra", after, when=f"!{original}")
    with f.scope():
        message, path, function = (_string(f, text) for text in (node.arg, file, f.name))
        arguments = [
            ("b64", message),
            ("b64", path),
            ("b32", str(line)),
            ("b64", function),
            ("b64", "1"),
        ]
        _call(f, "__assertfail", arguments)
    f.verbatim(f"{after}:")
    return ()


def _as_kind(f: Function, register: str, old: str, new: str) -> str:
    if old == new:
        return register
    if old == "pred":
        return f.pure(new, f"selp.{new}", "1", "0", register)
    if new == "pred":
        return f.pure(new, f"setp.ne.{old}", register, "0")
    return f.pure(new, f"cvt.u{new[1:]}.u{old[1:]}", register)


@rules.rule(Pat((Op.CUSTOM, Op.CUSTOM_EFFECT)))
def _assembly(f: Function, sources: Sources, node: UOp) -> Operands:
    """The operands of every result, laid end to end. Narrow elements share registers."""
    _, listed, types, pack = node.arg
    constraints = [each.strip() for each in listed.split(",") if each.strip() and "~" not in each]
    outputs = [Vector(dtype, pack if dtype is not dtypes.u1 else 1) for dtype in types]
    inputs = [
        Vector(source.dtype, pack if source.dtype is not dtypes.u1 else 1) for source in node.src
    ]
    lengths = [vector.length * pack // vector.width for vector in (*outputs, *inputs)]
    count = sum(lengths[: len(outputs)])
    letters = [each.lstrip("=&+") for each in constraints]
    letters = [letters[int(x)] if x.isdigit() and int(x) < count else x for x in letters]
    if len(letters) != sum(lengths) or not set(letters) <= set(_CONSTRAINTS):
        raise CompilationError(
            f"the constraints {listed!r} do not fit this assembly's operands",
            f"With pack={pack} it has {count} output and {sum(lengths) - count} input registers. "
            f"Give each one of: {', '.join(_CONSTRAINTS)}.",
            node.loc,
        )
    kinds = [_CONSTRAINTS[letter] for letter in letters]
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
    """One copy of the text, which gives its output registers.

    Its operands get names of their own, since it may declare a register with any of our usual ones.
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

"""PTX for prints and assertions, which call the driver's own functions.

Strings are written as arrays of bytes, so nothing in them can be read as PTX.
"""

from __future__ import annotations

from blockdsl.backends.nvidia.function import Function, Sources
from blockdsl.backends.nvidia.writer import TRUE, Operands
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp

LOCAL_MEMORY = "$local"
_VPRINTF = ".extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 values);"
_ASSERTFAIL = (
    ".extern .func __assertfail(.param .b64 message, .param .b64 file, .param .b32 line, "
    ".param .b64 function, .param .b64 size) .noreturn;"
)

rules = Rules[Operands]()


def _string(f: Function, text: str) -> str:
    """Return a register with the generic address of `text`."""
    data = [*text.encode(errors="backslashreplace"), 0]
    name = f.strings.setdefault(text, f"$text{len(f.strings)}")
    f.module[f".global .align 1 .b8 {name}[{len(data)}] = {{{', '.join(map(str, data))}}};"] = None
    return f.pure("b64", "cvta.global.u64", f.pure("b64", "mov.u64", name))


def _call(f: Function, name: str, arguments: list[tuple[str, str]], result: str = "") -> None:
    """Emit a call with (type, value) arguments. `result` is the type of a result to ignore."""
    f.verbatim("\t{")
    for at, (kind, value) in enumerate(arguments):
        f.verbatim(f"\t.param .{kind} $argument{at};")
        f.do(f"st.param.{kind}", f"[$argument{at}]", value)
    listed = f"({', '.join(f'$argument{at}' for at in range(len(arguments)))})"
    if result:
        f.verbatim(f"\t.param .{result} $result;")
        f.do("call", "($result)", name, listed)
    else:
        f.do("call", name, listed)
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
    """Replicas trap too: after only some threads trap, `ptxas` treats no value as uniform."""
    [holds], [original] = sources
    if f.traps:
        f.do("trap", when=f"!{f.held(holds, 'pred')}")
        return ()
    f.module[_ASSERTFAIL] = None
    file, line = (node.loc.file, node.loc.line) if node.loc else ("", 0)
    failed, after = f.label(), f.label()
    f.do("bra", failed, when=f"!{f.held(holds, 'pred')}")
    with f.out_of_line():
        f.verbatim(f"{failed}:")
        if original != TRUE:
            f.do("bra", after, when=f"!{original}")
        message, path, function = (_string(f, text) for text in (node.arg, file, f.name))
        arguments = [
            ("b64", message),
            ("b64", path),
            ("b32", str(line)),
            ("b64", function),
            ("b64", "1"),  # the size of a character
        ]
        _call(f, "__assertfail", arguments)
        f.do("trap")
    if original != TRUE:
        f.verbatim(f"{after}:")
    return ()

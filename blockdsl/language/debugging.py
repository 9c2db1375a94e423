"""Printing and asserting, at compile time and at run time."""

from __future__ import annotations

import functools
from typing import Any, TextIO

from blockdsl.errors import CompilationError
from blockdsl.ir.dtypes import u64
from blockdsl.ir.ops import Op, Print
from blockdsl.ir.uop import VOID, UOp
from blockdsl.language import semantic
from blockdsl.language.builder import current_builder, emit, is_compiling
from blockdsl.language.memory import mask_node
from blockdsl.language.tensors import Value, node, operand


def static_print(
    *values: Any, sep: str = " ", end: str = "\n", file: TextIO | None = None, flush: bool = False
) -> None:
    """Print `values` while the kernel compiles. A tensor prints as its type."""
    show = functools.partial(print, *map(str, values), sep=sep, end=end, file=file, flush=flush)
    if is_compiling():
        current_builder().prints.append(show)
    else:
        show()


def static_assert(cond: Any, msg: str = "") -> None:
    """Raise `CompilationError` with `msg` unless the compile-time condition `cond` is true."""
    if not cond:
        raise CompilationError(
            f"static assertion failed: {msg}" if msg else "static assertion failed"
        )


def device_print(prefix: str, *args: Value, hex: bool = False) -> None:
    """Print `prefix` and `args` when the kernel runs.

    Each element gets a line, with the program id and its index. `hex` prints in hexadecimal.
    """
    if not isinstance(prefix, str):
        raise CompilationError(f"the first argument of `device_print` is a string, not {prefix!r}")
    values = [x.bitcast(u64) if x.dtype.is_ptr() else x for x in map(node, args)]
    same_shape = len({x.shape for x in values if x.shape}) <= 1
    for line in [semantic.broadcast(*values)] if same_shape else [[x] for x in values]:
        emit(UOp(Op.PRINT, VOID, tuple(line), Print(prefix, bool(hex))))


def device_assert(cond: Value, msg: str = "", mask: Value | None = None) -> None:
    """Check `cond` when the kernel runs, wherever `mask` is true.

    If an element is false, the kernel faults with `msg`.
    """
    holds = semantic.truth(operand(cond))
    if mask is not None:
        holds = semantic.binary(Op.OR, holds, ~mask_node(mask))
    emit(UOp(Op.ASSERT, VOID, (holds,), str(msg)))

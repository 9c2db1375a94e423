"""A function's text and syntax tree, and where each node stands in the user's file."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import linecache
from collections.abc import Callable, Sequence
from typing import Any

from blockdsl.errors import CompilationError, Location


class Source:
    """One `def`, with its decorators, at the start of `lines`: those of `file` from `first` on."""

    def __init__(self, lines: Sequence[str], file: str, first: int) -> None:
        self._rest, self.file, self.first = lines, file, first
        self._shift = 0  # from a line number in `tree` to one in the file; parsing sets it

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Source:
        """Read now, so that editing the file later changes nothing."""
        code = function.__code__
        where = Location(code.co_filename, code.co_firstlineno)
        if code.co_name == "<lambda>":
            raise CompilationError("a kernel is defined with `def`, not `lambda`", "", where)
        linecache.checkcache(where.file)
        lines = linecache.getlines(where.file, function.__globals__)[where.line - 1 :]
        if not lines:
            raise CompilationError(
                f"the source of `{code.co_name}` cannot be found",
                "A kernel is compiled from its text: define it in a file, a notebook or IPython.",
                where,
            )
        return cls(lines, where.file, where.line)

    @classmethod
    def from_text(cls, text: str) -> Source:
        """For generated code. Errors quote it under a made-up file name."""
        file = f"<kernel {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
        lines = [f"{line}\n" for line in text.split("\n")]
        linecache.cache[file] = (len(text), None, lines, file)
        source = cls(lines, file, 1)
        source.lines = lines
        return source

    @functools.cached_property
    def lines(self) -> list[str]:
        """Found late: a library defines hundreds of kernels, and a program compiles few of them."""
        return inspect.getblock(list(self._rest))

    @property
    def text(self) -> str:
        return "".join(self.lines)

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        """The definition, with the columns that it has in the file."""
        # An indented definition goes under an `if`: dedenting would move columns, and would fail
        # on a comment or a string that is indented less.
        indented = next((line for line in self.lines if line.strip()), "")[:1].isspace()
        self._shift = self.first - 1 - indented
        try:
            module = ast.parse("if 1:\n" * indented + self.text, self.file)
        except SyntaxError as error:
            line = (error.lineno or 1) + self._shift
            raise CompilationError(error.msg, "", Location(self.file, line)) from None
        found = next((n for n in ast.walk(module) if isinstance(n, ast.FunctionDef)), None)
        if found is None:
            raise CompilationError("a kernel is a plain `def`", "", Location(self.file, self.first))
        return found

    def locate(self, node: ast.expr | ast.stmt, caller: Location | None) -> Location:
        """Where a node of `tree` starts. An expression gets carets; a statement does not."""
        line = node.lineno + self._shift
        if isinstance(node, ast.stmt):
            return Location(self.file, line, 0, 0, caller)
        text = self.lines[line - self.first]
        start, end = node.col_offset, node.end_col_offset or 0
        if not text.isascii():  # the parser counts UTF-8 bytes
            start, end = (len(text.encode()[:at].decode(errors="ignore")) for at in (start, end))
        one_line = node.end_lineno == node.lineno
        return Location(self.file, line, start, end if one_line else len(text.rstrip()), caller)


def assigned_names(code: ast.AST) -> list[str]:
    """The variables that a statement or a target may bind, in a fixed order."""
    names: dict[str, None] = {}
    for node in ast.walk(code):
        if isinstance(node, ast.FunctionDef):
            names[node.name] = None
        elif isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store):
            target: ast.expr = node
            while isinstance(target, ast.Subscript):
                target = target.value
            if isinstance(target, ast.Name):
                names[target.id] = None
    return list(names)

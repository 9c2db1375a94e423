"""A function's source text and syntax tree, and the location of each node in the user's file."""

from __future__ import annotations

import ast
import functools
import hashlib
import linecache
import struct
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from blockdsl.errors import CompilationError, Location
from blockdsl.forks import cached_property
from blockdsl.frontend.bytecode import Definition, definition_at, find_definition

# Each version of each file's lines that was seen when a kernel in it was decorated. A factory may
# decorate its kernel long after Python read the file.
_versions: dict[str, list[list[str]]] = {}


class Source:
    """One `def` of `file`, with its decorators."""

    def __init__(self, file: str, find: Callable[[], Definition]) -> None:
        self.file, self._find = file, find
        self._shift = 0  # added to a line number in `tree` to get the file's; parsing sets it

    @classmethod
    def of(cls, function: types.FunctionType) -> Source:
        """Return the source of `function`. The file is read now, so later edits change nothing."""
        code, variables = function.__code__, function.__globals__
        where = Location(code.co_filename, code.co_firstlineno)
        if code.co_name == "<lambda>":
            raise CompilationError("a kernel is defined with `def`, not `lambda`", "", where)
        _remember_version(where.file, linecache.getlines(where.file, variables))
        linecache.checkcache(where.file)
        _remember_version(where.file, linecache.getlines(where.file, variables))
        if where.file not in _versions:
            raise CompilationError(
                f"the source of `{code.co_name}` cannot be found",
                "A kernel is compiled from its text: define it in a file, a notebook or IPython.",
                where,
            )
        return cls(where.file, _DefinitionFinder(function))

    @classmethod
    def from_text(cls, text: str) -> Source:
        """Return a source for generated code. Errors quote it under a made-up file name."""
        file = f"<kernel {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
        lines = [f"{line}\n" for line in text.split("\n")]
        linecache.cache[file] = (len(text), None, lines, file)
        return cls(file, functools.partial(Definition, lines, 1))

    @cached_property
    def _definition(self) -> Definition:
        """The definition, found lazily: a library has hundreds of kernels, and few are compiled."""
        return self._find()

    @cached_property
    def lines(self) -> list[str]:
        return self._definition.lines

    @cached_property
    def first(self) -> int:
        """The line number in the file of the first of `lines`."""
        return self._definition.first

    @property
    def text(self) -> str:
        return "".join(self.lines)

    @cached_property
    def tree(self) -> ast.FunctionDef:
        """The parsed definition, with the columns that it has in the file."""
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
        """Return the location of a node of `tree`. Only an expression gets columns for carets."""
        line = node.lineno + self._shift
        if isinstance(node, ast.stmt):
            return Location(self.file, line, 0, 0, caller)
        text = self.lines[line - self.first]
        start, end = node.col_offset, node.end_col_offset or 0
        if not text.isascii():  # the parser counts UTF-8 bytes
            start, end = (len(text.encode()[:at].decode(errors="ignore")) for at in (start, end))
        one_line = node.end_lineno == node.lineno
        return Location(self.file, line, start, end if one_line else len(text.rstrip()), caller)


def _remember_version(file: str, lines: list[str]) -> None:
    kept = _versions.get(file, [])
    if lines and not (kept and kept[-1] is lines):
        _versions[file] = [*(other for other in kept if other != lines), lines]


class _DefinitionFinder:
    """Records the state of a function's file when it is decorated. Calling it finds the text."""

    def __init__(self, function: types.FunctionType) -> None:
        self.code, self.variables = function.__code__, function.__globals__
        self.file = self.code.co_filename
        self.versions = _versions[self.file][::-1]
        self.stamp: tuple[Any, ...] = linecache.cache.get(self.file, ())[:2]  # size and time
        self.importing = any(
            frame.f_globals is self.variables and frame.f_code.co_name == "<module>"
            for frame, _ in traceback.walk_stack(sys._getframe())
        )

    def __call__(self) -> Definition:
        newest, *older = self.versions
        if found := find_definition(self.code, self.variables, newest):
            return found
        if self._is_cell() or self._has_stale_pyc():
            found = definition_at(newest, self.code.co_firstlineno)
            if self._is_cell() or f"def {self.code.co_name}(" in "".join(found.lines):
                return found
        # `linecache` misses an edit that keeps the size and the time, so the disk is read too.
        for lines in (*older, linecache.updatecache(self.file)):
            if found := find_definition(self.code, self.variables, lines):
                return found
        raise CompilationError(
            f"the source of `{self.code.co_name}` has changed since Python read it",
            "A kernel is compiled from its text. Reload its module, or start the program again.",
            Location(self.file, self.code.co_firstlineno),
        )

    def _is_cell(self) -> bool:
        """Return whether the text is a notebook's cell: it is fixed, but its code may differ."""
        return self.stamp[1:] == (None,) and self.variables.get("__file__") != self.file

    def _has_stale_pyc(self) -> bool:
        """Return whether the import meant to load the newest text, but ran old cached bytecode.

        Python takes a file of the same size, saved in the same second, for the same file.
        """
        try:
            with open(self.variables["__cached__"], "rb") as file:
                seconds, size = struct.unpack("<8xII", file.read(16))
            return self.importing and (size, seconds) == tuple(map(int, self.stamp))
        except (KeyError, OSError, TypeError, struct.error):
            return False


def assigned_names(code: ast.AST) -> list[str]:
    """Return the variables that a statement or a target may bind, in a fixed order."""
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

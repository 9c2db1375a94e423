"""Finds the source text of a function, by recompiling candidates and comparing their bytecode.

A function remembers only a file's name and a line, and the file may have changed since.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import functools
import inspect
import re
import tokenize
import types
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_NOT_PYTHON = (SyntaxError, ValueError, tokenize.TokenError)


class Definition(NamedTuple):
    """The lines of one `def` with its decorators, and the line number of the first in its file."""

    lines: list[str]
    first: int


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code`, and the code of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def definition_at(file: Sequence[str], first: int) -> Definition:
    return Definition(inspect.getblock(list(file[first - 1 :])), first)


def find_definition(
    code: types.CodeType, variables: Mapping[str, Any], file: Sequence[str]
) -> Definition | None:
    """Return the `def` in `file` that compiles to `code`, whose globals are `variables`."""
    with warnings.catch_warnings(action="ignore"):  # Python warned when it first compiled it
        with contextlib.suppress(*_NOT_PYTHON):
            found = definition_at(file, code.co_firstlineno)
            if found.lines and _compiles_alone_to(code, variables, found.lines):
                return found
        with contextlib.suppress(*_NOT_PYTHON):
            for module in _module_code("".join(file), code.co_filename, variables):
                if lines := _places_of(code, module):
                    return definition_at(
                        file, min(lines, key=lambda n: abs(n - code.co_firstlineno))
                    )
    return None


def _places_of(code: types.CodeType, module: types.CodeType) -> list[int]:
    """Return the first line of each function in `module` that has the instructions of `code`."""
    # With `-X no_debug_ranges`, code objects have no columns.
    columns = any(place[2] is not None for place in code.co_positions())
    wanted = _instructions(code, columns)
    named = (other for other in nested_code(module) if other.co_name == code.co_name)
    return [other.co_firstlineno for other in named if _instructions(other, columns) == wanted]


def _instructions(code: types.CodeType, columns: bool) -> Hashable:
    """Return a key for what `code` does. Only columns tell `n: constexpr = 1` from `n = 1`."""
    constants = (_constant(value, columns) for value in code.co_consts)
    names = code.co_names, code.co_varnames, code.co_freevars
    return code.co_code, columns and code.co_linetable, *names, *constants


def _constant(value: Any, columns: bool) -> Hashable:
    """Return a key that tells 1 from 1.0, and 0.0 from -0.0."""
    if isinstance(value, types.CodeType):
        return _instructions(value, columns)
    return frozenset(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def _compiles_alone_to(
    code: types.CodeType, variables: Mapping[str, Any], lines: list[str]
) -> bool:
    """Return whether the `def` alone compiles to `code`, which is usual and far quicker to try."""
    names = {name for inner in nested_code(code) for name in inner.co_names}
    modules = (name for name in names if isinstance(variables.get(name), types.ModuleType))
    # Python compiles a call of an imported module's function to different bytecode.
    above = [f"import {name}\n" for name in modules]
    if re.match(r"[ \t]", lines[0]):
        above.append(f"def _({', '.join(code.co_freevars)}):\n")
    flags = code.co_flags & __future__.annotations.compiler_flag
    module = compile("".join(above + lines), code.co_filename, "exec", flags, dont_inherit=True)
    return len(above) + 1 in _places_of(code, module)


def _module_code(text: str, name: str, variables: Mapping[str, Any]) -> Iterator[types.CodeType]:
    """Yield the whole file as Python compiles it, and then as the module's import hook does."""
    yield _compiled(text, name, None)
    loader = variables.get("__loader__")
    if "@pytest_ar" in variables:
        yield _compiled(text, name, getattr(loader, "config", None))
    elif loader is not None and hasattr(loader, "source_to_code"):
        yield loader.source_to_code(text.encode(), name)


@functools.lru_cache(maxsize=4)
def _compiled(text: str, name: str, pytest_config: Any) -> types.CodeType:
    tree = ast.parse(text, name)
    if pytest_config is not None:
        from _pytest.assertion.rewrite import rewrite_asserts

        rewrite_asserts(tree, text.encode(), name, pytest_config)
    return compile(tree, name, "exec", dont_inherit=True)

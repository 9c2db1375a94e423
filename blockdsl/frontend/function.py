"""A Python function as kernel code: inlined when another kernel calls it, or built as a program."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.frontend.captures import Captures
from blockdsl.frontend.frame import Compilation, Scope, current_compilation
from blockdsl.frontend.limits import BoundedNodes
from blockdsl.frontend.source import Source
from blockdsl.frontend.statements import bind_arguments, inline
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import Graph, Program, UOp, region
from blockdsl.ir.verify import used_out_of_scope
from blockdsl.language.composite import Composite, leaves
from blockdsl.language.tensors import tensor


class Function:
    """`fn` with its source. Nothing is parsed or checked until it is first compiled."""

    __name__: str

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not isinstance(fn, types.FunctionType):
            raise TypeError(f"a kernel is made from a Python function, not from {fn!r}")
        functools.update_wrapper(self, fn)
        self.fn: types.FunctionType = inspect.unwrap(fn)
        self.source = Source.of(self.fn)
        self.signature = inspect.signature(self.fn)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """In an aggregate, a kernel is a method. In any other class it is static."""
        return types.MethodType(self, instance) if isinstance(instance, Composite) else self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current_compilation().captures.note(self, "source", self.source)
        arguments = bind_arguments(self.__name__, self.signature, args, kwargs)
        return inline(self.source.tree, self.source, self.fn, arguments)


def build_program(
    function: Function, make_arguments: Callable[[], Scope], target: str, num_warps: int
) -> tuple[Program, Captures]:
    """Compile `function` to block UOps, and say what it read from outside.

    `make_arguments` is called in the new graph. The PARAMs in its values become the program's.
    """
    source, graph, compilation = function.source, Graph(), Compilation(target, num_warps)
    graph.nodes = BoundedNodes()
    with graph.active(), compilation.active():
        arguments = make_arguments()
        nodes = [x.uop for x in leaves(tuple(arguments.values())) if isinstance(x, tensor)]
        params: tuple[UOp, ...] = tuple(node for node in nodes if node.op is Op.PARAM)
        inline(source.tree, source, function.fn, arguments)
        body = region((), compilation.effects)
    if compilation.has_closures and (stray := used_out_of_scope(body)) is not None:
        raise CompilationError(
            "a nested function uses this value outside the run-time branch or loop that makes it",
            "Return the value itself, and pass it as an argument.",
            stray.loc,
        )
    graph.nodes = dict(graph.nodes)  # the limit is on what the user wrote
    where = source.locate(source.tree, None)
    return Program(function.__name__, params, body, graph, where), compilation.captures

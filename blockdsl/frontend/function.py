"""A Python function as kernel code: built as a program, or inlined when another kernel calls it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Collection
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.forks import cached_property
from blockdsl.frontend.captures import Captures
from blockdsl.frontend.const_pointers import check_const_pointers
from blockdsl.frontend.fingerprints import can_change
from blockdsl.frontend.frame import Compilation, Scope, current_compilation
from blockdsl.frontend.inert import Inlined
from blockdsl.frontend.source import Source
from blockdsl.frontend.statements import bind_arguments, inline
from blockdsl.ir.dtypes import i32
from blockdsl.ir.ops import Op
from blockdsl.ir.printer import program_digest
from blockdsl.ir.uop import Graph, Program, UOp, region
from blockdsl.ir.verify import used_out_of_scope
from blockdsl.language.builder import Modes, TargetInfo
from blockdsl.language.composite import Composite, leaves, map_leaves
from blockdsl.language.tensors import tensor


class Function(Inlined):
    """`fn` with its source. Nothing is parsed or checked until it is first compiled."""

    __name__: str

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not isinstance(fn, types.FunctionType):
            raise TypeError(f"a kernel is made from a Python function, not from {fn!r}")
        functools.update_wrapper(self, fn)
        self.fn: types.FunctionType = inspect.unwrap(fn)
        self.source = self._source = Source.of(self.fn)  # a kernel's `source` is a property
        self.signature = inspect.signature(self.fn)

    @cached_property
    def _with_mutable_defaults(self) -> list[inspect.Parameter]:
        return [x for x in self.signature.parameters.values() if can_change(x.default)]

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Bind the kernel as a method in an aggregate. In any other class it is static."""
        return types.MethodType(self, instance) if isinstance(instance, Composite) else self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        captures = current_compilation().captures
        captures.record(self, "_source", self.source)  # the fast launch can read this attribute
        for parameter in self._with_mutable_defaults:
            captures.record(parameter, "default", parameter.default)
        arguments = bind_arguments(self.__name__, self.signature, args, kwargs)
        return inline(self.source.tree, self.source, self.fn, arguments)


class _Build:
    """One run of the front end. The parameters at the positions `ones` are the constant 1."""

    def __init__(
        self, function: Function, target: TargetInfo, num_warps: int, modes: Modes
    ) -> None:
        self.function, self.compilation = function, Compilation(target, num_warps, modes)
        self.arguments: Scope = {}
        self.params: tuple[UOp, ...] = ()

    def run(self, make_arguments: Callable[[], Scope], ones: Collection[int]) -> Program:
        function, compilation, graph = self.function, self.compilation, Graph()
        source, graph.nodes = function.source, compilation.nodes

        def given(leaf: Any) -> Any:
            return 1 if _is_param(leaf) and leaf.uop.arg.position in ones else leaf

        with graph.active(), compilation.active():
            self.arguments = make_arguments()
            self.params = tuple(x.uop for x in leaves((*self.arguments.values(),)) if _is_param(x))
            arguments = _mapped(given, self.arguments) if ones else self.arguments
            inline(source.tree, source, function.fn, arguments)
            body = region((), compilation.effects)
        if compilation.has_closures and (stray := used_out_of_scope(body)) is not None:
            raise CompilationError(
                "a nested function uses this value outside the run-time branch or loop "
                "that makes it",
                "Return the value itself, and pass it as an argument.",
                stray.loc,
            )
        graph.nodes = dict(graph.nodes)  # lift the limit, which is on the user's code only
        return Program(
            function.__name__, self.params, body, graph, source.locate(source.tree, None)
        )

    def show_prints(self) -> None:
        for show in self.compilation.prints:
            show()


def _is_param(leaf: Any) -> bool:
    return isinstance(leaf, tensor) and leaf.uop.op is Op.PARAM


def _mapped(function: Callable[[Any], Any], arguments: Scope) -> Scope:
    return {name: map_leaves(function, value) for name, value in arguments.items()}


def _copied(arguments: Scope) -> Scope:
    """Return the arguments of an earlier build, with their PARAMs made in the current graph."""
    return _mapped(lambda x: tensor(x.uop.with_src(())) if _is_param(x) else x, arguments)


def _build_retrying_ones(
    new_build: Callable[[], _Build], make_arguments: Callable[[], Scope]
) -> tuple[_Build, Program]:
    """Build a kernel, retrying with its arguments of value 1 as constants if it is refused.

    Triton makes a constant of an integer argument that is 1, and kernels rely on that, as in
    `static_assert(stride == 1)`. Here it becomes one only if the kernel is refused otherwise. If
    the retry fails too, the first error is raised.
    """

    def attempt(ones: Collection[int]) -> tuple[_Build, Program] | None:
        with contextlib.suppress(CompilationError):
            if ones:
                return (build := new_build()), build.run(make_arguments, ones)
        return None

    first = new_build()
    try:
        return first, first.run(make_arguments, ())
    except CompilationError:
        ones = {x.arg.position for x in first.params if x.arg.is_one and x.dtype is i32}
        if (found := attempt(ones)) is None:
            first.show_prints()
            raise
    for position in sorted(ones):  # keep only the constants that the kernel needs
        if fewer := attempt(ones - {position}):
            found, ones = fewer, ones - {position}
    return found


def build_program(
    function: Function,
    make_arguments: Callable[[], Scope],
    target: TargetInfo,
    num_warps: int,
    modes: Modes,
) -> tuple[Program, Captures]:
    """Compile `function` to block UOps. Return the program, and the values that it captured.

    `make_arguments` is called in the new graph. The PARAMs in its values become the program's.
    """
    new_build = functools.partial(_Build, function, target, num_warps, modes)
    build, program = _build_retrying_ones(new_build, make_arguments)
    build.show_prints()
    check_const_pointers(program, function.signature, build.arguments)
    # `make_arguments` refers to the launch's arrays, which the captures must not keep alive.
    same_arguments = functools.partial(_copied, build.arguments)
    captures = build.compilation.captures
    captures.finalize(
        lambda: program_digest(program),
        lambda: program_digest(_build_retrying_ones(new_build, same_arguments)[1]),
    )
    return program, captures

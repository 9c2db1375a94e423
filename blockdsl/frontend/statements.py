"""Compiles statements, and inlines calls."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.frontend.expressions import Expressions, unpacked, unsupported
from blockdsl.frontend.fingerprints import fingerprint
from blockdsl.frontend.frame import (
    LIVE,
    LOOPING,
    RESULT,
    RUNNING,
    Frame,
    InlinedCall,
    MaybeReturned,
    Scope,
    current_compilation,
)
from blockdsl.frontend.inert import Inlined
from blockdsl.frontend.limits import MAX_CALL_DEPTH, STEPS_PER_CALL
from blockdsl.frontend.source import Source
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import current_graph, under_hints
from blockdsl.language import ranges
from blockdsl.language.composite import map_leaves
from blockdsl.language.constants import constexpr, like_tuple, unwrap
from blockdsl.language.debugging import device_assert
from blockdsl.language.tensors import tensor, to_tensor

Definition = ast.FunctionDef | ast.Lambda


def _assigned(value: Any) -> Any:
    """Return a value as a plain assignment stores it: numbers become run-time scalars."""
    if isinstance(value, tuple):
        return like_tuple(value, map(_assigned, value))
    return to_tensor(value) if isinstance(value, int | float) else value


def _kind(value: Any) -> Any:
    """Return what is known of a leaf at compile time: a tensor's type, or the constant itself."""
    return value.uop.type if isinstance(value, tensor) else value


def bind_arguments(name: str, signature: inspect.Signature, args: Any, kwargs: Any) -> Scope:
    """Return the variables that a call of `name` starts with."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise CompilationError(f"wrong arguments for `{name}`: {error}") from None
    bound.apply_defaults()
    return {parameter: unwrap(value) for parameter, value in bound.arguments.items()}


def inline(
    definition: Definition,
    source: Source,
    function: Callable[..., Any],
    arguments: Scope,
    parent: Frame | None = None,
) -> Any:
    """Inline a call at the builder's current position, and return its result."""
    compilation, graph = current_compilation(), current_graph()
    name = getattr(definition, "name", "lambda")
    values = tuple(arguments.values())
    compilation.spend(STEPS_PER_CALL)
    compilation.spend_on(values)
    call = InlinedCall(definition, parent, fingerprint(map_leaves(_kind, values)))
    if call in compilation.calls or len(compilation.calls) >= MAX_CALL_DEPTH:
        raise CompilationError(
            f"recursive call of `{name}`"
            if any(other.definition is definition for other in compilation.calls)
            else f"calls are nested over {MAX_CALL_DEPTH} deep",
            f"Calls are inlined, so compile-time values must end them within {MAX_CALL_DEPTH} "
            "levels. Use a loop.",
        )
    caller = graph.location
    frame = Statements(source, function, arguments, caller, parent)
    compilation.calls.append(call)
    if isinstance(definition, ast.Lambda):
        result = frame.evaluate(definition.body, used=False)
    else:
        frame.run(definition.body)
        result = frame.scope.get(RESULT)
        if result is not None and frame.scope[RUNNING] is not False:
            result = MaybeReturned(result, ~frame.scope[RUNNING], name)
    compilation.calls.pop()
    graph.location = caller
    return result


class _Nested(Inlined):
    """A lambda or a `def` inside a kernel, which sees the variables of `frame`."""

    def __init__(self, node: Definition, signature: inspect.Signature, frame: Frame) -> None:
        self.__name__ = getattr(node, "name", "lambda")
        self.node, self.signature, self.frame = node, signature, frame

    def __repr__(self) -> str:
        return f"<function {self.__name__}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = bind_arguments(self.__name__, self.signature, args, kwargs)
        return inline(self.node, self.frame.source, self.frame.function, arguments, self.frame)


class Statements(Expressions):
    """Compiles each supported `ast.Kind` of statement in a method named `_Kind`."""

    def run(self, statements: Sequence[ast.stmt]) -> None:
        """Compile a list of statements. Those after a possible exit are predicated on LIVE."""
        for position, node in enumerate(statements):
            if self.scope[LIVE] is not True:
                return self.if_live(node, lambda: self.run(statements[position:]))  # noqa: B023
            try:
                self.compilation.spend(1)
                handler = getattr(self, f"_{type(node).__name__}", None)
                if handler is None:
                    raise unsupported(node)
                handler(node)
            except Exception as error:
                raise self.as_compilation_error(error, node) from None

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        """Evaluate a statement. A bare hint, as in `bl.multiple_of(x, 16)`, rebinds `x`."""
        value = self.evaluate(node.value, used=False)
        if isinstance(value, tensor) and value.uop.op is Op.HINT:
            marked = under_hints(value.uop)
            for name, old in self.scope.items():
                if isinstance(old, tensor) and old.uop in marked:
                    self.scope[name] = value

    def _assign(self, target: ast.expr, value: Any) -> None:
        """Assign as `=` does: numbers stay constants only in a constexpr or an attribute."""
        if isinstance(target, ast.Tuple | ast.List):
            for part in unpacked(target.elts, self.members(value)):
                self._assign(*part)
        elif isinstance(target, ast.Name) and target.id in self.declared:
            self.declared.remove(target.id)
            self.bind(target, value)
        else:
            self.bind(target, value if isinstance(target, ast.Attribute) else self._stored(value))

    def _stored(self, value: Any) -> Any:
        self.compilation.spend_on(value)
        return _assigned(value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self._assign(node.target, self.evaluate(node.value))
        return self.scope[node.target.id]

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        # Only `constexpr` means anything, and Python never evaluates a local's annotation.
        spelt = ast.unparse(node.annotation).strip("'")
        constant = spelt.endswith("constexpr") or self.function.__globals__.get(spelt) is constexpr
        if constant and isinstance(node.target, ast.Name):
            self.declared.add(node.target.id)
        if node.value is not None:
            self._assign(node.target, self.evaluate(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        old, operand = self.evaluate(node.target), self.evaluate(node.value)
        self.bind(node.target, self._stored(self.arithmetic(node, old, operand)))

    def _If(self, node: ast.If) -> None:
        test = self.truth(self.evaluate(node.test))
        self.branch(node, test, lambda: self.run(node.body), lambda: self.run(node.orelse))

    def _For(self, node: ast.For) -> None:
        def iteration(value: Any) -> None:
            self.bind(node.target, value)
            self.run(node.body)

        self._refuse_else(node)
        over = self.evaluate(node.iter)
        if isinstance(over, ranges.range):
            self.for_loop(node, over, iteration)
        else:
            self.unroll(node, self.unrolled(over), iteration)

    def _While(self, node: ast.While) -> None:
        def test() -> Any:
            value = self.evaluate(node.test)
            return self.truth(value.condition if isinstance(value, ranges.condition) else value)

        self._refuse_else(node)
        self.while_loop(node, test, lambda: self.run(node.body))

    @staticmethod
    def _refuse_else(node: ast.For | ast.While) -> None:
        if node.orelse:
            raise CompilationError("a loop's `else` is not supported in a kernel", "Use a flag.")

    def _Continue(self, node: ast.Continue) -> None:
        self.leave(LIVE)

    def _Break(self, node: ast.Break) -> None:
        self.leave(LOOPING)

    def _Return(self, node: ast.Return) -> None:
        value = None if node.value is None else self.evaluate(node.value)
        self.scope[RESULT], self.assigned_at[RESULT] = value, self.locate(node)
        self.leave(RUNNING)

    def _Assert(self, node: ast.Assert) -> None:
        test = self.truth(self.evaluate(node.test))
        if isinstance(test, tensor) or not test:
            message = ast.unparse(node.test) if node.msg is None else self.evaluate(node.msg)
            self._fail(node, test, self.compilation.compute(str, message))

    def _Raise(self, node: ast.Raise) -> None:
        self._fail(node, False, "raise" if node.exc is None else repr(self.evaluate(node.exc)))
        self.leave(RUNNING)

    def _fail(self, node: ast.stmt, unless: tensor | bool, message: str) -> None:
        """Refuse the kernel if it is sure to fail here. Otherwise emit a run-time assertion."""
        if unless is False and not self.compilation.control_depth:
            verb = "assertion failed" if isinstance(node, ast.Assert) else "the kernel raises"
            raise CompilationError(f"{verb}: {message}")
        current_graph().location = self.locate(node)
        device_assert(unless, message)

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            raise CompilationError("a function inside a kernel cannot have a decorator")
        self.scope[node.name], self.assigned_at[node.name] = self._Lambda(node), self.locate(node)

    def _Lambda(self, node: Definition) -> Callable[..., Any]:
        self.compilation.has_closures = True
        return _Nested(node, self._signature(node.args), self)

    def _signature(self, spec: ast.arguments) -> inspect.Signature:
        make = inspect.Parameter
        positional = [*spec.posonlyargs, *spec.args]
        defaults = [*[None] * (len(positional) - len(spec.defaults)), *spec.defaults]
        declared = [
            *((arg, make.POSITIONAL_OR_KEYWORD, d) for arg, d in zip(positional, defaults)),
            (spec.vararg, make.VAR_POSITIONAL, None),
            *((arg, make.KEYWORD_ONLY, d) for arg, d in zip(spec.kwonlyargs, spec.kw_defaults)),
            (spec.kwarg, make.VAR_KEYWORD, None),
        ]
        return inspect.Signature(
            [
                make(arg.arg, kind, default=make.empty if d is None else self.evaluate(d))
                for arg, kind, d in declared
                if arg is not None
            ]
        )

"""The state of a compilation, and of one inlined call in it."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

from blockdsl.errors import CompilationError, Location
from blockdsl.frontend.captures import Captures
from blockdsl.frontend.limits import MAX_STEPS, MEMBERS_PER_STEP, checked_size
from blockdsl.frontend.source import Source
from blockdsl.language.builder import Builder, current_builder
from blockdsl.language.tensors import tensor

Scope = dict[str, Any]

# Entries of a scope that say how far control has come. Each flag is a bool or a bool tensor, and
# merges across a run-time `if` as any variable does. A false one makes those above it false.
LIVE = "<live>"  # no `continue`, `break` or `return` yet in this trip of the innermost loop
LOOPING = "<looping>"  # no `break` or `return` yet in that loop
RUNNING = "<running>"  # no `return` yet
RESULT = "<result>"  # what was returned, once anything has been
FLAGS = (LIVE, LOOPING, RUNNING)
# Two more entries pass through a merge, and are gone when their statement ends.
CHOICE = "<choice>"  # the value of a conditional expression
AGAIN = "<again>"  # whether a `while` loop runs another trip


def is_variable(name: str) -> bool:
    """Whether an entry of a scope is the user's, and none of those above."""
    return not name.startswith("<")


@dataclasses.dataclass(frozen=True)
class Undefined:
    """What a variable holds when it has no one value: using it is an error.

    The error is placed at `location` if there is one, and else at the use.
    """

    cause: str
    advice: str = ""
    location: Location | None = None

    def error(self) -> CompilationError:
        return CompilationError(self.cause, self.advice, self.location)


@dataclasses.dataclass(frozen=True)
class MaybeReturned:
    """The result of a call that may end without a `return`. Using it then is a fault."""

    value: Any
    returned: tensor
    function: str

    def __repr__(self) -> str:
        return f"the result of `{self.function}`, which does not return on every path"


class InlinedCall(NamedTuple):
    """All that decides how a call compiles. One that is equal to its caller would never end."""

    definition: ast.FunctionDef | ast.Lambda
    parent: Frame | None
    arguments: Hashable  # the types of the tensors, and the values of the constants


class Compilation(Builder):
    """A builder that also keeps what the front end has read and how much it has done."""

    def __init__(self, target: str, num_warps: int) -> None:
        super().__init__(target, num_warps)
        self.captures = Captures()
        self.calls: list[InlinedCall] = []  # those in progress, the outermost first
        self.uncertain = 0  # how many run-time loops and branches enclose the current statement
        self.steps = 0
        self.has_closures = False

    def spend(self, steps: int) -> None:
        """Count steps against the limit."""
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise CompilationError(
                f"the kernel unrolls to over {MAX_STEPS} statements and expressions",
                "Use `range`, which loops at run time, in place of `static_range`.",
            )

    def spend_on(self, value: Any) -> None:
        """Count the work of making a compile-time value, or of passing it."""
        self.spend(checked_size(value) // MEMBERS_PER_STEP)


def current_compilation() -> Compilation:
    builder = current_builder()
    assert isinstance(builder, Compilation)
    return builder


class Frame:
    """The variables of one call. `function` has the globals; `parent` encloses a lambda."""

    def __init__(
        self,
        source: Source,
        function: Callable[..., Any],
        variables: Scope,
        caller: Location | None,
        parent: Frame | None = None,
    ) -> None:
        self.source, self.function, self.caller, self.parent = source, function, caller, parent
        self.compilation = current_compilation()
        self.scope: Scope = {**variables, **dict.fromkeys(FLAGS, True)}
        self.assigned_at: dict[str, Location] = {}
        self.declared: set[str] = set()  # as constexpr, for their next assignment
        # The variables that no later trip of the innermost loop sees, nor anything after it.
        self.trip_locals: Collection[str] = ()
        self.uncertain_at_entry = self.compilation.uncertain

    def locate(self, node: ast.expr | ast.stmt) -> Location:
        return self.source.locate(node, self.caller)

    def explain(self, error: Exception, node: ast.expr | ast.stmt) -> CompilationError:
        """Any exception met while compiling `node`, as a refusal at the user's line."""
        if isinstance(error, RecursionError):
            error = CompilationError("expressions, calls or branches are nested too deeply here")
        elif not isinstance(error, CompilationError):
            plain = type(error) in (TypeError, ValueError, AttributeError)
            error = CompilationError(str(error) if plain else f"{type(error).__name__}: {error}")
        if error.location is None:
            error.location = self.locate(node)
            if isinstance(node, ast.expr):
                error.advice = " ".join([*self._constants_in(node), error.advice]).strip()
        return error

    def _constants_in(self, node: ast.expr) -> list[str]:
        """The sentence "BLOCK = 1000." for the numbers that `node` names, if it names any."""
        names = dict.fromkeys(n.id for n in ast.walk(node) if isinstance(n, ast.Name))
        values = {name: self.scope.get(name) for name in names}
        shown = [f"{name} = {v}" for name, v in values.items() if isinstance(v, int | float)]
        return [", ".join(shown) + "."] if shown else []

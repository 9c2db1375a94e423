"""The state of a compilation, and of one inlined call in it."""

from __future__ import annotations

import ast
import dataclasses
import os
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

from blockdsl.errors import CompilationError, Location
from blockdsl.frontend.captures import Captures
from blockdsl.frontend.fingerprints import fingerprint
from blockdsl.frontend.inert import is_inert, is_stateless
from blockdsl.frontend.limits import MAX_STEPS, MEMBERS_PER_STEP, BoundedNodes, checked_size
from blockdsl.frontend.purity import MISSING, Read, class_reads
from blockdsl.frontend.source import Source
from blockdsl.language.builder import DEFAULT_MODES, Builder, Modes, TargetInfo, current_builder
from blockdsl.language.composite import Composite
from blockdsl.language.constants import unwrap
from blockdsl.language.tensors import tensor
from blockdsl.language.types import type_of
from blockdsl.private_apis import environ

Scope = dict[str, Any]

# The control flags: entries of a scope that say whether execution has reached this point. Each is a
# bool or a bool tensor, and merges across a run-time `if` like any variable. When one is false, so
# are those listed above it.
LIVE = "<live>"  # no `continue`, `break` or `return` yet in this iteration of the innermost loop
LOOPING = "<looping>"  # no `break` or `return` yet in that loop
RUNNING = "<running>"  # no `return` yet
RESULT = "<result>"  # the returned value, once there is one
FLAGS = (LIVE, LOOPING, RUNNING)
# Two more entries pass through a merge, and are gone when their statement ends.
CHOICE = "<choice>"  # the value of a conditional expression
AGAIN = "<again>"  # whether a `while` loop runs another iteration


def is_variable(name: str) -> bool:
    """Return whether an entry of a scope is a user's variable, and not one of those above."""
    return not name.startswith("<")


@dataclasses.dataclass(frozen=True)
class Undefined:
    """The value of a variable that is not defined on every path. Using it is an error.

    The error is reported at `location` if there is one, and otherwise at the use.
    """

    cause: str
    advice: str = ""
    location: Location | None = None

    def error(self) -> CompilationError:
        return CompilationError(self.cause, self.advice, self.location)


@dataclasses.dataclass(frozen=True)
class MaybeReturned:
    """The result of a call that may end without a `return`. Using it on that path is a fault."""

    value: Any
    returned: tensor
    function: str

    def __repr__(self) -> str:
        return f"the result of `{self.function}`, which does not return on every path"


class InlinedCall(NamedTuple):
    """All that decides how a call compiles. A call equal to a caller is an infinite recursion."""

    definition: ast.FunctionDef | ast.Lambda
    parent: Frame | None
    arguments: Hashable  # the types of the tensors, and the values of the constants


class Compilation(Builder):
    """A builder that also tracks the captured values, and the work that the front end has done."""

    def __init__(self, target: TargetInfo, num_warps: int, modes: Modes = DEFAULT_MODES) -> None:
        super().__init__(target, num_warps, modes)
        self.captures = Captures()
        self.nodes = BoundedNodes()  # the node table of its graph
        self.calls: list[InlinedCall] = []  # the calls in progress, the outermost first
        self.control_depth = 0  # how many run-time loops and branches enclose this statement
        self.steps = 0
        self.has_closures = False

    def getenv(self, name: str) -> str | None:
        """Read a variable, and capture it in the dict behind `os.environ` for the fast launch."""
        stored, (key,) = environ.storage(), environ.keys((name,))
        self.captures.record(vars(os), "environ", os.environ)
        self.captures.record(stored, key, stored.get(key, MISSING))
        return os.environ.get(name)

    def compute(self, function: Callable[..., Any], *args: Any, names: Collection[str] = ()) -> Any:
        """Call `function`, and capture whatever the user's code in it or in its arguments reads.

        Every operation on a value that may be a user's object goes through here. `names` are the
        attributes that `function` itself reads.
        """
        operands = (function, *args)
        if is_inert(operands):
            return function(*args)
        before = self.nodes.lookups, len(self.effects)
        result = function(*args)
        if self.captures.record_reads(operands, names):
            return result
        if before != (self.nodes.lookups, len(self.effects)):
            self.captures.require_front_end()
            return result
        settings = self.target, self.num_warps, self.modes

        def again() -> Any:
            with Builder(*settings).active():
                return function(*args)

        self.captures.record_repeated(fingerprint(operands), again, result)
        return result

    def attribute(self, holder: Any, name: str) -> Any:
        """Return an attribute as kernels see it, and capture it, even if it is missing."""
        if isinstance(holder, tensor):
            return getattr(holder, name)
        if isinstance(holder, tuple | Composite):
            return self._member(holder, name)
        try:
            return self.captures.attribute(holder, name, getattr(holder, name))
        except AttributeError:
            self.captures.attribute(holder, name, MISSING)
            raise

    def _member(self, record: Any, name: str) -> Any:
        """Return an attribute of an immutable record. Only those from its class are captured."""
        kind = type(record)
        fields = getattr(kind, "_fields", ()) if isinstance(record, tuple) else vars(record)
        if name not in fields and not hasattr(kind, name):  # Triton's records have these
            if name == "type":
                return type_of(record)
            if name == "values" and isinstance(record, tuple):
                return tuple(record)
        if name in fields or is_stateless(kind):
            return unwrap(getattr(record, name))
        reads = class_reads(kind, name)
        part = reads[-1].value if reads else MISSING
        is_method = callable(part) or isinstance(part, classmethod)
        if (hasattr(type(part), "__get__") and not is_method) or hasattr(kind, "__getattr__"):
            return unwrap(self.compute(_attribute_of, record, name, names=[name]))
        for read in reads or [Read(kind, name, getattr(kind, name, MISSING))]:
            self.captures.record(*read)
        return unwrap(getattr(record, name))

    def spend(self, steps: int) -> None:
        """Count `steps` of work against MAX_STEPS."""
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise CompilationError(
                f"the kernel unrolls to over {MAX_STEPS} statements and expressions",
                "Use `range`, which loops at run time, in place of `static_range`.",
            )

    def spend_on(self, value: Any) -> None:
        """Count the work of making a compile-time value, or of passing it."""
        self.spend(checked_size(value) // MEMBERS_PER_STEP)


def _attribute_of(holder: Any, name: str) -> Any:
    """Do `getattr`. purity.py can analyse this call, because the caller tells it the name."""
    return getattr(holder, name)


def current_compilation() -> Compilation:
    builder = current_builder()
    assert isinstance(builder, Compilation)
    return builder


class Frame:
    """The variables of one inlined call.

    `function` supplies the globals, and `parent` is the frame that encloses a nested function.
    """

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
        self.declared: set[str] = set()  # names annotated constexpr, until their next assignment
        # The variables that are dead at the end of each iteration of the innermost loop.
        self.iteration_locals: Collection[str] = ()
        self.control_depth_at_entry = self.compilation.control_depth

    def locate(self, node: ast.expr | ast.stmt) -> Location:
        return self.source.locate(node, self.caller)

    def as_compilation_error(self, error: Exception, node: ast.expr | ast.stmt) -> CompilationError:
        """Turn any exception from compiling `node` into a `CompilationError` at the user's line."""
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
        """Return a sentence such as "BLOCK = 1000." for the numbers that `node` names, if any."""
        names = dict.fromkeys(n.id for n in ast.walk(node) if isinstance(n, ast.Name))
        values = {name: self.scope.get(name) for name in names}
        shown = [f"{name} = {v}" for name, v in values.items() if isinstance(v, int | float)]
        return [", ".join(shown) + "."] if shown else []

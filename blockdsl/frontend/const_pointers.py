"""The check that a kernel does not write through a parameter annotated `bl.const`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

from blockdsl.errors import CompilationError
from blockdsl.frontend.frame import Scope
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import all_effects, incoming_values, toposort
from blockdsl.ir.uop import Program, UOp
from blockdsl.language.composite import leaves
from blockdsl.language.tensors import tensor
from blockdsl.language.types import const


def _is_const(annotation: object) -> bool:
    if isinstance(annotation, str):
        return annotation.strip("'\"").rpartition(".")[2].partition(" ")[0] == "const"
    return annotation is const


def check_const_pointers(program: Program, signature: inspect.Signature, arguments: Scope) -> None:
    """Raise at the first such write. As in Triton, a pointer cast from an integer is not const."""
    names = [name for name, x in signature.parameters.items() if _is_const(x.annotation)]
    found = leaves(tuple(arguments[name] for name in names))
    if not (protected := {leaf.uop for leaf in found if isinstance(leaf, tensor)}):
        return
    with program.graph.active():
        incoming = incoming_values(program.body)

    def pointer_sources(node: UOp) -> Iterable[UOp]:
        return [x for x in incoming.get(node, node.src) if x.dtype.is_ptr()]

    for effect in all_effects(program.body):
        if effect.op is Op.STORE or (effect.op is Op.ATOMIC and effect.arg.kind != "load"):
            for param in protected.intersection(toposort(effect.src[:1], pointer_sources)):
                cause = f"this writes through `{param.arg.name}`, which is annotated `const`"
                raise CompilationError(cause, "", effect.loc)

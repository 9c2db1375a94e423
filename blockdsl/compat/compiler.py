"""`triton.compile`: compiling ahead of time, from a signature instead of arguments."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Mapping
from typing import Any

from blockdsl.compat.driver import active, target_name
from blockdsl.compat.jit import CompiledKernel, MockTensor
from blockdsl.ir.dtypes import DType, pointee
from blockdsl.language.target_info import Target
from blockdsl.language.types import str_to_ty
from blockdsl.runtime.kernel import Kernel
from blockdsl.runtime.options import OPTION_NAMES


@dataclasses.dataclass
class ASTSource:
    """A kernel, the type of each parameter by name, and the values of its constexprs.

    `constexprs` and `attrs` are keyed by a parameter's name or by `(position,)`. The one attribute
    that counts is `["tt.divisibility", 16]`.
    """

    fn: Kernel
    signature: Mapping[str, str]
    constexprs: Mapping[Any, Any] | None = None
    attrs: Mapping[Any, Any] | None = None

    def _by_name(self, values: Mapping[Any, Any] | None) -> dict[str, Any]:
        names = self.fn.arg_names
        return {k if isinstance(k, str) else names[k[0]]: v for k, v in (values or {}).items()}

    def typed(self) -> tuple[Kernel, dict[str, Any]]:
        """The kernel with its signature as annotations, and values that promise no more."""
        kernel = Kernel(self.fn.fn, debug=getattr(self.fn, "debug", None))
        kernel.source = self.fn.source
        values, attrs = self._by_name(self.constexprs), self._by_name(self.attrs)
        for position, param in enumerate(kernel.params):
            name = param.name
            if name in values or name not in self.signature:
                kernel.params[position] = param._replace(is_constexpr=True)
                continue
            dtype = str_to_ty(self.signature[name], None)
            aligned = ("tt.divisibility", 16) in map(tuple, attrs.get(name, ()))
            if not isinstance(dtype, DType):
                raise NotImplementedError(
                    f"`triton.compile` cannot take `{name}` as {self.signature[name]!r}: "
                    "give constexprs a value, and use `kernel.compile` for tuples and descriptors"
                )
            if dtype.is_ptr():
                offset = 0 if aligned else pointee(dtype).itemsize
                values[name] = MockTensor(pointee(dtype), misalignment=offset)
            else:
                kernel.params[position] = param._replace(dtype=dtype)
                values[name] = 16 if aligned else 2  # a launch specialises on 1, but not on 2
        return kernel, values


def compile(
    src: ASTSource, target: Target | None = None, options: Mapping[str, Any] | None = None
) -> CompiledKernel:
    """Compile for `target`, or for the active device. Options that blockdsl lacks are dropped."""
    if not isinstance(src, ASTSource):
        raise NotImplementedError(
            "`triton.compile` takes only an ASTSource: blockdsl does not read Triton's IR files"
        )
    kernel, arguments = src.typed()
    arguments.update(item for item in (options or {}).items() if item[0] in OPTION_NAMES)
    built = kernel.compile(target=target_name(target or active.get_current_target()), **arguments)
    return CompiledKernel(built, kernel, (), arguments)


@dataclasses.dataclass
class Backend:
    """What PyTorch asks of Triton's back end for its own cache keys."""

    target: Target

    def hash(self) -> str:
        return f"blockdsl-{target_name(self.target)}"

    def parse_options(self, options: Mapping[str, Any]) -> types.SimpleNamespace:
        return types.SimpleNamespace(**options)

"""`blockdsl compile`: from a file, a signature and a target to code and its launch metadata."""

from __future__ import annotations

import ast
import dataclasses
import json
import re
import runpy
import sys
from pathlib import Path
from typing import Any

from blockdsl.ir import numerics
from blockdsl.ir.dtypes import DType, pointee, to_dtype
from blockdsl.runtime.compiled import CompiledKernel
from blockdsl.runtime.kernel import Kernel
from blockdsl.runtime.specialize import ALIGNMENT, Parameter

SIGNATURE_HELP = (
    "an item for each parameter, as in '*fp32:16, *fp32, i32:16, 1024': a pointer or scalar type, "
    "with ':16' if it is a multiple of 16, or a constexpr's value"
)
_ITEM = re.compile(r"""(?:'[^']*'|"[^"]*"|\([^()]*\)|[^,])+""")


@dataclasses.dataclass
class _Address:
    """A pointer with no extent, so the code allows for any overlap between the arguments."""

    address: int
    dtype: DType

    def data_ptr(self) -> int:
        return self.address


def _find_kernel(file: Path, name: str) -> Kernel:
    sys.path.insert(0, str(file.resolve().parent))  # as when Python runs the file
    defined = runpy.run_path(str(file))
    kernels = {key: getattr(value, "base_kernel", value) for key, value in defined.items()}
    kernels = {key: value for key, value in kernels.items() if isinstance(value, Kernel)}
    if name not in kernels:
        raise ValueError(f"{file} has no kernel `{name}`; it has: {', '.join(kernels) or 'none'}")
    kernel: Kernel = kernels[name]
    return kernel


def _example(param: Parameter, item: str) -> Any:
    """An argument that specialises as `item` says, and no further."""
    if param.is_constexpr or item == "None":
        try:
            return ast.literal_eval(item)
        except (SyntaxError, ValueError):
            return to_dtype(item)
    spelling, _, hint = item.partition(":")
    if hint not in ("", str(ALIGNMENT)):
        raise ValueError(f"the only hint is ':{ALIGNMENT}'")
    dtype = to_dtype(spelling)
    if dtype.is_ptr():
        element = pointee(dtype)
        own = (param.num + 1) * ALIGNMENT  # No two arguments may look like twins.
        return _Address(own if hint else own + element.itemsize, element)
    if param.dtype not in (None, dtype):
        raise ValueError(f"the kernel annotates it as {param.dtype}")
    if param.dtype is None and dtype.is_floating() and dtype.name not in ("fp16", "fp32"):
        raise ValueError(f"a scalar of that type needs the annotation `bl.{dtype}` in the kernel")
    return numerics.storage(dtype).type(ALIGNMENT if hint else 3)  # 1 would be built in


def _examples(kernel: Kernel, signature: str) -> dict[str, Any]:
    items = [item.strip() for item in _ITEM.findall(signature)]
    if len(items) > len(kernel.params):
        raise ValueError(
            f"the signature has {len(items)} items, but the parameters of {kernel.__name__} are "
            f"{', '.join(kernel.arg_names)}"
        )
    examples = {}
    for param, item in zip(kernel.params, items):
        try:
            examples[param.name] = _example(param, item)
        except ValueError as error:
            raise ValueError(f"`{param.name}` cannot be {item!r}: {error}") from None
    return examples


def launch_metadata(built: CompiledKernel) -> dict[str, Any]:
    """A GPU kernel takes its `parameters` in order, each at its own size."""
    parameters = [
        {"name": param.arg.name, "type": param.dtype.canonical, "multiple_of": param.arg.divisor}
        for param in built.program.params
    ]
    for hidden in getattr(built.binary, "param_types", ())[len(parameters) :]:
        parameters.append({"name": "(print and assert buffer)", "type": hidden.canonical})
    return {
        "kernel": built.name,
        "target": built.target,
        "entry": getattr(built.binary, "entry", None),
        "threads": built.metadata.threads,
        "shared_bytes": built.metadata.shared,
        "parameters": parameters,
    }


def compile_file(
    file: Path,
    name: str,
    signature: str,
    target: str,
    emit: str | None,
    output: Path | None,
    **options: int | None,
) -> None:
    kernel = _find_kernel(file, name)
    given = {option: value for option, value in options.items() if value is not None}
    # A tensor map is a parameter that only blockdsl's own launcher knows how to make.
    built = kernel.compile(**given | _examples(kernel, signature), target=target, tma=False)
    emit = emit or ("ptx" if "ptx" in built.asm else "llir")
    if emit not in built.asm:
        raise ValueError(f"{target} has no {emit!r}; --emit takes {', '.join(built.asm)}")
    code, metadata = built.asm[emit], json.dumps(launch_metadata(built), indent=2)
    if output is not None:
        if output.resolve() == file.resolve():
            raise ValueError(f"--output would overwrite the source, {file}")
        output.write_bytes(code if isinstance(code, bytes) else code.encode())
        output.with_name(f"{output.name}.json").write_text(f"{metadata}\n")
    elif isinstance(code, bytes):
        raise ValueError(f"a {emit} is binary: name a file for it with --output")
    else:
        print(code)
        print(metadata, file=sys.stderr)

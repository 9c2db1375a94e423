"""`blockdsl compile`: from a file, a signature and a target to code and its launch metadata."""

from __future__ import annotations

import ast
import inspect
import itertools
import json
import re
import runpy
import sys
from pathlib import Path
from typing import Any

from blockdsl.backends.target import target_named
from blockdsl.ir.dtypes import to_dtype
from blockdsl.language.constants import constexpr
from blockdsl.runtime.compiled import CompiledKernel
from blockdsl.runtime.kernel import Kernel
from blockdsl.runtime.signature import ALIGNMENT, Signature, Slot, declared_slot
from blockdsl.runtime.specialize import Parameter, scalar_dtype

SIGNATURE_HELP = (
    "an item for each parameter, as in '*fp32:16, *fp32, i32:16, 1024': a pointer or scalar type, "
    "with ':16' if it is a multiple of 16, or a constexpr's value"
)
_ITEM = re.compile(r"""(?:'[^']*'|"[^"]*"|\([^()]*\)|[^,])+""")


def _find_kernel(file: Path, name: str) -> Kernel:
    sys.path.insert(0, str(file.resolve().parent))  # as when Python runs the file
    defined = runpy.run_path(str(file))
    kernels = {key: getattr(value, "base_kernel", value) for key, value in defined.items()}
    kernels = {key: value for key, value in kernels.items() if isinstance(value, Kernel)}
    if name not in kernels:
        raise ValueError(f"{file} has no kernel `{name}`; it has: {', '.join(kernels) or 'none'}")
    kernel: Kernel = kernels[name]
    return kernel


def _declared(param: Parameter, item: str | None) -> Slot | constexpr:
    """Return what an item of the signature says of a parameter. None stands for its default."""
    if item is None:
        if param.default is inspect.Parameter.empty:
            raise ValueError("it has no default")
        if param.is_constexpr or not isinstance(param.default, int | float):
            return constexpr(param.default)
        return Slot(param.dtype or scalar_dtype(param.default))
    if param.is_constexpr or item == "None":
        try:
            return constexpr(ast.literal_eval(item))
        except (SyntaxError, ValueError):
            return constexpr(to_dtype(item))
    spelling, _, hint = item.partition(":")
    if hint not in ("", str(ALIGNMENT)):
        raise ValueError(f"the only hint is ':{ALIGNMENT}'")
    dtype = to_dtype(spelling)
    if param.dtype not in (None, dtype):
        raise ValueError(f"the kernel annotates it as {param.dtype}")
    return declared_slot(dtype, bool(hint))


def parse_signature(kernel: Kernel, text: str) -> Signature:
    items = [item.strip() for item in _ITEM.findall(text)]
    if len(items) > len(kernel.params):
        raise ValueError(
            f"the signature has {len(items)} items, but the parameters of {kernel.__name__} are "
            f"{', '.join(kernel.arg_names)}"
        )
    declared = {}
    for param, item in itertools.zip_longest(kernel.params, items):
        try:
            declared[param.name] = _declared(param, item)
        except ValueError as error:
            problem = "is missing" if item is None else f"cannot be {item!r}"
            raise ValueError(f"`{param.name}` {problem}: {error}") from None
    return Signature.declare(declared)


def launch_metadata(built: CompiledKernel) -> dict[str, Any]:
    """Return how to launch it. A GPU kernel takes its `parameters` in order, each at its size."""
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
    declared = parse_signature(kernel, signature)
    given = {option: value for option, value in options.items() if value is not None}
    # A tensor map is a parameter that only blockdsl's own launcher knows how to make.
    built = kernel.compile_declared(declared, target_named(target), given | {"tma": False})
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

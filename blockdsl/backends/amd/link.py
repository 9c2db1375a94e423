"""Turns a kernel's LLVM IR into its assembly, and links the code object that HIP loads."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from blockdsl.backends.amd.chips import CHIPS
from blockdsl.backends.amd.occupancy import with_one_more_program
from blockdsl.backends.llvm.machine import Machine
from blockdsl.errors import DeviceError

Code = TypeVar("Code", str, bytes)

LLD_RELEASES = range(24, 14, -1)  # older ones refuse code object version 5


def machine_for(target: str) -> Machine:
    """Return LLVM's machine for `target`, with 16-bit registers turned off.

    With those, on RDNA 3, LLVM moves a WMMA's operands one element at a time.
    """
    return Machine("amdgcn-amd-amdhsa", target, "-real-true16", level=3)


def optimized(llir: str, target: str) -> Any:
    """Return the optimised LLVM module that code is generated from."""
    return machine_for(target).optimize(llir, 3)


def generated(emit: Callable[[Any], Code], llir: str, target: str, shared_bytes: int) -> Code:
    """Return what `emit` makes of the optimised module.

    If a few registers fewer let one more program fit, and cause no spill, that version is taken.
    """
    code = emit(optimized(llir, target))
    used = _metadata(code, "vgpr_count")
    if (bounded := with_one_more_program(llir, CHIPS[target], used, shared_bytes)) is None:
        return code
    tighter = emit(optimized(bounded, target))
    return code if _metadata(tighter, "vgpr_spill_count") else tighter


def _metadata(code: str | bytes, key: str) -> int:
    """Return a count from the kernel's metadata. An object file has that as MessagePack."""
    if isinstance(code, str):
        return int(re.findall(rf"\.{key}:\s+(\d+)", code)[0])
    packed = code.partition(bytes([0xA1 + len(key)]) + f".{key}".encode())[2]
    size = {0xCC: 1, 0xCD: 2, 0xCE: 4}.get(packed[0])
    return int.from_bytes(packed[1 : 1 + size], "big") if size else packed[0]


def assembly(llir: str, target: str, shared_bytes: int = 0) -> str:
    return generated(machine_for(target).assembly, llir, target, shared_bytes)


def find_linker() -> str:
    rocm = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm", "bin", "ld.lld")
    for name in (rocm, *(f"ld.lld-{release}" for release in LLD_RELEASES), "ld.lld"):
        if found := shutil.which(name):
            return found
    raise DeviceError(
        "an AMD code object needs LLVM's linker, and there is no `ld.lld` on the PATH or in ROCm.\n"
        "  Install ROCm (or set ROCM_PATH), or lld 15 or newer: `apt-get install lld-19`.\n"
        '  `asm["llir"]`, `asm["amdgcn"]` and the `sim:` back ends work without it.'
    )


def code_object(llir: str, target: str, shared_bytes: int) -> bytes:
    linker = find_linker()
    code = generated(machine_for(target).object_code, llir, target, shared_bytes)
    with tempfile.TemporaryDirectory() as folder:
        relocatable, linked = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        relocatable.write_bytes(code)
        command = [linker, "-shared", "--no-undefined", str(relocatable), "-o", str(linked)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise DeviceError(
                f"{linker} could not link a kernel for {target}; it must be release 15 or newer, "
                f"as from `apt-get install lld-19`.\n{done.stderr}"
            )
        return linked.read_bytes()

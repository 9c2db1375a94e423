"""Turns a kernel's LLVM IR into its assembly, and links the code object that HIP loads."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from blockdsl.backends.llvm.machine import Machine
from blockdsl.errors import DeviceError

LLD_RELEASES = range(24, 14, -1)  # older ones refuse code object version 5


def machine_for(target: str) -> Machine:
    """Return LLVM's machine for `target`, with 16-bit registers turned off.

    With those, on RDNA 3, LLVM moves a WMMA's operands one element at a time.
    """
    return Machine("amdgcn-amd-amdhsa", target, "-real-true16", level=3)


def optimized(llir: str, target: str) -> Any:
    """Return the optimised LLVM module that code is generated from."""
    return machine_for(target).optimize(llir, 3)


def assembly(llir: str, target: str) -> str:
    return machine_for(target).assembly(optimized(llir, target))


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


def code_object(llir: str, target: str) -> bytes:
    linker = find_linker()
    with tempfile.TemporaryDirectory() as folder:
        relocatable, linked = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        relocatable.write_bytes(machine_for(target).object_code(optimized(llir, target)))
        command = [linker, "-shared", "--no-undefined", str(relocatable), "-o", str(linked)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise DeviceError(
                f"{linker} could not link a kernel for {target}; it must be release 15 or newer, "
                f"as from `apt-get install lld-19`.\n{done.stderr}"
            )
        return linked.read_bytes()

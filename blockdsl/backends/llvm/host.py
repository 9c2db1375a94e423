"""The host's processor, with the features that this process may really use.

LLVM's own answer needs two corrections on Linux. On AArch64 it leaves out the dot-product and
matrix instructions, which the kernel reports. On x86-64 it lists AMX, whose registers a process
must first ask for.
"""

from __future__ import annotations

import ctypes
import functools
import sys

from blockdsl.backends.llvm.machine import Machine, llvm

_AT_HWCAP, _AT_HWCAP2 = 16, 26
# LLVM's name for each feature, with its entry of the auxiliary vector and its bit there.
ARM_CAPABILITIES = {"dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13), "bf16": (_AT_HWCAP2, 14)}
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@functools.cache
def host_machine() -> Machine:
    binding = llvm()
    triple, features = binding.get_process_triple(), dict(binding.get_host_cpu_features())
    if triple.startswith("aarch64") and sys.platform == "linux":
        for name, (entry, bit) in ARM_CAPABILITIES.items():
            features[name] = bool(_auxiliary_value(entry) >> bit & 1)
    if features.get("amx-tile") and not _request_tile_registers():
        features |= {name: False for name in features if name.startswith("amx-")}
    listed = ",".join(f"{'+' if has else '-'}{name}" for name, has in sorted(features.items()))
    return Machine(triple, binding.get_host_cpu_name(), listed)


def _auxiliary_value(entry: int) -> int:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return int(getauxval(ctypes.c_ulong(entry)))


def _request_tile_registers() -> bool:
    """Ask Linux to let this process and its forks use AMX. Return whether it does."""
    if sys.platform != "linux":
        return False
    words = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*words) == 0)

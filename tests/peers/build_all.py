"""A pytest plugin that also builds each kernel of any suite into a cubin or an AMD code object.

    pytest -p tests.peers.build_all tests/language --backend cpu

BUILD_TARGETS lists the chips. The linker refuses undefined symbols, so a passing suite has none.
"""

import os

from blockdsl.runtime.compiled import CompiledKernel

TARGETS = os.environ.get("BUILD_TARGETS", "sm_80,sm_90a,gfx942,gfx1100").split(",")
build = CompiledKernel.__init__


def build_for_all(self, call, target, *rest):
    build(self, call, target, *rest)
    for chip in TARGETS:
        build(other := object.__new__(CompiledKernel), call, chip, *rest)
        assert other.asm["cubin" if chip.startswith("sm_") else "hsaco"].startswith(b"\x7fELF")


CompiledKernel.__init__ = build_for_all

"""A pytest plugin that also builds each kernel of any suite into a cubin or an AMD code object.

    pytest -p tests.peers.build_all tests/language --backend cpu

BUILD_TARGETS lists the chips. The linker refuses undefined symbols, so a passing suite has none.
"""

import os

from blockdsl.backends.target import target_named
from blockdsl.runtime.kernel import Kernel

TARGETS = os.environ.get("BUILD_TARGETS", "sm_80,sm_90a,gfx942,gfx1100").split(",")
build = Kernel._variant


def build_for_all(kernel, call, target, options):
    compiled = build(kernel, call, target, options)
    for chip in map(target_named, TARGETS):
        code = build(kernel, call, chip, options).asm["cubin" if chip.kind == "cuda" else "hsaco"]
        assert code.startswith(b"\x7fELF")
    return compiled


Kernel._variant = build_for_all

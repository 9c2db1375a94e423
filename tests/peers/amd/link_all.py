"""A pytest plugin that also builds each kernel of any suite into a code object for AMD chips.

    pytest -p tests.peers.amd.link_all tests/language --backend sim:gfx942 -k sim

LINK_TARGETS lists the chips. The linker refuses undefined symbols, so a suite that passes has none.
"""

import functools
import os

from blockdsl.backends.amd import link
from blockdsl.runtime.compiled import CompiledKernel

TARGETS = os.environ.get("LINK_TARGETS", "gfx942,gfx1100").split(",")
code_object = functools.cache(link.code_object)
build = CompiledKernel.__init__


def build_and_link(self, call, target, *rest):
    build(self, call, target, *rest)
    for chip in TARGETS:
        other = self if chip == target else object.__new__(CompiledKernel)
        if other is not self:
            build(other, call, chip, *rest)
        code_object(other.binary.llir, chip)


CompiledKernel.__init__ = build_and_link


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"linked {code_object.cache_info().currsize} code objects")

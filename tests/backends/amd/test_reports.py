import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.amd import reports
from tests.backends.amd import kernels


@blockdsl.kernel
def show(x, BLOCK: bl.constexpr):
    values = bl.load(x + bl.arange(0, BLOCK))
    bl.device_print('é "%s"\\', values, values > 1, values.to(bl.float64) / 4)
    bl.device_print("bits", bl.program_id(0).to(bl.int64) - 1, hex=True)


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_prints_what_the_interpreter_does(target, capsys):
    x = np.arange(4, dtype="f2")
    with blockdsl.use_backend("interpreter"):
        show[2](x, 4)
    expected = capsys.readouterr().out
    assert "s_endpgm" in kernels.launch(target, show, x, 4, grid=2)["amdgcn"]
    assert capsys.readouterr().out == expected


def test_says_how_many_lines_did_not_fit(monkeypatch, capsys):
    monkeypatch.setattr(reports, "MOST_LINES", 5)
    kernels.launch("gfx942", show, np.zeros(8, "f4"), 8)
    *lines, last = capsys.readouterr().out.splitlines()
    assert len(lines) == 5 and last.startswith("(4 more lines")


@blockdsl.kernel
def guarded(x, lock):
    while bl.atomic_cas(lock, 0, 1) != 0:
        pass
    values = bl.load(x + bl.program_id(0) * 256 + bl.arange(0, 256))
    bl.device_assert(values >= 0, '"négative", !')
    bl.store(x + bl.sum(values), 0)
    bl.atomic_xchg(lock, 0)


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_an_assertion_names_its_line_and_leaves_no_program_waiting(target, debug):
    x, lock = np.zeros(1024, "i4"), np.zeros(1, "i4")
    asm = kernels.launch(target, guarded, x, lock, grid=4, debug=debug)
    assert ("s_trap" in asm["amdgcn"]) != debug
    x[256:512] = -(2**20)
    with pytest.raises(blockdsl.KernelFault, match=r'\(1, 0, 0\): "négative", !') as caught:
        kernels.launch(target, guarded, x, lock, grid=4, debug=debug)
    assert "bl.device_assert(values >= 0" in str(caught.value)
    assert not debug or caught.value.__context__ is None  # no deadlock or stray store followed


def test_a_launch_waits_only_for_a_kernel_that_has_a_buffer_to_read():
    x = np.zeros(4, "i4")
    assert guarded.compile(x, x, target="gfx942").binary.reports is None
    assert guarded.compile(x, x, target="gfx942", debug=True).binary.reports


@blockdsl.kernel
def adds_after_asserting(x, n, step):
    for i in range(n):
        bl.device_assert(bl.load(x + i) > 0)
        bl.store(x + bl.program_id(0).to(bl.int64) + step, i)
    bl.store(x + step + n, 1)


def test_llvm_survives_an_assertion_on_rdna3():
    x = np.ones(4, "i4")
    text = adds_after_asserting.compile(x, 2, 2**40, target="gfx1100").asm["amdgcn"]
    assert "s_trap 3" in text and "s_sethalt" not in text

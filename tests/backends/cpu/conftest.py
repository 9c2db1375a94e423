"""Runs a kernel on the CPU back end for a chosen processor, and compares with the interpreter."""

import numpy as np
import pytest

import blockdsl
from blockdsl.backends.cpu import target
from blockdsl.backends.cpu.target import CPUS, host


def runnable():
    """The host, and the smaller processors whose code it can run."""
    mine = host()
    if not mine.machine.triple.startswith("x86"):
        return {"host": mine}
    names = ["x86-64"] + ["avx2"] * (mine.vector_bytes > 32)
    return {"host": mine} | {name: CPUS[name].on(mine.machine.triple) for name in names}


@pytest.fixture(autouse=True)
def on_cpu():
    with blockdsl.use_backend("cpu"):
        yield


@pytest.fixture(params=list(runnable()))
def processor(request, monkeypatch):
    chosen = runnable()[request.param]
    monkeypatch.setattr(target, "host", lambda: chosen)
    return chosen


@pytest.fixture
def agree():
    def compare(kernel, grid, *args, rtol=0.0, **meta):
        outcomes = []
        for backend in ("interpreter", "cpu"):
            copies = {id(x): x.copy(order="K") for x in args if isinstance(x, np.ndarray)}
            with blockdsl.use_backend(backend):
                blockdsl.kernel(kernel.fn)[grid](*[copies.get(id(x), x) for x in args], **meta)
            outcomes.append(copies.values())
        for wanted, got in zip(*outcomes):
            if rtol and wanted.dtype.kind not in "iub":
                wanted, got = wanted.astype(float), got.astype(float)
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(got, wanted, rtol=0, atol=rtol * scale)
            else:
                np.testing.assert_array_equal(got, wanted)

    return compare

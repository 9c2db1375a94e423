"""Runs a kernel on the CPU back end for a chosen processor, and compares with the interpreter."""

import numpy as np
import pytest

import blockdsl
from blockdsl.backends.cpu import target

# The host, and the processors of other vector widths whose code it can run.
WIDTH = target.host().vector_bytes
PROCESSORS = ["host", *(n for n in target.runnable() if target.CPUS[n].vector_bytes != WIDTH)]


@pytest.fixture(autouse=True)
def on_cpu():
    with blockdsl.use_backend("cpu"):
        yield


@pytest.fixture(params=PROCESSORS)
def processor(request, monkeypatch):
    name = None if request.param == "host" else request.param
    monkeypatch.setenv("BLOCKDSL_CPU", name or "")
    return target.processor(name)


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

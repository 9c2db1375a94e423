"""Each private interface agrees with the public one. CI runs this on two sets of versions."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from blockdsl.private_apis import environ, ndarray, pytorch
from blockdsl.private_apis.ndarray import Field


def word(address, position, bits=64):
    return getattr(ctypes, f"c_int{bits}").from_address(address + 8 * position).value


def test_numpys_fields():
    base = np.zeros((4, 6), np.int16)
    x = base[1:, ::-2]
    x.flags.writeable = False
    assert word(id(x), Field.DATA) == x.ctypes.data and word(id(x), Field.RANK, 32) == 2
    for field, values in (Field.SHAPE, x.shape), (Field.STRIDES, x.strides):
        assert (word(word(id(x), field), 0), word(word(id(x), field), 1)) == values
    assert word(id(x), Field.BASE) == id(base) and word(id(x), Field.DTYPE) == id(x.dtype)
    assert word(id(x.dtype), ndarray.ITEMSIZE, ndarray.ITEMSIZE_BITS) == 2
    both = ndarray.OWNS_DATA | ndarray.WRITEABLE
    assert [word(id(each), Field.FLAGS, 32) & both for each in (base, x)] == [both, 0]


def test_the_environments_storage(monkeypatch):
    monkeypatch.setenv("BLOCKDSL_PRESENT", "yes")
    names = "BLOCKDSL_PRESENT", "BLOCKDSL_ABSENT"
    assert type(environ.storage()) is dict and environ.read(names) == {names[0]: "yes"}
    monkeypatch.setattr(os, "environ", {names[1]: "1"})
    assert environ.read(names) == {names[1]: "1"}


@pytest.mark.parametrize("moment", [0, 1, 4])
def test_a_program_may_replace_the_environment_at_any_moment(moment):
    launch = "target = add[1](x, x, x, 1, BLOCK=1).target"
    lines = ["from benchmarks.workloads.kernels import add", *[launch] * 3]
    lines.insert(moment, "os.environ = os.environ.copy()")
    lines += [launch, launch, "os.environ['BLOCKDSL_BACKEND'] = 'interpreter'", launch]
    script = "\n".join(["import os, numpy; x = numpy.ones(1)", *lines, "print(target)"])
    settings = os.environ | {"BLOCKDSL_BACKEND": "cpu"}
    assert subprocess.check_output([sys.executable, "-c", script], env=settings) == b"interpreter\n"


def test_pytorchs_c_getters():
    x = torch.zeros(10, dtype=torch.float16)[3:]
    view, found = pytorch.c_view(x), {}
    for (name, bits), address in zip(pytorch.C_GETTERS.items(), pytorch.c_getter_addresses()):
        result, pointer = getattr(ctypes, f"c_int{bits}")(), ctypes.c_void_p
        getter = ctypes.CFUNCTYPE(ctypes.c_int32, pointer, pointer)(address)
        assert getter(id(x) + 8 * view.handle, ctypes.byref(result)) == 0
        found[name] = result.value
    assert found.pop("dtype") == view.dtype != pytorch.c_view(x.float()).dtype
    assert list(found.values()) == [-1, x.data_ptr(), 3, 20]
    assert word(x._cdata, view.keys_at) == view.keys != pytorch.c_view(x._neg_view()).keys


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pytorchs_hooks():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, seen = torch.zeros(1), []

    def look(y):
        seen.append(pytorch.active_tracer())
        return y + 1

    look(x), make_fx(look)(x), torch.jit.trace(look, x, check_trace=False)
    assert seen == [None, "make_fx or torch.export", "torch.jit.trace"]
    pytorch.hooks().increment_versions((x,))
    assert x._version == 1
    assert not pytorch.is_in_forward_mode() and not pytorch.is_profiling()
    with torch.autograd.forward_ad.dual_level(), torch.autograd.profiler.profile():
        assert pytorch.is_in_forward_mode() and pytorch.is_profiling()
    assert pytorch.dispatch_keys([x._neg_view()]) != pytorch.dispatch_keys([x])

"""Every form of an access keeps its cache modifier, as the machine's own bits."""

import re

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.gpu.products import small_integers


@blockdsl.kernel
def copy(x, out, FORM: bl.constexpr, LOAD: bl.constexpr, STORE: bl.constexpr):
    i = 0 if FORM == "scalar" else bl.arange(0, 1024)
    if FORM == "64-bit addresses":
        x, out = x.to(bl.int64).to(x.dtype), out.to(bl.int64).to(out.dtype)
    value = bl.load(x + i, cache_modifier=LOAD)
    bl.store(out + i, value, cache_modifier=STORE)


@pytest.mark.parametrize("form", ["scalar", "buffer", "64-bit addresses"])
@pytest.mark.parametrize(
    "target, load, store, load_bits, store_bits",
    [
        ("gfx942", ".cv", ".wt", "sc0 sc1", "sc0 sc1"),
        ("gfx942", ".cg", ".cg", "sc1", "sc1"),
        ("gfx942", ".cg", ".cs", "sc1", " nt"),
        ("gfx90a", ".cv", ".cs", "glc", "slc"),
        ("gfx1100", ".cg", ".wt", "glc", "dlc"),
        ("gfx1201", ".cv", ".wt", "SCOPE_SYS", "SCOPE_SYS"),
    ],
)
def test_amd_accesses(form, target, load, store, load_bits, store_bits):
    x, out = np.arange(1, 1025, dtype="f4"), np.zeros(1024, "f4")
    with blockdsl.use_backend(f"sim:{target}"):
        text = copy[1](x, out, form, load, store).asm["amdgcn"]
    assert (out == x).sum() == (1 if form == "scalar" else 1024)
    for kind, bits in (("load", load_bits), ("store", store_bits)):
        lines = re.findall(rf"(?:buffer|global)_{kind}.*", text)
        assert lines and all(bits in line for line in lines)


@blockdsl.kernel
def publish(data, flag):
    bl.store(data + bl.arange(0, 1024), 1.0, cache_modifier=".wt")
    bl.debug_barrier()
    bl.store(flag, 1, cache_modifier=".wt")


def test_data_that_is_written_through_arrives_before_its_flag():
    text = publish.compile(np.zeros(1024, "f4"), np.zeros(1, "i4"), target="gfx942").asm["amdgcn"]
    assert re.search(r"(?s)buffer_store.*s_waitcnt vmcnt\(0\).*s_barrier.*global_store", text)


@blockdsl.kernel
def product(a, b, out, K, LOAD: bl.constexpr, STORE: bl.constexpr, STEP: bl.constexpr):
    i, acc = bl.arange(0, 64), bl.zeros((64, 64), bl.float32)
    at = i[:, None] * 64 + i[None, :]
    for k in range(K):
        left = bl.load(a + (k * 4096 + at) * STEP, cache_modifier=LOAD)
        acc = bl.dot(left, bl.load(b + (k * 4096 + at) * STEP, cache_modifier=LOAD), acc)
    bl.store(out + at, acc, cache_modifier=STORE)


def multiplied(target, load="", store="", step=1):
    a, out = small_integers((2, 64, 64 * step), np.float32), np.zeros((64, 64), np.float32)
    with blockdsl.use_backend(f"sim:{target}"):
        built = product[1](a, a.copy(), out, 2, load, store, step)
    np.testing.assert_array_equal(out, (a[..., ::step] @ a[..., ::step]).sum(0))
    return built.asm


@pytest.mark.parametrize(
    "target, load, step, form",
    [
        ("sm_80", ".ca", 1, "cp.async.ca"),
        ("sm_80", ".cg", 1, "cp.async.cg"),
        ("sm_80", ".cg", 2, "ld.global.cg"),
        ("sm_80", ".cv", 1, "ld.global.cv"),
        ("sm_90a", ".cg", 1, "cp.async.bulk"),
        ("sm_90a", ".cv", 1, "ld.global.cv"),
    ],
)
def test_nvidia_loads_that_feed_a_product(target, load, step, form):
    ptx = multiplied(target, load, step=step)["ptx"]
    assert set(re.findall(r"ld\.global\.\w+|cp\.async\.(?:ca|cg|bulk)", ptx)) == {form}


@pytest.mark.parametrize("store, in_bulk", [("", True), (".wt", False), (".cs", False)])
def test_nvidia_stores_of_a_product(store, in_bulk):
    ptx = multiplied("sm_90a", store=store)["ptx"]
    assert ("bulk_group" in ptx) == in_bulk and (f"st.global{store}" in ptx) != in_bulk


def test_amd_prefetched_loads():
    loads = re.findall(r"(?:buffer|global)_load.*", multiplied("gfx942", ".cg")["amdgcn"])
    assert loads and all("sc1" in line for line in loads)

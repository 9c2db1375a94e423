"""LLVM generates code for everything that the back end renders, and lld links it."""

import itertools
import struct

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from benchmarks.workloads.cases import SMALL
from blockdsl.backends.amd import CHIPS
from blockdsl.ir import dtypes
from tests.backends.amd import kernels

ET_DYN, EM_AMDGPU = 3, 224
EVERY_DTYPE = (dtypes.u1, *dtypes.INTS, *dtypes.FLOATS)


def check_code_object(compiled):
    code = compiled.asm["hsaco"]
    assert code[:4] == b"\x7fELF" and struct.unpack_from("<HH", code, 16) == (ET_DYN, EM_AMDGPU)
    assert f"{compiled.name}.kd\0".encode() in code
    assert f"amdgcn-amd-amdhsa--{compiled.target}".encode() in code


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", SMALL)
def test_workload_is_right_and_links(name, target):
    case = SMALL[name]()
    with blockdsl.use_backend(f"sim:{target}"):
        compiled = case.kernel[case.grid](*case.args, **case.meta)
    case.check()
    check_code_object(compiled)


@blockdsl.constexpr_function
def has_cast(source, target):
    return not any(a.is_fp8() and b.is_int() for a, b in itertools.permutations((source, target)))


@blockdsl.kernel
def every_operation(memory, T: bl.constexpr, TYPES: bl.constexpr):
    i = bl.arange(0, 128)
    at = memory.to(bl.pointer_type(T)) + i
    x, y = bl.load(at), bl.load(at + 128)
    for n in bl.static_range(len(TYPES)):
        if has_cast(T, TYPES[n]):
            bl.store((memory + 1024 * (n + 8)).to(bl.pointer_type(TYPES[n])) + i, x.to(TYPES[n]))
    bl.store(at + 256, bl.where((x < y) | (x == y), bl.flip(x, 0), bl.maximum(x * y - x, -y)))
    if T.is_int():
        bl.store(at + 384, (x // y + x % y << y) ^ (bl.abs(x) >> y))
    elif not T.is_fp8():
        bl.store(at + 384, bl.abs(x / y + x % y) + bl.fma(x, y, x))
    if T.primitive_bitwidth >= 32 or T.is_standard_floating():
        for scope in bl.static_range(2):
            bl.store(at + 512, bl.atomic_add(at, x, i < 99, scope=("gpu", "sys")[scope]))
    if T.primitive_bitwidth >= 32:
        bl.store(at + 640, bl.atomic_max(at, x) + bl.atomic_min(at, y) + bl.atomic_xchg(at, y))
    if T.primitive_bitwidth >= 32 and T.is_int():
        bl.store(at + 768, bl.atomic_and(at, x) + bl.atomic_or(at, y) + bl.atomic_xor(at, y))
    if T.primitive_bitwidth >= 16:
        bl.store(at + 896, bl.atomic_cas(at, x, y))


@pytest.mark.parametrize("target", kernels.GENERATIONS)
@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_no_operation_ends_the_process(dtype, target):
    memory = np.zeros(1 << 15, "u1")
    check_code_object(
        every_operation.compile(memory, dtype, EVERY_DTYPE, num_warps=1, target=target)
    )

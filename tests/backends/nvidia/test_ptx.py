"""Which instructions must appear in PTX, and what happens to the user's own text."""

import re

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from benchmarks.workloads import cases
from blockdsl.backends.nvidia import CHIPS
from blockdsl.runtime.trial import Trial
from tests.kernel_files import load_module


def ptx_of(name, target, **options):
    case = cases.SMALL[name]()
    return case.kernel.compile(*case.args, **case.meta, target=target, **options).asm["ptx"]


@pytest.mark.parametrize("target", [name for name in CHIPS if name != "sm_80"])
@pytest.mark.parametrize("name", ["transpose-aligned-f16", "matmul", "attention-causal-f16"])
def test_workloads_on_every_other_chip(name, target):
    case = cases.SMALL[name]()
    with blockdsl.use_backend(f"sim:{target}"):
        case.run()
    case.check()


@pytest.mark.parametrize(
    "name, target, present, absent",
    [
        ("add-aligned-f16", "sm_80", ["ld.global.v4.b32", "add.f16x2", "st.global.v4"], ["cvt"]),
        ("add", "sm_80", ["ld.global.b32", "+512]"], ["bar.sync", ".v4"]),
        ("softmax-aligned-f16", "sm_80", ["shfl.sync.bfly", "cvt.rn.f16x2.f32"], []),
        ("layer_norm", "sm_80", ["fma.rn.f32", "rsqrt.approx"], []),
        ("cumsum", "sm_80", ["shfl.sync.idx"], []),
        ("scatter_add", "sm_80", ["red.relaxed.gpu.global.add.f32"], ["atom."]),
        ("transpose-aligned-f16", "sm_80", ["ldmatrix", "st.shared.v4"], ["ld.shared"]),
        ("matmul-aligned-f16", "sm_75", ["mma.sync", "ldmatrix"], ["cp.async"]),
        ("matmul-aligned-f16", "sm_80", ["x4.trans", "cp.async.cg", "st.global.v4"], ["ld.global"]),
        ("matmul-aligned-f16", "sm_90a", ["wgmma", "stmatrix", "bulk_group"], [".global.v4"]),
        ("matmul-aligned-f16", "sm_120", ["mma.sync", "2d.shared::cta"], ["wgmma", "cp.async.cg"]),
    ],
)
def test_instructions(name, target, present, absent):
    ptx = ptx_of(name, target)
    assert [each for each in present if each not in ptx] == []
    assert [each for each in absent if each in ptx] == []


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", ["matmul-aligned-f16", "attention-causal-f16", "matmul"])
def test_no_bank_conflicts(name, target):
    case = cases.SMALL[name]()
    with blockdsl.use_backend(f"sim:{target}"):
        trial = Trial(case.kernel, case.kernel, case.args, {"grid": case.grid, **case.meta})
    total = trial.compiled.binary.simulate((1, 1, 1), trial.call.values).total
    assert total.shared_requests > 0 == total.bank_conflicts


def test_fusion_can_be_turned_off():
    ptx = ptx_of("layer_norm", "sm_80", enable_fp_fusion=False)
    assert "mul.rn.f32" in ptx and not re.search(r"\b(fma|mul\.f32|add\.f32)", ptx)


def test_lines_point_into_the_source():
    ptx = ptx_of("add", "sm_80")
    line = int(re.findall(r"\.loc 1 (\d+)", ptx[: ptx.index("st.global")])[-1])
    with open(re.search(r'\.file 1 "(.*)"', ptx)[1]) as source:
        assert "bl.store" in source.readlines()[line - 1]


@blockdsl.kernel
def accumulate(x, out, old, SIZE: bl.constexpr):
    at = bl.arange(0, SIZE)
    bl.store(old + at, bl.atomic_add(out + at, bl.load(x + at), sem="relaxed"))


@pytest.mark.parametrize(
    "target, dtype, instruction",
    [
        ("sm_75", np.float16, "add.noftz.f16x2"),
        ("sm_80", ml_dtypes.bfloat16, "cas.b16"),
        ("sm_90a", np.float32, "add.v4.f32"),
        ("sm_90a", ml_dtypes.bfloat16, "add.noftz.v4.bf16x2"),
    ],
)
def test_vector_atomics(target, dtype, instruction):
    x, out, old = (np.arange(1024) % 7).astype(dtype), np.ones(1024, dtype), np.zeros(1024, dtype)
    with blockdsl.use_backend(f"sim:{target}"):
        assert instruction in accumulate[1](x, out, old, 1024).asm["ptx"]
    assert (out == x + dtype(1)).all() and (old == 1).all()


@blockdsl.kernel
def assembled(
    x, out, TEXT: bl.constexpr, CONSTRAINTS: bl.constexpr, PACK: bl.constexpr, N: bl.constexpr
):
    at = bl.arange(0, N)
    values = bl.load(x + at)
    bl.store(
        out + at, bl.inline_asm_elementwise(TEXT, CONSTRAINTS, [values], values.dtype, True, PACK)
    )


@pytest.mark.parametrize("size", [2, 1024])
@pytest.mark.parametrize(
    "dtype, text, constraints, pack",
    [
        (np.uint8, "not.b32 $0, $1;", "=r,r", 4),
        (np.uint8, "{ .reg .b16 t; not.b16 t, $1; mov.b16 $0, t; }", "=c,c", 1),
        (np.int16, "not.b32 $0, $2; not.b32 $1, $3;", "=r,=r,r,r", 4),
        (np.int64, "not.b64 $0, $0;", "=l,0", 1),
        (np.int32, ".reg .b32 %r<99>; not.b32 %r0, $1; mov.b32 $0, %r0; // größe", "=r,r", 1),
    ],
)
def test_inline_assembly(dtype, text, constraints, pack, size):
    x = np.arange(size).astype(dtype)
    out = np.zeros_like(x)
    with blockdsl.use_backend("sim:sm_80"):
        assembled[1](x, out, text, constraints, pack, size)
    np.testing.assert_array_equal(out, ~x)


@pytest.mark.parametrize(
    "text, constraints, cause",
    [("mov.b32 $0, $1;", "=r", "do not fit"), ("mov.b32 $0, $2;", "=r,r", r"uses \$2")],
)
def test_assembly_that_does_not_fit_its_operands(text, constraints, cause):
    x = np.zeros(4, np.int32)
    with pytest.raises(blockdsl.CompilationError, match=cause):
        assembled.compile(x, x, text, constraints, 1, 4, target="sm_80")


AWKWARD = """
@blockdsl.kernel
def größe(x):
    values = bl.load(x + bl.arange(0, 2))
    bl.device_print('100%d "ß"; ret;', values)
    bl.device_assert(values < 5, 'zu groß %s "}')
"""


def awkward_kernel(folder):
    return load_module(folder, AWKWARD, 'dätei "1".py').größe


def test_names_and_messages_stay_text(tmp_path, capsys):
    kernel = awkward_kernel(tmp_path)
    with blockdsl.use_backend("sim:sm_80"), pytest.raises(blockdsl.KernelFault) as fault:
        kernel[1](np.array([1, 7], np.int32), debug=True)
    assert 'zu groß %s "}' in str(fault.value) and 'dätei "1".py:8' in str(fault.value)
    assert capsys.readouterr().out.splitlines() == [
        f'pid (0, 0, 0) idx ({at}) 100%d "ß"; ret; {value}' for at, value in enumerate((1, 7))
    ]
    assert kernel.compile(np.zeros(2, np.int32), target="sm_80").asm["ptx"].isascii()


def test_a_narrow_access_leaves_a_note():
    case = cases.SMALL["add"]()
    [note] = case.kernel.compile(*case.args, **case.meta, target="sm_80").binary.notes[:1]
    assert "4 bytes" in note.text and "mask" in note.text and note.location.line


def test_a_print_of_more_values_than_vprintf_takes_is_refused():
    @blockdsl.kernel
    def chatty(n, COUNT: bl.constexpr):
        bl.device_print("n", *[n + i for i in bl.static_range(COUNT)])

    assert "vprintf" in chatty.compile(3, 29, target="sm_80").asm["ptx"]
    with pytest.raises(blockdsl.CompilationError, match="at most 29"):
        chatty.compile(3, 30, target="sm_80")

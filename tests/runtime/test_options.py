"""An option or a variable that asks for accuracy or safety is obeyed or refused."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl


@blockdsl.kernel
def arithmetic(x, y, HOW: bl.constexpr):
    i = bl.arange(0, 2)
    a, b = bl.load(x + i), bl.load(y + i)
    if HOW == "+":
        a = a + b
    elif HOW == "-":
        a -= b
    elif HOW == "*":
        a = bl.mul(a, b)
    elif HOW == "wrap":
        a = bl.add(a, b, sanitize_overflow=False)
        bl.store(y + i, bl.randint(1, i))
    bl.store(x + i, a)


def run(a, b, how="+", dtype=np.int32, kernel=arithmetic, **options):
    x = np.array([1, a], dtype)
    kernel[1](x, np.array([1, b], dtype), how, **options)
    return x[1]


# The greatest second operand that does not overflow.
EDGES = [
    (np.int32, 2**31 - 2, "+", 1),
    (np.int32, -(2**31) + 1, "-", 1),
    (np.int16, 2**7, "*", 2**8 - 1),
    (np.uint8, 5, "-", 5),
    (np.uint32, 2**31 - 1, "*", 2),
]


@pytest.mark.parametrize("dtype, a, how, b", EDGES)
def test_debug_finds_overflow(backend, dtype, a, how, b):
    assert run(a, b, how, dtype, debug=True) == {"+": a + b, "-": a - b, "*": a * b}[how]
    with pytest.raises(blockdsl.KernelFault, match=f"{np.dtype(dtype)} overflow in `\\{how}`"):
        run(a, b + 1, how, dtype, debug=True)


def test_each_way_to_ask_for_the_check(monkeypatch):
    largest, checked = 2**31 - 1, blockdsl.kernel(debug=True)(arithmetic.fn)
    with blockdsl.use_backend("cpu"):
        for options in ({"sanitize_overflow": True}, {"kernel": checked}):
            with pytest.raises(blockdsl.KernelFault, match="overflow"):
                run(largest, 1, **options)
        assert run(largest, 1, debug=True, sanitize_overflow=False) == -(2**31)
        assert run(largest, 1, "wrap", debug=True) == -(2**31)
        assert [run(largest, 1) for _ in range(3)] == [-(2**31)] * 3
        monkeypatch.setenv("TRITON_DEBUG", "1")
        with pytest.raises(blockdsl.KernelFault, match="overflow"):
            run(largest, 1)


@blockdsl.kernel
def zero_from(x, start):
    i = bl.arange(0, 4)
    bl.store(x + i, bl.expect_zero(bl.load(x + i), i >= start))


def test_debug_checks_an_expected_zero(backend):
    x = np.array([1, 1, 0, 0], np.float32)
    zero_from[1](x, 0)
    zero_from[1](x, 2, debug=True)
    with pytest.raises(blockdsl.KernelFault, match="expect_zero"):
        zero_from[1](x, 0, debug=True)


@blockdsl.kernel
def multiply_add(x):
    bl.store(x, bl.load(x) * bl.load(x + 1) + bl.load(x + 2))


@pytest.mark.parametrize(
    "variable, text, options, is_fused",
    [
        ("TRITON_DEFAULT_FP_FUSION", "0", {}, False),
        ("TRITON_DEFAULT_FP_FUSION", "0", {"enable_fp_fusion": True}, True),
        ("TRITON_FORCE_DISABLE_FP_FUSION", "true", {"enable_fp_fusion": True}, False),
        ("TRITON_FORCE_DISABLE_FP_FUSION", "0", {}, True),
        ("PTXAS_OPTIONS", "-v --fmad=false", {}, False),
        ("PTXAS_OPTIONS", "-v", {"ptx_options": "--fmad false"}, False),
    ],
)
def test_fusion_can_be_turned_off_from_outside(variable, text, options, is_fused, monkeypatch):
    monkeypatch.setenv(variable, text)
    x = np.array([1 + 2**-12, 1 + 2**-12, -1 - 2**-11], np.float32)
    with blockdsl.use_backend("sim:sm_80"):
        ptx = multiply_add[1](x, **options).asm["ptx"]
    assert ("mul.rn.f32" not in ptx) == is_fused
    assert is_fused or x[0] == 0


@pytest.mark.parametrize(
    "variable, text, error",
    [
        ("TRITON_ENABLE_ASAN", "1", NotImplementedError),
        ("TRITON_INSTRUMENTATION_MODE", "consan", NotImplementedError),
        ("TRITON_KERNEL_OVERRIDE", "1", NotImplementedError),
        ("PTXAS_OPTIONS", "--sanitize=memcheck", NotImplementedError),
        ("TRITON_DEBUG", "please", ValueError),
    ],
)
def test_what_cannot_be_obeyed_is_refused(variable, text, error, monkeypatch):
    with blockdsl.use_backend("cpu"):
        assert [run(1, 1) for _ in range(3)] == [2] * 3
        with pytest.raises(NotImplementedError, match="BLOCKDSL_CHECK=1"):
            run(1, 1, instrumentation_mode="fpsan")
        monkeypatch.setenv(variable, text)
        with pytest.raises(error, match=f"{variable}|sanitize"):
            run(1, 1)


@blockdsl.kernel
def square(x):
    at = x + bl.arange(0, 256).reshape(16, 16)
    bl.store(at, bl.dot(bl.load(at), bl.load(at)))


def test_the_default_precision_follows_the_launch_and_the_environment(monkeypatch):
    def is_tf32(**options):
        x = np.zeros(256, np.float32)
        return "tf32" in square.compile(x, target="sm_80", **options).asm["ptx"]

    assert is_tf32() and not is_tf32(default_dot_input_precision="ieee")
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert not is_tf32()
    monkeypatch.delenv("TRITON_F32_DEFAULT")
    assert is_tf32()


def test_all_of_tritons_options_for_amd_are_accepted(backend):
    options = {
        "waves_per_eu": 2, "matrix_instr_nonkdim": 16, "kpack": 2, "schedule_hint": "attention",
        "llvm_fn_attrs": "amdgpu-sched-strategy=iterative-ilp", "wgp_cu_mode": "cu", "num_ctas": 1,
        "arch": "gfx942", "backend_name": "hip", "supported_fp8_dtypes": ("fp8e5",),
        "deprecated_fp8_dot_operand_dtypes": (), "allowed_dot_input_precisions": ("ieee",),
        "max_num_imprecise_acc_default": 0, "fpsan_homomorphic_casts": False,
    }  # fmt: skip
    assert [run(1, 2, **options) for _ in range(3)] == [3] * 3
    with pytest.raises(ValueError, match="waves_per_eu must be a whole number"):
        run(1, 2, waves_per_eu=-1)

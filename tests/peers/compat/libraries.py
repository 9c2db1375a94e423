"""Unmodified libraries against PyTorch. test_libraries.py runs this under `--blockdsl`."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from liger_kernel.transformers import functional as liger
from torch.sparse import _triton_ops as sparse

import blockdsl
from blockdsl.runtime.kernel import Kernel


@pytest.fixture(autouse=True)
def every_launch_also_assembles_for_a_gpu(monkeypatch):
    torch.manual_seed(0)
    launch, assembled = Kernel.launch_chosen, []

    def with_cubin(kernel, grid, args, given, choice):
        kwargs = given | choice.kwargs if choice else given
        assembled.append(kernel.compile(*args, target="sm_90a", **kwargs).asm["cubin"])
        return launch(kernel, grid, args, given, choice)

    monkeypatch.setattr(Kernel, "launch_chosen", with_cubin)
    yield
    assert assembled and all(cubin.startswith(b"\x7fELF") for cubin in assembled)


LABELS = torch.tensor([3, -100, 0, 99, 41])
LIGER = {
    "rms_norm": (
        lambda x, w: liger.liger_rms_norm(x, w, 1e-6, in_place=False),
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
    ),
    "layer_norm": (
        lambda x, w: liger.liger_layer_norm(x, w, w * 2, 1e-5),
        lambda x, w: F.layer_norm(x, w.shape, w, w * 2),
    ),
    "geglu": (
        lambda x, w: liger.liger_geglu(x * 1, x * w),
        lambda x, w: F.gelu(x, approximate="tanh") * x * w,
    ),
    "cross_entropy": (
        lambda x, w: liger.liger_cross_entropy(x * w, LABELS, label_smoothing=0.1),
        lambda x, w: F.cross_entropy(x * w, LABELS, label_smoothing=0.1),
    ),
}


@pytest.mark.parametrize("name", LIGER)
def test_liger_forwards_and_backwards(name):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(5, 100), (100,)]]
    got, wanted = (
        (y := function(*inputs), torch.autograd.grad(y.sin().sum(), inputs))
        for function in LIGER[name]
    )
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


def test_torch_sparse(monkeypatch):
    monkeypatch.setattr(sparse, "check_device", lambda *args: None)
    a, b = torch.randn(32, 48), torch.randn(48, 32)
    a[:16, 16:32] = 0
    torch.testing.assert_close(sparse.bsr_dense_mm(a.to_sparse_bsr(16), b), a @ b)


@triton.jit
def copy(source, target):
    tl.store(target + tl.arange(0, 8), tl.load(source + tl.arange(0, 8)))


def test_reinterpreted_tensors_and_dtypes_as_stand_ins():
    x, out = torch.arange(8.0).to(torch.float8_e5m2), torch.zeros(8)
    copy[(1,)](triton.reinterpret(x.view(torch.int8), tl.float8e5), out)
    assert out.tolist() == list(range(8))
    with blockdsl.use_backend("sim:sm_80"):
        assert copy.warmup(torch.float16, torch.float32, grid=(1,)).n_regs > 1


def test_dynamo_traces_a_launch():
    @torch.compile(backend="eager", fullgraph=True)
    def doubled(x):
        out = torch.empty_like(x)
        copy[(1,)](x * 2, out)
        return out

    assert doubled(torch.arange(8.0)).tolist() == list(range(0, 16, 2))

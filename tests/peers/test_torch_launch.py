"""What a launch owes to PyTorch, on the ordinary path and on the native one."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import blockdsl
import blockdsl.language as bl
from tests.runtime.tracing import is_native


@pytest.fixture(params=[0, 3], ids=["first", "cached"])
def bump(request):
    @blockdsl.kernel
    def bump(source, target):
        i = bl.arange(0, 4)
        bl.store(target + i, bl.load(source + i) + 1)

    with blockdsl.use_backend("cpu"):
        for _ in range(request.param):
            bump[1](torch.zeros(4), torch.zeros(4))
        yield bump


def test_only_a_written_tensor_gets_a_new_version(bump):
    weight, read, written = torch.ones(4, requires_grad=True), torch.ones(4), torch.ones(8)
    sound, stale = (weight * read).sum(), (weight * written[:4]).sum()
    bump[0](read, written[4:])
    assert written._version == 0
    bump[1](read, written[4:])
    sound.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_an_inference_tensor_can_be_written_anywhere(bump):
    with torch.inference_mode():
        x = torch.zeros(4)
        for _ in range(3):
            bump[1](x, x)
    bump[1](x, x)
    assert x.tolist() == [4] * 4


def in_fake_mode(function, x):
    with FakeTensorMode() as mode:
        function(mode.from_tensor(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Accessing the data pointer")
@pytest.mark.parametrize(
    "trace",
    [
        torch.jit.trace,
        in_fake_mode,
        lambda function, x: make_fx(function)(x),
        lambda function, x: make_fx(function, pre_dispatch=True)(x),
        lambda function, x: make_fx(function, tracing_mode="symbolic")(x),
    ],
)
def test_a_tracer_is_refused(trace, bump):
    def plus_one(x):
        bump[1](x, y := x.clone())
        return y

    with pytest.raises(
        (RuntimeError, TypeError), match="cannot record a launch|erroneously tracing"
    ):
        trace(plus_one, torch.zeros(4))


def test_a_mode_that_only_watches_is_no_tracer(bump):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    x = torch.zeros(4)
    with Watcher():
        bump[1](x, x)
    assert x.tolist() == [1] * 4


def test_every_kind_of_tensor_gets_the_code_and_the_bounds_of_the_ordinary_launch(bump):
    class Subclass(torch.Tensor):
        pass

    out, ones = torch.zeros(4), torch.ones(8)
    kinds = [ones, ones[4:], ones[1:], ones.double(), torch.nn.Parameter(ones.clone())]
    kinds += [torch.from_numpy(np.ones(4, "f4")), torch.ones(4).share_memory_()]
    kinds += [ones.as_subclass(Subclass)]
    for x in kinds * 3:
        assert bump[1](x, out.zero_()) is bump.prepare(x, out)
        assert out.tolist() == [2] * 4
    assert is_native(lambda: bump[1](ones[4:], out))
    assert bump.prepare(kinds[5], out) is bump.prepare(ones, out) is not bump.prepare(kinds[6], out)
    with pytest.raises(blockdsl.KernelFault, match="offsets -5 to 2"):
        bump[1](ones[5:], out)
    with pytest.raises(TypeError, match="resolve_neg"):
        bump[1](ones._neg_view(), out)
    with pytest.raises(TypeError, match="`source` cannot be passed"):
        bump[1](ones.to_sparse(), out)

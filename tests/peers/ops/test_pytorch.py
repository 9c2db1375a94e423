"""The ops on tensors: autograd against PyTorch's own in float64, `opcheck`, and `torch.compile`."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import blockdsl
import blockdsl.language as bl
from blockdsl import ops
from blockdsl.language.extra import libdevice

GEOMETRY = {"stride": 2, "padding": 1}
LABELS = torch.tensor([[1, 0, -100], [4, 4, 2]])


@blockdsl.kernel
def mish(x):
    return x * libdevice.tanh(bl.log(1 + bl.exp(x)))


def conv2d(x, w, groups=1):
    y = functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), groups=groups, **GEOMETRY)
    return y.permute(0, 2, 3, 1)


def conv2d_gradient(which, x, w, dy):
    inputs = [each if each.requires_grad else each.clone().requires_grad_() for each in (x, w)]
    return torch.autograd.grad(conv2d(*inputs), inputs[which], dy, create_graph=True)[0]


X, W, Y = (2, 5, 6, 3), (4, 3, 3, 3), (2, 3, 3, 4)

# The shapes of the inputs, our function, and PyTorch's.
CASES = {
    "gemm": (
        [(2, 5, 7), (7, 3), (5, 3), (3,), (2, 5, 3)],
        lambda a, b, c, bias, residual: ops.gemm(
            a, b, c=c, alpha=0.3, beta=2, bias=bias, activation="gelu", residual=residual
        ),
        lambda a, b, c, bias, residual: functional.gelu(0.3 * a @ b + 2 * c + bias) + residual,
    ),
    "gated gemm": (
        [(5, 7), (2, 7, 3), (5,), (3,), (5, 3)],
        lambda a, b, s, t, gate: ops.gemm(
            a,
            b,
            a_scale=s,
            b_scale=t,
            activation=mish,
            residual=gate,
            residual_op="multiply",
            final_activation="silu",
        ),
        lambda a, b, s, t, gate: functional.silu(functional.mish(a @ b * s[:, None] * t) * gate),
    ),
    "conv2d": (
        [X, W, (4,)],
        lambda x, w, bias: ops.conv2d(x, w, bias=bias, activation="relu", **GEOMETRY),
        lambda x, w, bias: (conv2d(x, w) + bias).relu(),
    ),
    "conv2d_dgrad": (
        [Y, W],
        lambda dy, w: ops.conv2d_dgrad(dy, w, X, **GEOMETRY),
        lambda dy, w: conv2d_gradient(0, w.new_zeros(X), w, dy),
    ),
    "conv2d_wgrad": (
        [X, Y],
        lambda x, dy: ops.conv2d_wgrad(x, dy, W, **GEOMETRY),
        lambda x, dy: conv2d_gradient(1, x, x.new_zeros(W), dy),
    ),
    "attention": (
        [(2, 4, 9, 6), (2, 2, 7, 6), (2, 2, 7, 6)],
        lambda *qkv: ops.attention(*qkv, causal=True),
        lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
    ),
    "softmax": ([(3, 5)], lambda x: ops.softmax(x, 0), lambda x: x.softmax(0)),
    "layer_norm": (
        [(2, 3, 5), (5,), (5,)],
        ops.layer_norm,
        lambda x, weight, bias: functional.layer_norm(x, (5,), weight, bias),
    ),
    "rms_norm": (
        [(2, 3, 5), (5,)],
        ops.rms_norm,
        lambda x, weight: functional.rms_norm(x, (5,), weight, 1e-5),
    ),
    "cross_entropy": (
        [(2, 3, 5)],
        lambda x: ops.cross_entropy(x, LABELS),
        lambda x: functional.cross_entropy(x.flatten(0, 1), LABELS.flatten()),
    ),
}


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def with_gradients(function, inputs):
    out = function(*inputs)
    grad = torch.linspace(-1, 2, out.numel()).reshape(out.shape).to(out.dtype)
    return out, *torch.autograd.grad(out, inputs, grad)


class Calls(TorchDispatchMode):
    """Keeps one call of each of our operators, and the names of PyTorch's."""

    def __init__(self):
        super().__init__()
        self.ours, self.others = {}, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten":
            self.others.add(func.overloadpacket.__name__)
        else:
            self.ours.setdefault(func, args)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    shapes, ours, theirs = CASES[name]
    with Calls() as calls:
        got = with_gradients(ours, leaves(*shapes))
    torch.testing.assert_close(got, with_gradients(theirs, leaves(*shapes)), rtol=0, atol=1e-12)
    assert not calls.others & {"mm", "bmm", "addmm", "convolution"}


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name):
    shapes, ours, _ = CASES[name]
    with Calls() as calls:
        with_gradients(ours, leaves(*shapes))
    for position, (operator, args) in enumerate(calls.ours.items()):
        if position:  # an operator of the backward pass, which runs without autograd
            args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        assert set(torch.library.opcheck(operator, tuple(args)).values()) == {"SUCCESS"}


def test_gradients_of_groups_a_bias_and_quantised_weights():
    def ours(x, w, bias, a):
        y = ops.conv2d(x, w, groups=3, **GEOMETRY)
        y = ops.attention(y, y, y, mask=mask, bias=bias)
        return ops.quantized_gemm(y.float() @ a.float(), *stored, activation="silu")

    def theirs(x, w, bias, a):
        y = conv2d(x, w, groups=3)
        y = functional.scaled_dot_product_attention(y, y, y, bias.masked_fill(~mask, -torch.inf))
        return functional.silu(y.float() @ a.float() @ ops.dequantize(*stored))

    shapes, mask = [X, (3, 2, 2, 1), (4, 4), (3, 16)], torch.ones(4, 4).tril().bool()
    with blockdsl.use_backend("interpreter"):
        stored = ops.quantize(torch.randn(16, 5), group_size=8)
        with Calls() as calls:
            got = with_gradients(ours, leaves(*shapes))
        want = with_gradients(theirs, leaves(*shapes))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        operator = torch.ops.blockdsl.quantized_gemm.default
        args = [x.detach() if isinstance(x, torch.Tensor) else x for x in calls.ours[operator]]
        torch.library.opcheck(operator, tuple(args), test_utils=("test_schema", "test_faketensor"))
        with pytest.raises(NotImplementedError, match="`scales` requires a gradient"):
            ops.quantized_gemm(torch.ones(1, 16), stored[0], stored[1].requires_grad_())


@pytest.mark.parametrize("name", ["gemm", "conv2d", "attention", "softmax", "cross_entropy"])
def test_autocast_casts_what_pytorch_does(name):
    shapes, ours, _ = CASES[name]
    cast = {"attention": 3, "gemm": 2, "conv2d": 2}.get(name, 0)
    dtype = torch.float32 if cast else torch.bfloat16
    wanted = torch.float32 if name == "cross_entropy" else torch.bfloat16

    def by_hand(*inputs):
        return ours(*(x.to(wanted) if n < max(cast, 1) else x for n, x in enumerate(inputs)))

    with blockdsl.use_backend("interpreter"):
        want = with_gradients(by_hand, leaves(*shapes, dtype=dtype))
        with torch.autocast("cpu", torch.bfloat16):
            got = with_gradients(ours, leaves(*shapes, dtype=dtype))
            assert ours(*leaves(*shapes)).dtype == torch.float64
    assert got[0].dtype == wanted
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_autocast_leaves_caches_and_out_alone_and_is_compiled():
    q, table = torch.ones(1, 1, 1, 8), torch.zeros(1, 1, dtype=torch.int32)
    compiled = torch.compile(lambda q: ops.gemm(q, q.mT), fullgraph=True, backend="aot_eager")
    with blockdsl.use_backend("interpreter"):
        with torch.autocast("cpu", torch.float16), Calls() as calls:
            assert ops.paged_attention(q, q, q, table, table[0] + 1).dtype == torch.float16
            assert ops.gemm(q / 3, q.mT, out=q[..., :1].clone()).item() == pytest.approx(8 / 3)
        assert calls.ours[torch.ops.blockdsl.paged_attention.default][1] is q
        with torch.autocast("cpu", torch.float16):
            assert compiled(q).dtype == torch.float16
        assert compiled(q).dtype == torch.float32


def test_out_is_an_operator_that_mutates():
    a, b, out = (x.detach() for x in leaves((5, 7), (7, 3), (5, 3)))
    want = a @ b + out
    with Calls() as calls:
        assert ops.gemm(a, b, residual=out.clone(), out=out) is out
    torch.testing.assert_close(out, want)
    torch.library.opcheck(*calls.ours.popitem())

    def accumulate(a, b, out):
        return ops.gemm(a, b, c=out, beta=1, out=out) * 2

    got = torch.compile(accumulate, fullgraph=True, backend="aot_eager")(a, b, out)
    torch.testing.assert_close((out, got), (want + a @ b, 2 * (want + a @ b)))
    with pytest.raises(ValueError, match="`out` cannot be used"):
        ops.gemm(a.requires_grad_(), b, out=out)


@pytest.mark.parametrize("name", CASES)
def test_compiles_whole_with_dynamic_shapes(name):
    shapes, ours, _ = CASES[name]
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    got, want = (with_gradients(each, leaves(*shapes)) for each in (compiled, ours))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_another_activation_compiles_again_and_another_size_does_not():
    graphs = []

    def layer(a, b, activation):
        return ops.gemm(a, b, activation=activation, out_dtype=torch.float32)

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=count)
    for rows, activation, exact in (
        (5, mish, functional.mish),
        (6, mish, functional.mish),
        (5, ops.activations.relu, functional.relu),
    ):
        a, b = (x.detach() for x in leaves((rows, 7), (7, 3)))
        torch.testing.assert_close(compiled(a, b, activation), exact(a @ b).float())
    assert len(graphs) == 2


def test_the_first_use_may_be_under_inductor_and_torch_may_come_last():
    script = """
import sys
from blockdsl import ops
assert "torch" not in sys.modules
import torch
a = torch.ones(4, 4)
print(torch.compile(lambda a: ops.gemm(a, a.T, activation="relu"), fullgraph=True)(a).sum().item())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "64.0\n"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_operands_with_a_wide_result(dtype):
    inputs = leaves((5, 7), (7, 3), dtype=dtype)
    got = with_gradients(lambda a, b: ops.gemm(a, b, out_dtype=torch.float32), inputs)
    want = with_gradients(lambda a, b: a.float() @ b.float(), inputs)
    assert [x.dtype for x in got] == [torch.float32, dtype, dtype]
    for mine, theirs in zip(got, want):
        bound = torch.finfo(mine.dtype).eps * 2 * theirs.float().abs().max().item()
        torch.testing.assert_close(mine.float(), theirs.float(), rtol=0, atol=bound)


def test_a_result_may_be_changed_in_place_before_the_backward_pass():
    inputs = leaves((5, 7), (7, 3), (3,))
    got = with_gradients(lambda a, b, r: ops.gemm(a, b, residual=r).relu_(), inputs)
    want = with_gradients(lambda a, b, r: (a @ b + r).relu(), inputs)
    torch.testing.assert_close(got, want)


def test_second_derivatives_are_right_or_refused():
    a, b = leaves((2, 3), (3, 2))
    assert torch.autograd.gradgradcheck(ops.gemm, (a, b))
    [slope] = torch.autograd.grad(ops.gemm(a, b, activation="gelu").sum(), a, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        slope.sum().backward()


def test_forward_mode_is_refused_and_not_taken_for_zero():
    x = torch.ones(3)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(ops.softmax, (x,), (x,))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        assert ops.softmax(x).sum() == 1
        with pytest.raises(NotImplementedError, match="`x` has a tangent"):
            ops.softmax(dual)


def test_a_plain_call_skips_the_dispatcher_but_marks_what_it_writes(monkeypatch):
    [x], a = leaves((3, 3)), torch.ones(3, 3, dtype=torch.float64)
    out = torch.zeros_like(a)
    loss = (x * out).sum()
    monkeypatch.setattr(torch._ops.OpOverload, "__call__", None)
    assert (ops.gemm(a, a, out=out) == 3).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert (ops.gemm(a, torch.nn.Parameter(a), out=torch.empty_like(a)) == 3).all()


@pytest.mark.filterwarnings("ignore")  # vmap's fallback is slow, and the tracer is deprecated
def test_whatever_is_not_plain_goes_through_the_dispatcher():
    [x] = leaves((3, 5))
    plain, want = x.detach(), x.detach().softmax(-1)
    torch.testing.assert_close(ops.softmax(torch._neg_view(-plain)), want)
    torch.testing.assert_close(torch.jit.trace(lambda x: ops.softmax(x), plain * 0)(plain), want)
    torch.testing.assert_close(
        with_gradients(torch.vmap(ops.softmax), [x]), with_gradients(ops.softmax, [x])
    )
    assert ops.softmax(plain.to("meta")).is_meta
    with torch.profiler.profile() as profile:
        ops.softmax(plain)
    assert "blockdsl::softmax" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    "b, error, words",
    [
        (np.ones((3, 3), "f"), TypeError, "`b` is a ndarray, but `a` is a Tensor"),
        (torch.ones(3, 3, device="meta"), ValueError, "`b` is on the device meta"),
        (torch.ones(3, 3).half(), TypeError, "`b` has the dtype torch.float16"),
        (torch.ones(4, 3), ValueError, r"`b` has the shape \(4, 3\)"),
    ],
)
def test_errors_name_the_argument(b, error, words):
    with pytest.raises(error, match=words):
        ops.gemm(torch.ones(3, 3), b)


@blockdsl.kernel
def scale_kernel(x, out, n, factor, BLOCK: bl.constexpr):
    i = bl.program_id(0) * BLOCK + bl.arange(0, BLOCK)
    bl.store(out + i, bl.load(x + i, mask=i < n) * factor, mask=i < n)


def test_a_users_own_kernel():
    def launch(out, x, factor):
        scale_kernel[(blockdsl.cdiv(x.numel(), 64),)](x.contiguous(), out, x.numel(), factor, 64)

    scale = ops.custom_op(
        "tests::scale(Tensor x, float factor) -> Tensor",
        lambda x, factor: x.new_empty(x.shape),
        launch,
        backward=lambda grad, x, factor: scale(grad, factor),
    )
    [x] = leaves((9, 11), dtype=torch.float32)
    torch.library.opcheck(torch.ops.tests.scale, (x, 2.0))
    compiled = torch.compile(lambda x: scale(x, 2.0), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, [x]), with_gradients(lambda x: 2 * x, [x]))

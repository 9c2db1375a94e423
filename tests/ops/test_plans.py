"""A call reuses a plan only if nothing that the plan depends on has changed."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blockdsl
from blockdsl import ops
from blockdsl.ops.plans import plan_for
from blockdsl.runtime.specialize import Call
from tests.ops import reference
from tests.ops.reference import assert_close, wide


def test_a_repeated_call_neither_plans_nor_specialises(make, monkeypatch):
    def call():
        a, b, labels = make(5, 7), make(7, 3), np.arange(5) % 3
        got = ops.cross_entropy(ops.gemm(a, b), labels)
        want, _ = reference.cross_entropy(1, a @ b, labels, -100, "mean")
        assert_close(got, want, np.float32)

    with blockdsl.use_backend("cpu"):
        call(), call()
        planned = plan_for.cache_info().misses
        monkeypatch.delattr(Call, "__init__")
        call()
    assert plan_for.cache_info().misses == planned


def test_calls_of_one_shape_follow_their_strides_types_and_numbers(make):
    whole, b = make(8, 8), make(4, 4)
    with blockdsl.use_backend("interpreter"):
        for a in whole[:4, :4], whole[:4, :4].T, whole[::-2, ::2], np.broadcast_to(b[0], (4, 4)):
            assert_close(ops.gemm(a, b), a @ b, np.float32)
        assert_close(ops.gemm(*wide(b, b)), np.matmul(*wide(b, b)), np.float64)
        for alpha in 0.0, -0.0, 2:
            got = ops.gemm(abs(b), abs(b), alpha=alpha)
            assert_close(got, alpha * (abs(b) @ abs(b)), np.float32)
            assert (np.signbit(got) == np.signbit(alpha)).all()


def test_one_array_in_two_places_and_then_two_arrays(make):
    a, b = make(4, 4), make(4, 4)
    with blockdsl.use_backend("interpreter"):
        for left, right in (a, a), (a, b):
            assert_close(ops.gemm(left, right), left @ right, np.float32)
        ops.gemm(a, b, out=make(4, 4))
        with pytest.raises(ValueError, match="`out` overlaps `b`"):
            ops.gemm(a, b, out=b)


def test_threads_share_a_plan(make):
    inputs = [make(3, 5) for _ in range(200)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            results = list(threads.map(ops.softmax, inputs))
    finally:
        sys.setswitchinterval(interval)
    assert_close(np.array(results), reference.softmax(*wide(inputs)), np.float32)


def test_a_plan_keeps_no_array(make):
    x = make(3, 5)
    references = [weakref.ref(x), weakref.ref(ops.softmax(x))]
    del x
    gc.collect()
    assert [each() for each in references] == [None, None]


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_a_subclass_does_not_change_the_shape_of_what_is_allocated(make):
    grad, x, weight = make(6, 5), make(6, 5), make(5)
    with blockdsl.use_backend("interpreter"):
        _, dweight = ops.rms_norm_backward(np.matrix(grad), np.matrix(x), weight)
    assert_close(dweight, reference.norm(grad, x, weight, 0, 1e-5, False)[2], np.float32)

"""The native path for repeated launches picks the code and the words that the ordinary one does."""

import contextlib
import gc
import os
import random
import sys
import weakref

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.runtime.tracing import is_native, python_calls


def make_kernel():
    @blockdsl.kernel
    def shifted(src, dst, step, gain, negate=False, BIAS: bl.constexpr = 0):
        i = bl.arange(0, 16)
        value = bl.load(src + i) * gain + step + BIAS
        bl.store(dst + i, bl.where(negate, -value, value))

    return shifted


@pytest.fixture(autouse=True)
def on_cpu():
    with blockdsl.use_backend("cpu"):
        yield


def test_a_repeated_launch_runs_no_python_but_the_subscript():
    k, x, y = make_kernel(), np.ones(16), np.ones(16)
    for step in (2, 3):
        k[(1,)](x, y, step, 0.5, BIAS=1)
    assert python_calls(lambda: k[(1,)](y, x, 7, 2.0, BIAS=1)) == ["__getitem__"]
    assert x[0] == 4.5 * 2 + 8


def test_a_launcher_that_is_kept_takes_the_same_path():
    launch, x, y = make_kernel()[(1,)], np.ones(16), np.ones(16)
    for step in (2, 3):
        launch(x, y, step, 0.5)
    assert python_calls(lambda: launch(y, x, 7, 2.0)) == ["_enter"]
    assert x[0] == 3.5 * 2 + 7


@pytest.mark.parametrize(
    ("grid", "error"), [([1], None), (np.int8(1), None), ((1.0,), TypeError), (-1, ValueError)]
)
def test_a_grid_function_of_a_repeated_launch_is_checked(grid, error):
    k, x, y = make_kernel(), np.ones(16), np.ones(16)
    for _ in range(3):
        k[1](x, y, 2, 1.0)
    with pytest.raises(error) if error else contextlib.nullcontext():
        k[lambda named: grid](x, y, 3, 1.0)
    assert y[0] == (3 if error else 4)


def test_the_oldest_variants_are_dropped(monkeypatch):
    monkeypatch.setattr(sys.modules["blockdsl.runtime.kernel"], "_MAX_VARIANTS", 2)
    k, x = make_kernel(), np.ones(16)
    with blockdsl.use_backend("interpreter"):
        made = [weakref.ref(k[1](x, x, 2, 1.0, BIAS=bias)) for bias in range(3)]
    gc.collect()
    assert [each() is None for each in made] == [True, False, False]


def test_a_changing_sequence_of_launches_always_gets_its_own_code():
    rng, k = random.Random(0), make_kernel()
    pools = [np.zeros(64, np.float32), np.zeros(64, np.float32), np.zeros(64, np.int16)]
    choices = {
        "src": [pools[0], pools[0][1:], pools[2]],
        "dst": [pools[1], pools[0], pools[0][4:]],
        "step": [2, 3, 1, 16, 2**31, True, 2.0],
        "gain": [0.5, 2],
        "negate": [False, True],
        "BIAS": [1, 1.0, 0.0, -0.0],
    }
    usual = {name: options[0] for name, options in choices.items()}
    for _ in range(200):
        name = rng.choice(list(choices))
        given = usual | {name: rng.choice(choices[name])}
        for pool in pools:
            pool[:] = np.arange(64) % 7
        wanted = given["src"][:16] * float(given["gain"]) + float(given["step"]) + given["BIAS"]
        values, split = list(given.values()), rng.choice([2, 6])
        used = k[(1,)](*values[:split], **dict(list(given.items())[split:]))
        assert used is k.prepare(**given)
        np.testing.assert_allclose(given["dst"][:16], -wanted if given["negate"] else wanted, 1e-6)


def test_a_repeated_launch_follows_the_back_end():
    k, x, y = make_kernel(), np.ones(16), np.ones(16)
    assert [k[1](x, y, 2, 1.0).target for _ in range(3)] == ["cpu"] * 3
    with blockdsl.use_backend("interpreter"):
        assert k[1](x, y, 2, 1.0).target == "interpreter"


def test_an_error_in_a_grid_function_comes_through():
    k, x, y = make_kernel(), np.ones(16), np.ones(16)
    for _ in range(3):
        k[1](x, y, 2, 1.0)
    with pytest.raises(KeyError, match="BLOCK"):
        k[lambda named: named["BLOCK"]](x, y, 2, 1.0)


def test_a_first_launch_frees_its_arrays_without_the_collector():
    y = np.ones(16)
    array = weakref.ref(y)
    gc.disable()
    try:
        make_kernel()[1](np.ones(16), y, 2, 1.0)
        del y
        assert array() is None
    finally:
        gc.enable()


def test_launches_keep_no_reference_and_a_dropped_kernel_is_freed():
    k, x, y = make_kernel(), np.ones(32)[8:], np.ones(16)
    compiled = [k[1](x, y, 2, 1.0) for _ in range(3)][0]
    watched = (x, x.base, y, compiled, x.dtype)
    before = [sys.getrefcount(value) for value in watched]
    for _ in range(1000):
        k[1](x, y, 2, 1.0)
        k[lambda named: 1](x, y, 2, 1.0)
    assert [sys.getrefcount(value) for value in watched] == before
    binary, array = weakref.ref(compiled.binary), weakref.ref(y)
    del watched, y
    assert array() is None
    del k, compiled
    gc.collect()
    assert binary() is None


@blockdsl.kernel
def sum_of_tile(tiles, out):
    bl.store(out, bl.sum(tiles.load([0])))


def test_a_descriptor_is_read_natively_and_its_fields_may_change():
    x, out = np.arange(16, dtype=np.float32), np.zeros(1)
    tiles = blockdsl.TensorDescriptor.from_tensor(x, [4])
    for _ in range(2):
        sum_of_tile[1](tiles, out)
    assert "_launch" not in python_calls(lambda: sum_of_tile[1](tiles, out))
    assert out[0] == 6
    for field, value, wanted in [("base", -x, -6), ("block_shape", [8], -28), ("shape", [6], -15)]:
        setattr(tiles, field, value)
        sum_of_tile[1](tiles, out)
        assert out[0] == wanted


@blockdsl.aggregate
class Span:
    data: bl.tensor
    shape: tuple


@blockdsl.kernel
def nested(span, outputs, ENDS: bl.constexpr):
    bl.store(outputs[0], bl.load(span.data + span.shape[0]) * outputs[1] + ENDS[-1])


def test_tuples_and_aggregates_are_read_natively_too():
    x, out = np.arange(8.0), np.zeros(1)
    for at in (2, 3):
        nested[1](Span(x, (at, None)), (out, 1.0), (0, 0))
    span = Span(-x, (5, None))
    assert python_calls(lambda: nested[1](span, (out, 2.0), (0, 0))) == ["__getitem__"]
    assert out[0] == -10
    for shape, ends, wanted in [((1, None), (0, 0), 1), ((2,), (0, 0), 2), ((2, None), (0, 9), 11)]:
        nested[1](Span(x, shape), (out, 1.0), ends)
        assert out[0] == wanted


def test_a_default_that_is_changed_in_place_is_noticed():
    gains, out = [2], np.zeros(1)

    @blockdsl.kernel
    def first_gain(out, GAINS: bl.constexpr = gains):
        bl.store(out, GAINS[0])

    for gains[0] in (2, 2, 2, 5):
        first_gain[1](out)
    assert out[0] == 5


def test_a_run_time_parameter_that_is_also_an_option_picks_the_code():
    @blockdsl.kernel
    def stages(out, num_stages):
        bl.store(out, num_stages)

    used = [stages[1](np.zeros(1), num_stages=count) for count in (2, 2, 2, 3)]
    assert used[-1].options.num_stages == 3


class Wrapped:
    def __init__(self, array, fresh):
        self.array, self.fresh = array, fresh

    @property
    def kernel_argument(self):
        return self.array[:] if self.fresh else self.array


@pytest.mark.parametrize("fresh", [False, True])
def test_a_wrapped_array_is_read_natively_if_its_wrapper_keeps_it_alive(fresh):
    k, x, y = make_kernel(), Wrapped(np.ones(16), fresh), np.ones(16)
    for step in (2, 3):
        k[1](x, y, step, 1.0)
    assert ("_launch" in python_calls(lambda: k[1](x, y, 5, 1.0))) == fresh
    assert y[0] == 6


def test_it_can_be_turned_off(monkeypatch):
    k, x, y = make_kernel(), np.ones(16), np.ones(16)
    assert [is_native(lambda: k[1](x, y, 2, 1.0)) for _ in range(3)] == [False, False, True]
    monkeypatch.setenv("BLOCKDSL_FAST_LAUNCH", "0")
    assert not any(is_native(lambda: k[1](x, y, 2, 1.0)) for _ in range(3))


def test_a_grid_function_gets_what_it_gets_from_an_ordinary_launch():
    k, x, y, seen = make_kernel(), np.ones(16), np.ones(16), []

    def grid(named):
        seen.append(named.copy())
        named.clear()
        return 1

    for step in 2, 3, 4, 5:
        k[grid](x, y, step, gain=0.5, BIAS=1, num_warps=2)
    usual = {"src": x, "dst": y, "gain": 0.5, "negate": False, "BIAS": 1, "num_warps": 2}
    assert seen == [usual | {"step": step} for step in (2, 3, 4, 5)]


def test_a_large_or_shared_array_gets_its_own_code(tmp_path):
    k, out = make_kernel(), np.zeros(16)
    small, large = np.zeros(16, np.int8), np.zeros(2**30, np.int8)[:16]
    wrapped = np.frombuffer(bytearray(32), np.int8)
    mapped = np.asarray(np.memmap(tmp_path / "x", np.int8, "w+", shape=16))
    for x in [small] * 3 + [large, mapped, wrapped] * 3 + [small]:
        assert k[1](x, out, 2, 1.0) is k.prepare(x, out, 2, 1.0)
    assert len({k.prepare(x, out, 2, 1.0) for x in (small, large, mapped)}) == 3


@pytest.fixture
def tuned():
    """It chooses BIAS 1 for an odd step, and 2 for an even one."""
    configs = [blockdsl.Config({"BIAS": bias}) for bias in (1, 2)]
    prune = {"early_config_prune": lambda configs, named, **_: [configs[1 - named["step"] % 2]]}
    return blockdsl.autotune(configs, ["step", "src"], prune)(make_kernel())


def test_a_tuners_choice_is_looked_up_natively(tuned):
    x, y = np.zeros(32), np.zeros(16)
    for step in (2, 3, 4, 5) * 2:
        tuned[1](x, y, step, 1.0)
    for step, bias in (4, 2), (3, 1), (2, 2):
        assert is_native(lambda step=step: tuned[lambda named: named["BIAS"]](x, y, step, 1.0))
        assert y[0] == step + bias and tuned.best_config is tuned.configs[bias - 1]
    assert len(tuned._fast.guard_sets) == 2
    assert not is_native(lambda: tuned[1](x[:16], y, 2, 1.0))  # another shape is another key


@pytest.mark.parametrize(
    "change",
    [
        lambda tuned: tuned.cache.update(dict.fromkeys(tuned.cache, blockdsl.Config({"BIAS": 7}))),
        lambda tuned: setattr(tuned, "configs", [blockdsl.Config({"BIAS": 7})]),
        lambda tuned: tuned.configs.__setitem__(slice(None), [blockdsl.Config({"BIAS": 7})]),
        lambda tuned: tuned.best_config.kwargs.update(BIAS=7),
        lambda tuned: setattr(tuned.best_config, "pre_hook", lambda named: named["src"].fill(5)),
    ],
)
def test_a_change_to_a_tuner_is_noticed(change, tuned):
    x, y = np.zeros(16), np.zeros(16)
    assert [is_native(lambda: tuned[1](x, y, 2, 1.0)) for _ in range(3)][-1]
    change(tuned)
    tuned[1](x, y, 2, 1.0)
    assert y[0] == 9


def test_any_history_of_the_environment_is_followed(monkeypatch):
    rng, k, x, y = random.Random(0), make_kernel(), np.ones(16), np.ones(16)
    for _ in range(500):
        for name in rng.sample(["BLOCKDSL_BOUNDS_CHECK", "A", "B", "UNRELATED"], rng.randrange(3)):
            if rng.random() < 0.5:
                monkeypatch.setenv(name, "0")
            else:
                monkeypatch.delenv(name, raising=False)
        is_off = "BLOCKDSL_BOUNDS_CHECK" in os.environ
        assert k[1](x, y, 2, 1.0).options.bounds_check != is_off

"""The Python that kernels may use beyond Triton's, and the values that they capture."""

import collections
import dataclasses
import functools
import math
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import blockdsl
import blockdsl.language as bl
from tests.kernel_files import load_module

Pair = collections.namedtuple("Pair", "low high")


@blockdsl.kernel
def polynomial(x, first, *rest, scale=1):
    if len(rest) == 0:
        return first * scale
    return first * scale + x * polynomial(x, *rest, scale=scale)


@blockdsl.kernel
def sugar(out, n):
    i = bl.arange(0, 4)
    powers = [i**p for p in range(4) if p != 1]
    shift = lambda x, by=2: x + by * n  # noqa: E731

    def twice(f, x):
        return f(f(x))

    head, *tail = powers
    pair = Pair(high=max(i, 2, 1), low=min(i, n))
    parts = (head, head)
    parts[1] = sum(tail)
    rows = (
        parts[0] + parts[1],
        twice(shift, i),
        pair.high - pair.low,
        polynomial(i, 1, 2, 3, scale=2),
        bl.reduce(i, 0, lambda a, b: a if a > b else b) + int(math.log2(8)) + abs(-i),
    )
    for row, value in enumerate(rows):
        bl.store(out + row * 4 + i, value)


def test_lambdas_comprehensions_and_tuples(backend):
    out, i = np.zeros((5, 4), np.int32), np.arange(4)
    sugar[(1,)](out, 2)
    wanted = [1 + i**2 + i**3, i + 8, [2, 1, 0, 1], 2 + 4 * i + 6 * i**2, 6 + i]
    assert_array_equal(out, wanted)


CAPTURING = """
import types
GAIN, TABLE, settings = 2, [1, 1], types.SimpleNamespace(bias=0)
EXTRA = 0

@bl.constexpr_function
def extra():
    return EXTRA

@blockdsl.kernel
def helper(x):
    return x

def make():
    offset = 0
    @blockdsl.kernel
    def k(out):
        bl.store(out, helper(10) * GAIN + TABLE[1] + settings.bias + offset + extra())
    def move(to):
        nonlocal offset
        offset = to
    return k, move

@blockdsl.kernel
def other_helper(x):
    return x + 1

k, move = make()
"""
CHANGES = {
    "global": (lambda m: setattr(m, "GAIN", 3), 31),
    "global's type": (lambda m: setattr(m, "GAIN", 2.25), 23.5),
    "list item": (lambda m: m.TABLE.__setitem__(1, 5), 25),
    "attribute": (lambda m: setattr(m.settings, "bias", 7), 28),
    "closure": (lambda m: m.move(100), 121),
    "callee": (lambda m: setattr(m, "helper", m.other_helper), 23),
    "callee's source": (lambda m: setattr(m.helper, "source", m.other_helper.source), 23),
    "constexpr_function's global": (lambda m: setattr(m, "EXTRA", 9), 30),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_captured_value_that_changes_is_never_stale(change, tmp_path):
    text = CAPTURING if change == "list item" else CAPTURING.replace("[1, 1]", "(1, 1)")
    module, out = load_module(tmp_path, text), np.zeros(1, np.float32)
    apply, wanted = CHANGES[change]
    with blockdsl.use_backend("cpu"):
        for _ in range(4):  # enough launches to reach the fast launch
            module.k[(1,)](out)
            assert out[0] == 21
        apply(module)
        module.k[(1,)](out)
    assert out[0] == wanted


READERS = """
import argparse, collections, functools, types
import numpy as np

config, flags = types.ModuleType("config"), argparse.Namespace(size=1)
config.SIZE, SIZE, table, queue = 1, 1, np.ones(2, int), collections.deque([1])

class Settings:
    size = 1

    @property
    def doubled(self):
        return 2 * self.size

    @bl.constexpr_function
    def method(self):
        return self.doubled - 1

settings = Settings()
of_module = bl.constexpr_function(lambda: config.SIZE)
of_argument = bl.constexpr_function(lambda given: given.size)
in_comprehension = bl.constexpr_function(lambda: sum([SIZE for _ in "a"]))
partial = functools.partial(lambda offset: SIZE + offset, 0)

@blockdsl.kernel
def k(out):
    bl.store(out, READ)
"""
READS = {
    "flags.size": ("flags.size = 2", 2),
    "table[1]": ("table[1] = 2", 2),
    "queue[0]": ("queue[0] = 2", 2),
    "getattr(settings, 'size')": ("settings.size = 2", 2),
    "getattr(settings, 'new', 1)": ("settings.new = 2", 2),
    "1 + hasattr(settings, 'new')": ("settings.new = 0", 2),
    "of_module()": ("config.SIZE = 2", 2),
    "of_argument(settings)": ("settings.size = 2", 2),
    "settings.method()": ("Settings.size = 2", 3),
    "in_comprehension()": ("SIZE = 2", 2),
    "partial()": ("SIZE = 2", 2),
}


@pytest.mark.parametrize("read", READS)
def test_no_way_of_reading_a_value_leaves_it_stale(read, tmp_path):
    module, out = load_module(tmp_path, READERS.replace("READ", read)), np.zeros(1, np.int32)
    change, wanted = READS[read]
    with blockdsl.use_backend("cpu"):
        assert len({module.k[1](out) for _ in range(4)}) == 1
        assert out[0] == 1
        exec(change, vars(module))
        module.k[1](out)
    assert out[0] == wanted


def test_a_global_that_only_shares_an_attributes_name_recompiles_nothing(tmp_path):
    module = load_module(tmp_path, READERS.replace("READ", "of_argument(settings)"))
    with blockdsl.use_backend("interpreter"):
        assert len({module.k[1](np.zeros(1)) for module.size in (1, 2)}) == 1


@dataclasses.dataclass(frozen=True)
class Frozen:
    value_to_store: float


@blockdsl.kernel
def call_with(out, FUNCTION: bl.constexpr):
    bl.store(out, FUNCTION(1))


def test_constants_that_are_made_anew_share_code_only_if_they_compile_alike():
    out = np.zeros(1, np.float32)
    with blockdsl.use_backend("interpreter"):
        for zero in (0.0, -0.0):
            from_settings[1](out, Frozen(zero))
            assert np.signbit(out[0]) == np.signbit(zero)
        made = [call_with[1](out, functools.partial(polynomial, 2, scale=s)) for s in (3, 3, 4)]
    assert made[0] is made[1] is not made[2]
    assert out[0] == 4


@blockdsl.kernel
def innermost(nest):
    return innermost(nest[0]) if isinstance(nest, tuple) else nest


@blockdsl.kernel
def odd_corners(out, n, KIND: bl.constexpr | None):
    after = lambda f: lambda x: f(x) + 1  # noqa: E731
    bl.store(out, after(after(abs))(n))
    bl.store(out + 1, innermost(((n,),)))
    bl.store(out + 2, KIND == "auto" or isinstance(KIND, bl.constexpr))
    bl.store(out + 3, (_ := -7) // 2)
    k = 0
    for k in range(n):
        k, _ = k.to(bl.int64), 0.5
        bl.store(out + 4, k + bl.sum(bl.full((2,), 1, KIND)))


def test_code_that_only_looks_recursive_or_mistyped_compiles(backend):
    out = np.ones(5, np.int32)
    odd_corners[1](out, 3, bl.int8)
    assert out.tolist() == [5, 3, 0, -3, 4]


@blockdsl.kernel
def from_settings(out, SETTINGS: bl.constexpr):
    bl.store(out, SETTINGS.value_to_store)


def test_an_object_passed_as_a_constexpr_may_change(backend):
    settings, out = types.SimpleNamespace(), np.zeros(1, np.int32)
    for settings.value_to_store in (1, 1, 1, 2):
        from_settings[(1,)](out, settings)
        assert out[0] == settings.value_to_store


@blockdsl.kernel
def talk(x, limit):
    v = bl.load(x + bl.arange(0, 2))
    print("v is", v)
    print(f"limit {limit}")
    assert v < limit, "too big"


def test_print_and_assert(backend, capfd):
    x = np.array([1.5, 4], np.float32)
    talk[(1,)](x, 5)
    assert sorted(capfd.readouterr().out.splitlines()) == [
        "pid (0, 0, 0) idx (0) v is 1.500000",
        "pid (0, 0, 0) idx (1) v is 4.000000",
        "pid (0, 0, 0) limit 5",
    ]
    with pytest.raises(blockdsl.KernelFault, match="too big") as caught:
        talk[(1,)](x, 3)
    assert 'assert v < limit, "too big"' in str(caught.value)


@blockdsl.kernel
def declared_first(out):
    ROWS: bl.constexpr
    ROWS, columns = bl.zeros((4, 2), bl.int32).shape
    bl.store(out + bl.arange(0, ROWS), -7 // columns)


def test_a_bare_constexpr_annotation_holds_for_the_next_assignment(backend):
    out = np.zeros(4, np.int32)
    declared_first[(1,)](out)
    assert out.tolist() == [-3] * 4

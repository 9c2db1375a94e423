"""Aggregates, and the types of values that are not tensors."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.language.harness import refused


@bl.aggregate
class Cursor:
    pointer: bl.tensor
    step: bl.tensor = 1
    WIDTH: bl.constexpr = 4

    @blockdsl.kernel
    def read(self):
        return bl.load(self.pointer + bl.arange(0, self.WIDTH))

    @blockdsl.kernel
    def moved(self):
        return bl.aggregate_replace(self, pointer=self.pointer + self.step, step=self.step + 1)


@bl.aggregate
class ScaledCursor(Cursor):
    SCALE: bl.constexpr = 10

    @blockdsl.kernel
    def read(self):
        return Cursor.read(self) * self.SCALE


@bl.aggregate
class Walk:
    total: bl.tensor
    cursor: Cursor

    @blockdsl.kernel
    def __init__(self, cursor):
        self.cursor = cursor
        self.total = cursor.read()


def test_aggregates_nest_inherit_and_are_carried(backend):
    @blockdsl.kernel
    def walk(source, out, n):
        state = Walk(ScaledCursor(source, WIDTH=8))
        for k in range(n):
            cursor = state.cursor.moved()
            if k != 1:
                state = bl.aggregate_replace(state, total=state.total + cursor.read())
            state = bl.aggregate_replace(state, cursor=cursor)
        bl.store(out + bl.arange(0, state.cursor.WIDTH), state.total)

    a, out = np.arange(32, dtype=np.int32) ** 2, np.zeros(8, np.int32)
    walk[1](a, out, 4)
    np.testing.assert_array_equal(out, 10 * sum(a[at : at + 8] for at in (0, 1, 6, 10)))


@bl.aggregate
class Line:
    slope: bl.tensor
    WIDTH: bl.constexpr = 2

    @blockdsl.kernel
    def __rsub__(self, other):
        return other - self.slope

    @blockdsl.kernel
    def __getitem__(self, at):
        return self.slope * at

    def size(self):
        return self.WIDTH * 2


def test_an_aggregate_has_operators_and_plain_methods(backend):
    @blockdsl.kernel
    def use(out, n):
        line = Line(n)
        i = bl.arange(0, line.size())
        bl.store(out + i, line[i] - line)

    out = np.zeros(4, np.int32)
    use[1](out, 3)
    assert out.tolist() == [-3, 0, 3, 6]


def test_an_aggregate_is_immutable():
    @blockdsl.kernel
    def change(source):
        cursor = Cursor(source)
        cursor.step = 2

    with pytest.raises(blockdsl.CompilationError, match="only assigned in"):
        change.compile(np.zeros(4), target="cpu")


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("no value for its field 'pointer'", lambda p: Cursor(step=2)),
        ("too many positional arguments", lambda p: Cursor(p, 1, 2, 3)),
        ("has no field 'stride'", lambda p: bl.aggregate_replace(Cursor(p), stride=2)),
        ("takes an aggregate", lambda p: bl.aggregate_replace(p)),
    ],
)
def test_refusals(message, function):
    refused(message, function)


def test_types_by_name():
    assert bl.str_to_ty("*ki32", None) is bl.pi32_t
    assert bl.str_to_ty(("fp16", "constexpr"), 4).types == [bl.float16, bl.constexpr_type(4)]
    block = bl.str_to_ty("tensordesc<bf16[64, 32]>", None).block_type
    assert (block.nbytes, block.is_block(), block.is_floating()) == (4096, True, False)
    assert block.with_element_ty(bl.int8) == bl.block_type(bl.int8, [64, 32])
    pair = bl.tuple([1, bl.constexpr(2)], bl.tuple_type([bl.int32] * 2, ["x", "y"]))
    assert isinstance(pair, bl.tuple) and pair.y == 2


@bl.aggregate
class Row:
    data: bl.tensor
    start: bl.tensor
    SIZE: bl.constexpr


@blockdsl.kernel
def number_row(row):
    i = bl.arange(0, row.SIZE)
    bl.store(row.data + i, row.start + i)


def test_an_aggregate_made_on_the_host_is_an_argument(backend):
    for start, size in [(5, 4), (6, 4), (7, 4), (7, 2)]:
        out = np.zeros(4, np.int32)
        number_row[1](Row(out, start, size))
        assert out.tolist() == [*range(start, start + size), *[0] * (4 - size)]

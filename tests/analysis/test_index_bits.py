"""The bit map of a view takes each element from where the interpreter does."""

import numpy as np
import pytest

from blockdsl.analysis.index_bits import inverted_bits, source_bits
from blockdsl.backends.interpreter.values import pure_values
from blockdsl.ir.dtypes import i32
from blockdsl.ir.ops import Op, Pick
from blockdsl.ir.uop import Graph, Type, UOp, iota

SOURCE = (4, 1, 2, 8)


@pytest.mark.parametrize(
    ("op", "shape", "arg"),
    [
        (Op.RESHAPE, (2, 32), None),
        (Op.PERMUTE, (8, 4, 1, 2), (3, 0, 1, 2)),
        (Op.EXPAND, (4, 4, 2, 8), None),
        (Op.FLIP, SOURCE, 0),
        (Op.SHRINK, (4, 1, 1, 8), Pick(2, 1)),
        (Op.SHRINK, (4, 1, 2, 1), Pick(3, 6)),
    ],
)
def test_a_view_moves_and_inverts_index_bits(op, shape, arg):
    with Graph().active():
        view = UOp(op, Type(i32, shape), (iota(64).reshape(SOURCE),), arg)
    index = np.arange(view.numel)
    moves = [(bit, to) for bit, to in enumerate(source_bits(view)) if to is not None]
    moved = sum((index >> bit & 1) << to for bit, to in moves)
    found = moved ^ sum(1 << bit for bit in inverted_bits(view))
    expected = pure_values.apply(view, [np.arange(64).reshape(SOURCE)])
    np.testing.assert_array_equal(found, expected.ravel())

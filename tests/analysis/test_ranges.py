"""Every value range, against the values of random expressions."""

from blockdsl.analysis.ranges import range_of
from blockdsl.ir.dtypes import INTS
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Graph
from tests.passes.expressions import Expressions, Values


def check_ranges(seed):
    draw = Expressions(seed)
    root = (draw.any if seed % 2 else draw.index)(draw.choice(INTS), draw.shape()[:1], 5)
    for values in (Values(draw, wild) for wild in (0.1, 0.4, 0.8)):
        for node in toposort([root], lambda node: () if node.is_effect else node.src):
            if node.dtype.is_int():
                low, high, divisor = range_of(node)
                found = values[node].ravel().tolist()
                assert all(low <= x <= high and x % divisor == 0 for x in found), (seed, node)


def test_ranges_hold_under_wrap_around():
    for seed in range(500):
        with Graph().active():
            check_ranges(seed)

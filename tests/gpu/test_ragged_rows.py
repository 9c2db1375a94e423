"""Aligned rows that end at an odd column still move 16 bytes at a time without TMA."""

from collections import Counter

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.gpu.products import small_integers


@blockdsl.kernel
def gram(x, out, sizes):
    depth, width = bl.load(sizes), bl.load(sizes + 1)
    rows = bl.make_tensor_descriptor(x, [32, depth], [160, 1], [32, 32])
    acc = bl.zeros((32, 32), bl.float32)
    for k in range(0, depth, 32):
        tile = rows.load([0, k])
        acc = bl.dot(tile, tile.T, acc)
    bl.make_tensor_descriptor(out, [32, width], [32, 1], [32, 32]).store([0, 0], acc)


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "gfx942"])
@pytest.mark.parametrize("depth, width", [(131, 29), (104, 28)])
def test_only_a_tile_with_an_odd_edge_is_narrow(target, depth, width):
    """The array ends with its last row, so that a load of the whole last vector would fault."""
    whole = small_integers((32, 160), np.float16)
    x, out = whole.ravel()[: 31 * 160 + depth].copy(), np.ones((32, 32), np.float32)
    args = x, out, np.array([depth, width], np.int32)
    binary = gram.compile(*args, target=target, num_warps=1).binary
    counters = binary.simulate((1, 1, 1), gram._bind(args, {})[0].values)
    tile = whole[:, :depth].astype(float)
    np.testing.assert_array_equal(out, np.where(np.arange(32) < width, tile @ tile.T, 1))
    widths = Counter(counters.total.widths)
    assert widths["global load", 16] >= 3
    has_narrow_tile = target != "sm_80" and depth % 8 != 0
    assert bool(widths["global load", 2]) == has_narrow_tile
    if target != "gfx942":  # whose accumulator has no adjacent columns in a thread
        assert bool(widths["global store", 4]) == (width % 4 != 0)
    assert ("cp.async.cg" in binary.code) == (target == "sm_80")

"""Masks that are constant in all or some of their lanes, which LLVM would fold if it saw them."""

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl


@blockdsl.kernel
def copy_some_columns(x, loaded, stored, rows, LANES: bl.constexpr, STEP: bl.constexpr):
    row, column = bl.arange(0, 4)[:, None], bl.arange(0, LANES)[None, :]
    at = row * LANES + column
    patterns = (column < LANES // 2, column >= LANES // 2, column == 2, column % 2 == 0)
    for n in bl.static_range(len(patterns)):
        chosen = (row < rows) & patterns[n]
        bl.store(loaded + n * 64 + at, bl.load(x + at * STEP, chosen, 7))
        bl.store(stored + (n * 64 + at) * STEP, bl.load(x + at), chosen)


@pytest.mark.parametrize(
    ("dtype", "step"),
    [(dtype, 1) for dtype in ("int8", "int16", "float32", "int64", "float64")]
    + [("int64", 5), ("float32", 5)],  # gathers and scatters
)
def test_a_partly_constant_mask_is_obeyed(agree, processor, dtype, step):
    x = (np.arange(64 * step) % 100 + 10).astype(dtype)
    loaded, stored = np.zeros(256, dtype), np.zeros(256 * step, dtype)
    agree(copy_some_columns, (1,), x, loaded, stored, 3, processor.lanes(), step)


@blockdsl.kernel
def narrow_one_lane(x, out, LANES: bl.constexpr):
    i = bl.arange(0, LANES)
    for row in bl.static_range(3):
        lane: bl.constexpr = (0, LANES // 2, LANES - 1)[row]
        bl.store(out + row * 64 + i, bl.load(x + i), i == lane)


@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize(
    ("wide", "narrow"),
    [("int32", "int8"), ("int64", "int32"), ("int16", "uint8"), ("float32", ml_dtypes.bfloat16)],
)
def test_a_narrowing_store_of_one_lane_writes_one_element(wide, narrow, lanes):
    x, out = np.arange(1, 17).astype(wide), np.full((3, 64), 99, narrow)
    wanted = out.copy()
    for row, lane in enumerate((0, lanes // 2, lanes - 1)):
        wanted[row, lane] = lane + 1
    with blockdsl.use_backend("cpu"):
        narrow_one_lane[1](x, out, lanes)
    assert out.tobytes() == wanted.tobytes()

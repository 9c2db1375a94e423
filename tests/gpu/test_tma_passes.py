"""Which accesses the TMA passes take, the tensor maps that they infer, and the UOps they make."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.gpu.ir.async_ops import AsyncOp, TmaTile
from blockdsl.gpu.ir.thread_ops import StoreWait, ThreadOp
from blockdsl.gpu.tma.polynomials import Term, expand_polynomial
from blockdsl.gpu.tma.tiles import tma_boxes
from blockdsl.ir.dtypes import fp16, i32
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import Graph, Type, UOp
from tests.gpu.stages import after, effects, names
from tests.gpu.test_tma_forms import history
from tests.ir.programs import array, param

X, OUT = np.zeros(1 << 14, np.float16), np.zeros(1 << 14, np.float16)


def test_an_offset_expands_into_what_the_launch_knows_and_what_varies():
    with Graph().active():
        length, head = param("length", position=1), UOp(Op.PROGRAM_ID, Type(i32), (), 0)
        offset = expand_polynomial(array().index((head * length + length - 3) * 128))
    assert offset.varying.terms == (Term(128, (length,), (head,)),)
    assert offset.fixed.formula().at([None, 10]) == 7 * 128


def test_a_tile_is_copied_in_boxes_of_128_bytes_by_256_rows():
    boxes = tma_boxes(Type(fp16, (512, 128)), TmaTile(inner=1))
    corners = [(0, 0), (0, 256), (64, 0), (64, 256)]
    assert boxes.places == tuple(zip(range(0, 128 << 10, 32 << 10), corners))


@blockdsl.kernel
def square(x, out, rows, columns, pitch, BARRIER: bl.constexpr = False):
    row, column = bl.program_id(0) * 64 + bl.arange(0, 64)[:, None], bl.arange(0, 64)[None, :]
    at = bl.program_id(1) * rows * pitch + row * pitch + column
    tile = bl.load(x + at, mask=(row < rows) & (column < columns))
    if BARRIER:
        bl.debug_barrier()
    bl.store(out + at, bl.dot(tile, tile), mask=row < rows)


@pytest.mark.parametrize(
    "out, barrier, options, expected",
    [
        (OUT, False, {}, {"out"}),
        (X, False, {}, set()),
        (OUT, True, {}, set()),
        (OUT, False, {"tma": False}, set()),
    ],
)
def test_a_candidate_store_is_ordered_with_no_other_access(out, barrier, options, expected):
    args = (X, out, 100, 37, 80, barrier)
    _, context = after("find_tma_candidates", square, args, "sm_90a", **options)
    assert {root.arg.name for root in context.tma_candidates} == expected


def test_the_mask_gives_the_sizes_and_the_address_gives_the_strides():
    args = (X, OUT, 100, 37, 80)
    loaded, stored = after("store_by_tma", square, args, "sm_90a")[1].tensor_maps
    for spec, argument, sizes in ((loaded, 0, [37, 100]), (stored, 1, [64, 100])):
        assert (spec.argument, spec.box, spec.offset.at(args)) == (argument, (64, 64), 0)
        assert [size.at(args) for size in spec.sizes] == sizes
        assert [stride.at(args) for stride in spec.strides] == [80, 8000]


def test_a_lone_load_is_awaited_on_an_mbarrier_and_a_lone_store_at_once():
    program, _ = after("store_by_tma", square, (X, OUT, 100, 37, 80), "sm_90a")
    wanted = [
        ThreadOp.MBARRIER_INIT,
        ThreadOp.MBARRIER_EXPECT_TX,
        AsyncOp.ASYNC_TMA_LOAD,
        ThreadOp.MBARRIER_WAIT,
        ThreadOp.MBARRIER_INVAL,
        AsyncOp.LOCAL_LOAD,
        AsyncOp.LOCAL_STORE,
        ThreadOp.TMA_STORE,
        ThreadOp.TMA_STORE_COMMIT,
        ThreadOp.TMA_STORE_WAIT,
    ]
    assert [effect.op for effect in effects(program.body, *wanted, Op.LOAD, Op.STORE)] == wanted


def test_a_lone_load_that_vectorises_stays_a_plain_load():
    program, context = after("store_by_tma", square, (X, OUT, 100, 48, 80), "sm_90a")
    assert names(program.body)[0] == "LOAD"
    assert [spec.argument for spec in context.tensor_maps] == [1]


def test_stores_in_a_loop_share_one_wait_an_iteration_later():
    args = (X, np.zeros(1 << 14, np.float32), 3, 2048, 32, False)
    program, _ = after("store_by_tma", history, args, "sm_90a")
    ops = (ThreadOp.TMA_STORE_WAIT, AsyncOp.LOCAL_STORE, ThreadOp.TMA_STORE_COMMIT)
    wait, *rest, drain = effects(program.body, *ops)
    assert [effect.op for effect in rest] == [ops[1], ops[1], ops[2], ops[2]]
    assert (wait.arg, drain.arg) == (StoreWait(0, writes=True), StoreWait(0, writes=False))
    assert [x.op for x in wait.src] == [Op.ARG] * 2 and [x.op for x in drain.src] == [Op.RESULT] * 2


@blockdsl.kernel
def persistent(x, out, M, tiles, LAG: bl.constexpr):
    """The store counts its tiles apart from the load, as Triton's persistent matmul does."""
    i, stored = bl.arange(0, 64), bl.program_id(0) - 8
    for tile in range(bl.program_id(0), tiles, 8):
        m, acc = tile // 3 * 64 + i, bl.zeros((64, 64), bl.float32)
        for k in range(0, M, 64):
            left = bl.load(x + bl.where(m < M, m, 0)[:, None] * M + k + i)
            acc = bl.dot(left, bl.load(x + (k + i)[:, None] * 64 + i), acc)
        stored += 8
        row = ((stored - LAG) // 3 * 64 + i)[:, None]
        bl.store(out + row * 64 + i, acc, row < M)


@pytest.mark.parametrize("lag, is_masked", [(0, True), (8, False)])
def test_wrapped_rows_become_a_mask_only_if_the_store_drops_the_same_rows(lag, is_masked):
    program, _ = after("unwrap_tiles", persistent, (X, OUT, 128, 5, lag), "sm_90a")
    assert effects(program.body, Op.LOAD)[0].operand("mask").is_const(True) != is_masked

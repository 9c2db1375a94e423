"""The UOps that the software pipelining passes make."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.amd.prefetch import delay_prefetches
from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import substitute
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import region
from tests.gpu.stages import after, effects, last_loop, names

HALVES, SINGLES = np.zeros(1 << 14, np.float16), np.zeros(1 << 14, np.float32)
ARGS = (HALVES, HALVES.copy(), SINGLES, 7)


@blockdsl.kernel
def gemm(a, b, out, count, ROWS: bl.constexpr = 64):
    i = bl.arange(0, 64)
    rows, square = bl.arange(0, ROWS)[:, None] * 64 + i, i[:, None] * 64 + i
    acc = bl.zeros((ROWS, 64), bl.float32)
    for k in range(count):
        acc = bl.dot(bl.load(a + k * 4096 + rows), bl.load(b + k * 4096 + square), acc)
    bl.store(out + rows, acc)


@blockdsl.kernel
def chained(a, b, out, count):
    """As in attention, the first dot is masked and feeds the second."""
    i = bl.arange(0, 64)
    at = i[:, None] * 64 + i
    queries, acc = bl.load(a + at), bl.zeros((64, 64), bl.float32)
    for k in range(count):
        tile = bl.load(b + k * 4096 + at)
        scores = bl.where(k * 64 + i[None, :] < count, bl.dot(queries, tile.T), 0)
        acc = bl.dot(scores.to(bl.float16), tile, acc)
    bl.store(out + at, acc)


@pytest.mark.parametrize("stages, slots", [(2, 2), (3, 2), (5, 4)])
def test_the_prologue_fills_every_slot_but_one(stages, slots):
    program, _ = after("pipeline_loops", gemm, ARGS, "sm_80", num_stages=stages)
    buffers = effects(program.body, AsyncOp.MULTIBUFFER)
    prologue, loop = effects(program.body, Op.FOR)
    assert [buffer.arg.slots for buffer in buffers] == [slots, slots]
    assert prologue.operand("trip_count").is_const(slots - 1)
    copies = ["ASYNC_COPY", "ASYNC_COPY", "CP_ASYNC_COMMIT"]
    assert names(prologue.body) == copies
    assert names(loop.body) == ["CP_ASYNC_WAIT", "BARRIER", *copies, "LOCAL_LOAD", "LOCAL_LOAD"]
    assert [wait.arg for wait in effects(program.body, ThreadOp.CP_ASYNC_WAIT)] == [slots - 2, 0]


def test_a_copy_past_the_last_iteration_is_masked_off():
    program, _ = after("pipeline_loops", gemm, ARGS, "sm_80")
    copies = effects(program.body, AsyncOp.ASYNC_COPY)
    assert len(copies) == 4
    trip_count = last_loop(program).operand("trip_count")
    assert all(trip_count in toposort(copy.operands("mask")) for copy in copies)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_the_pipelined_ops_keep_their_source_line(target):
    program, _ = after("pipeline_loops", gemm, ARGS, target)
    moved = [effect for effect in all_effects(program.body) if isinstance(effect.op, AsyncOp)]
    assert {effect.loc.line for effect in moved} == {last_loop(program).loc.line + 1}


def test_a_chip_with_no_async_copy_carries_its_tiles_in_registers():
    program, _ = after("pipeline_loops", gemm, ARGS, "sm_75")
    body = last_loop(program).body
    assert names(program.body) == ["LOAD", "LOAD", "FOR", "STORE"]
    assert body.results[-2:] == body.effects
    assert body.results[0].op is Op.DOT and body.results[0].src[:2] == body.args[-2:]


def test_an_accumulating_wgmma_stays_in_flight_while_its_old_slot_is_refilled():
    program, _ = after("pipeline_loops", gemm, ARGS, "sm_90a")
    body = last_loop(program).body
    wanted = ["MBARRIER_WAIT", "LOCAL_LOAD", "LOCAL_LOAD", "ASYNC_DOT", "DOT_WAIT", "BARRIER"]
    assert names(body)[:6] == wanted and body.effects[3].arg.in_place
    assert [wait.arg for wait in effects(program.body, AsyncOp.DOT_WAIT)] == [1, 0]
    assert len(effects(body, AsyncOp.ASYNC_TMA_LOAD)) == 2
    assert [x.arg for x in effects(body, ThreadOp.MBARRIER_EXPECT_TX)] == [2 * 64 * 64 * 2]


@pytest.mark.parametrize("overlap, order", [(True, "DWDDWW"), (False, "DWDW")])
def test_a_dot_that_feeds_another_starts_an_iteration_early(overlap, order):
    program, _ = after("pipeline_loops", chained, ARGS, "sm_90a", overlap=overlap)
    letters = {AsyncOp.ASYNC_DOT: "D", AsyncOp.DOT_WAIT: "W"}
    assert "".join(letters[effect.op] for effect in effects(program.body, *letters)) == order


@blockdsl.kernel
def obstructed(a, b, out, count, BY: bl.constexpr):
    at = bl.arange(0, 64)[:, None] * 64 + bl.arange(0, 64)
    acc = bl.zeros((64, 64), bl.float32)
    for k in range(count):
        start = bl.max(acc).to(bl.int32) if BY == "reduction" else k
        tile = bl.load(a + start * 4096 + at, mask=k < 3, other=1 if BY == "other" else 0)
        acc = bl.dot(tile, tile, acc)
        if BY == "barrier":
            bl.debug_barrier()
        if BY == "store":
            bl.store(a + at, acc)
        if BY == "loop":
            for j in range(count):
                bl.store(b + j, k)
    bl.store(out + at, acc)


@pytest.mark.parametrize(
    "obstacle, reason",
    [
        ("reduction", "its address depends on"),
        ("other", "its `other` is not 0"),
        ("barrier", "its loop has a barrier"),
        ("store", "may write what it reads"),
        ("loop", "contains another loop"),
    ],
)
def test_a_load_that_cannot_start_early_stays_and_gets_a_note(obstacle, reason):
    program, context = after("pipeline_loops", obstructed, (*ARGS, obstacle), "sm_80")
    [load], [note] = effects(program.body, Op.LOAD), context.notes
    assert reason in note.text and note.location == load.loc
    assert not effects(program.body, AsyncOp.MULTIBUFFER)


@pytest.mark.parametrize(
    "target, rows, warps, dots",
    [("sm_90a", 64, 4, 1), ("sm_90a", 32, 4, 0), ("sm_90a", 64, 2, 0), ("sm_80", 64, 4, 0)],
)
def test_a_dot_is_async_if_it_fills_a_warpgroup(target, rows, warps, dots):
    program, _ = after("make_dots_async", gemm, (*ARGS, rows), target, num_warps=warps)
    assert names(last_loop(program).body) == ["LOAD", "LOAD", *["ASYNC_DOT", "DOT_WAIT"] * dots]


@blockdsl.kernel
def independent(a, b, out):
    at = bl.arange(0, 64)[:, None] * 64 + bl.arange(0, 64)
    x, y = bl.load(a + at), bl.load(b + at)
    bl.store(out + at, bl.dot(x, y) * bl.dot(y, x))


@pytest.mark.parametrize("overlap, pending", [(True, [1, 0]), (False, [0, 0])])
def test_a_wait_sinks_below_an_independent_dot(overlap, pending):
    program, _ = after("sink_dot_waits", independent, ARGS[:3], "sm_90a", overlap=overlap)
    waits = effects(program.body, AsyncOp.DOT_WAIT)
    assert [wait.arg for wait in waits] == pending
    assert [wait.src[0] for wait in waits] == effects(program.body, AsyncOp.ASYNC_DOT)


def test_a_full_mask_skips_the_select():
    program, _ = after("skip_full_masks", chained, ARGS, "sm_80")
    [branch] = effects(program.body, Op.IF)
    [unmasked], [masked] = (side.results for side in branch.regions)
    assert unmasked.op is Op.DOT and masked.op is Op.WHERE and masked.src[1] is unmasked
    assert not effects(
        after("skip_full_masks", chained, ARGS, "sm_80", num_warps=16)[0].body, Op.IF
    )


def test_operand_prefetch_moves_the_barrier_between_the_mmas():
    program, _ = after("prefetch_operands", gemm, ARGS, "sm_80")
    loop = last_loop(program)
    order = names(loop.body)
    assert order.index("MMA") < order.index("CP_ASYNC_WAIT") and order[-1] == "MMA"
    carried = [arg for arg, x in zip(loop.body.args, loop.src) if x.op is ThreadOp.SHARED_LOAD]
    operands = [x for mma in effects(loop.body, ThreadOp.MMA) for x in mma.src[:2]]
    assert carried and set(carried) <= {piece for x in operands for piece in x.src}


def test_amd_loads_the_next_tile_once_this_one_is_in_shared_memory():
    program, context = after("delay_prefetches", gemm, ARGS, "gfx942")
    body = last_loop(program).body
    loads_first = sorted(body.effects, key=lambda effect: effect.op is not ThreadOp.LOAD)
    with program.graph.active():
        hoisted = substitute([program.body], {body: region(body.args, loads_first, body.results)})
        loop = last_loop(delay_prefetches(program.with_body(*hoisted), context))
    order = [x for x in names(loop.body) if x in ("LOAD", "SHARED_STORE", "MMA")]
    assert order[: order.index("MMA")][-2:] == ["SHARED_STORE", "LOAD"]

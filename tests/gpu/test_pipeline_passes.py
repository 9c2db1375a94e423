"""The UOps that the software pipelining passes make."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.amd.prefetch import delay_prefetches
from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.levels import SCHEDULED
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.pipeline.schedule import is_scheduled, scheduled, work_of
from blockdsl.ir.ops import Op
from blockdsl.ir.printer import format_program
from blockdsl.ir.rewrite import substitute
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import region
from blockdsl.ir.verify import node_problem
from blockdsl.passes.control import carried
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
        acc = bl.dot(bl.exp2(scores - 1).to(bl.float16), tile, acc)
    bl.store(out + at, acc)


def steps(program):
    """The lead of each step of the last loop, and its effects' ops, in the pipeline's order."""
    loop = next(x for x in effects(program.body, Op.FOR) if is_scheduled(x))
    work = sorted(work_of(loop), key=lambda each: each.order)
    return [(each.lead, " ".join(x.op.name.lower() for x in each.effects)) for each in work]


def test_the_schedule_of_a_gemm_has_its_copies_in_an_early_stage():
    program, _ = after("schedule_loops", gemm, ARGS, "sm_80", num_stages=4)
    assert steps(program) == [
        (0, "cp_async_wait"),
        (0, "barrier"),
        (0, "local_load local_load"),
        (2, "async_copy async_copy"),
        (2, "cp_async_commit"),
        (0, "tiles_ready"),
    ]
    assert "step[stage=0, order=3, speculative=True]" in format_program(program)


@pytest.mark.parametrize("fault", ["no wait", "no barrier", "too early", "barrier too late"])
def test_the_verifier_refuses_a_schedule_that_has_a_race(fault):
    program, _ = after("schedule_loops", gemm, ARGS, "sm_80")
    loop, dropped = last_loop(program), {"no wait": "CP_ASYNC_WAIT", "no barrier": "BARRIER"}
    work = []
    for each in work_of(loop):
        op = each.effects[0].op.name
        each = each._replace(lead=each.lead * (1 + (fault == "too early")))
        each = each._replace(order=9) if (fault, op) == ("barrier too late", "BARRIER") else each
        work += [each] * (op != dropped.get(fault))
    with program.graph.active():
        assert node_problem(loop, SCHEDULED) is None
        assert "race" in node_problem(scheduled(loop, work, carried(loop)), SCHEDULED)


@pytest.mark.parametrize("stages, slots", [(2, 2), (3, 2), (5, 4)])
def test_the_prologue_fills_every_slot_but_one(stages, slots):
    program, _ = after("expand_loops", gemm, ARGS, "sm_80", num_stages=stages)
    buffers = effects(program.body, AsyncOp.MULTIBUFFER)
    *prologue, _ = effects(program.body, Op.FOR)
    assert [buffer.arg.slots for buffer in buffers] == [slots, slots]
    assert [x.operand("trip_count").arg for x in prologue] == [slots - 1] * (slots > 2)
    assert len(effects(program.body, ThreadOp.CP_ASYNC_COMMIT)) == 2
    assert [wait.arg for wait in effects(program.body, ThreadOp.CP_ASYNC_WAIT)] == [slots - 2, 0]


def test_a_copy_past_the_last_iteration_is_masked_off():
    program, _ = after("expand_loops", gemm, ARGS, "sm_80")
    copies = effects(program.body, AsyncOp.ASYNC_COPY)
    assert len(copies) == 4
    trip_count = last_loop(program).operand("trip_count")
    assert all(trip_count in toposort(copy.operands("mask")) for copy in copies)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_the_pipelined_ops_keep_their_source_line(target):
    program, _ = after("expand_loops", gemm, ARGS, target)
    moved = [effect for effect in all_effects(program.body) if isinstance(effect.op, AsyncOp)]
    assert {effect.loc.line for effect in moved} == {last_loop(program).loc.line + 1}


def test_a_chip_with_no_async_copy_carries_its_tiles_in_registers():
    program, _ = after("expand_loops", gemm, ARGS, "sm_75")
    body = last_loop(program).body
    assert names(program.body) == ["LOAD", "LOAD", "FOR", "STORE"]
    assert body.results[-2:] == body.effects
    assert body.results[0].op is Op.DOT and body.results[0].src[:2] == body.args[-2:]


def letters(region):
    """D is a wgmma, I one in place, a digit a wait, B a barrier and P a scheduling barrier."""
    names = {ThreadOp.WGMMA: "D", Op.BARRIER: "B", ThreadOp.WGMMA_WAIT: ""}
    names[ThreadOp.SCHEDULING_BARRIER] = "P"
    return "".join(
        "I" if getattr(x.arg, "in_place", False) else names[x.op] or str(x.arg)
        for x in region.effects
        if x.op in names
    )


def test_an_accumulating_wgmma_stays_in_flight_while_its_old_slot_is_refilled():
    program, _ = after("place_dot_waits", gemm, ARGS, "sm_90a")
    body = last_loop(program).body
    assert letters(body) == "I1B" and names(body)[-1] == "IF"
    assert [wait.arg for wait in effects(program.body, ThreadOp.WGMMA_WAIT)] == [1, 0]
    assert [x.arg for x in effects(body, ThreadOp.MBARRIER_EXPECT_TX)] == [2 * 64 * 64 * 2]


@pytest.mark.parametrize(
    "options, order",
    [
        ({}, "DDB1P0"),  # The work between the two dots runs beside the earlier iteration's second.
        ({"num_stages": 2}, "D1B0D"),  # The tile serves both stages, so it lacks a slot for that.
        ({"overlap": False}, "D0BD0"),
    ],
)
def test_a_dot_that_feeds_another_starts_an_iteration_early(options, order):
    program, _ = after("place_dot_waits", chained, ARGS, "sm_90a", **options)
    assert letters(last_loop(program).body).replace("I", "D") == order


@blockdsl.kernel
def gradient(a, b, out, count):
    """As in attention's backward pass, two dots feed two more."""
    at = bl.arange(0, 64)[:, None] * 64 + bl.arange(0, 64)
    keys, first, second = bl.load(a + at), bl.zeros((64, 64), bl.float32), bl.load(out + at)
    for k in range(count):
        x, y = bl.load(a + k * 4096 + at), bl.load(b + k * 4096 + at)
        weights = bl.exp2(bl.dot(keys, x.T) - 1)
        second = bl.dot((weights * bl.dot(keys, y.T)).to(bl.float16), x, second)
        first = bl.dot(weights.to(bl.float16), y, first)
    bl.store(out + at, first + second)


@pytest.mark.parametrize("stages, order", [(3, "DDDDB3P210"), (2, "DD22B1D1D")])
def test_any_number_of_dots_overlap_the_work_between_them(stages, order):
    program, _ = after("place_dot_waits", gradient, ARGS, "sm_90a", num_stages=stages)
    assert letters(last_loop(program).body).replace("I", "D") == order


@blockdsl.kernel
def obstructed(a, b, out, count, BY: bl.constexpr):
    at = bl.arange(0, 64)[:, None] * 64 + bl.arange(0, 64)
    acc = bl.zeros((64, 64), bl.float32)
    for k in range(count):
        start = bl.max(acc).to(bl.int32) if BY == "dot" else k
        tile = bl.load(a + start * 4096 + at)
        acc = bl.dot(tile, tile, acc)
        if BY in ("barrier", "harmless barrier"):
            bl.debug_barrier()
        if BY == "store":
            bl.store(a + at, acc)
        if BY == "flag":
            acc += bl.atomic_add(out, 0)
        if BY == "harmless atomic":
            bl.atomic_add(out, 1)
    bl.store((a if BY == "barrier" else out) + at, acc)


@pytest.mark.parametrize(
    "obstacle, reason",
    [
        ("dot", "its address depends on"),
        ("barrier", "its loop has a barrier"),
        ("store", "may write what it reads"),
        ("flag", "may wait for others"),
    ],
)
def test_a_load_that_cannot_start_early_stays_and_gets_a_note(obstacle, reason):
    program, context = after("expand_loops", obstructed, (*ARGS, obstacle), "sm_80")
    [load], [note] = effects(program.body, Op.LOAD), context.notes
    assert reason in note.text and note.location == load.loc
    assert not effects(program.body, AsyncOp.MULTIBUFFER)


@pytest.mark.parametrize("ordering", ["harmless barrier", "harmless atomic"])
def test_ordering_does_not_hold_back_a_load_of_what_the_kernel_never_writes(ordering):
    program, _ = after("expand_loops", obstructed, (*ARGS, ordering), "sm_80")
    assert effects(program.body, AsyncOp.MULTIBUFFER) and not effects(program.body, Op.LOAD)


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
    first = bl.dot(y, y, bl.dot(x, y))
    bl.store(out + at, bl.exp2(first * 3 + 1) * bl.dot(y, x))


@pytest.mark.parametrize("overlap, order", [(True, "DID1P0"), (False, "D0D0D0")])
def test_a_wait_stands_only_where_its_result_is_needed(overlap, order):
    program, _ = after("place_dot_waits", independent, ARGS[:3], "sm_90a", overlap=overlap)
    assert letters(program.body).rstrip("B") == order


def test_a_full_mask_skips_the_select():
    program, _ = after("skip_full_masks", chained, ARGS, "sm_80")
    [branch] = effects(program.body, Op.IF)
    [unmasked], [masked] = (side.results for side in branch.regions)
    assert unmasked.op is Op.DOT and masked.op is Op.WHERE and masked.src[1] is unmasked
    assert not effects(
        after("skip_full_masks", chained, ARGS, "sm_80", num_warps=16)[0].body, Op.IF
    )


@pytest.mark.parametrize("target, wait", [("sm_80", "CP_ASYNC_WAIT"), ("sm_90a", "MBARRIER_WAIT")])
def test_operand_prefetch_carries_the_first_fragments_past_the_barrier(target, wait):
    program, _ = after("prefetch_operands", gemm, ARGS, target, wgmma=False)
    loop = last_loop(program)
    order = names(loop.body)
    assert order.index("MMA") < order.index(wait) and order[-1] == "MMA"
    loaded = {arg for x, arg, _ in carried(loop) if x.op is ThreadOp.SHARED_LOAD}
    first = effects(loop.body, ThreadOp.MMA)[0]
    assert loaded and loaded <= set(toposort(first.operands("a", "b")))


def test_amd_loads_the_next_tile_once_this_one_is_in_shared_memory():
    program, context = after("delay_prefetches", gemm, ARGS, "gfx942")
    body = last_loop(program).body
    loads_first = sorted(body.effects, key=lambda effect: effect.op is not ThreadOp.LOAD)
    with program.graph.active():
        hoisted = substitute([program.body], {body: region(body.args, loads_first, body.results)})
        loop = last_loop(delay_prefetches(program.with_body(*hoisted), context))
    order = [x for x in names(loop.body) if x in ("LOAD", "SHARED_STORE", "MMA")]
    assert order[: order.index("MMA")][-2:] == ["SHARED_STORE", "LOAD"]

"""Allocation, barrier insertion and proxy fences, on thread UOps built by hand."""

import pytest

from blockdsl.backends.nvidia import CHIPS
from blockdsl.backends.options import Options
from blockdsl.errors import OutOfResources
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.levels import ALLOCATED_THREAD, ORDERED_THREAD, THREAD
from blockdsl.gpu.ir.registers import INT, do, thread_id
from blockdsl.gpu.ir.thread_ops import PureStore, SharedAccess, ThreadOp
from blockdsl.gpu.memory.allocation import allocate_shared
from blockdsl.gpu.memory.membar import insert_barriers
from blockdsl.gpu.memory.ordering import order_shared
from blockdsl.gpu.memory.scheduling import schedule_staging
from blockdsl.ir.dtypes import u1
from blockdsl.ir.ops import Op
from blockdsl.ir.printer import format_program
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import UOp, const, results_of
from blockdsl.passes.driver import Pass, Trace, run_passes
from tests.gpu.thread_uops import alloc, read, wait, wgmma, write, zeros
from tests.ir.conftest import graph  # noqa: F401
from tests.ir.programs import branch, loop, param, program

PASSES = (
    Pass(order_shared, ORDERED_THREAD),
    Pass(schedule_staging),
    Pass(allocate_shared, ALLOCATED_THREAD),
    Pass(insert_barriers, THREAD),
)
HALF = 120 << 10  # Two such buffers do not fit.


def run(*effects):
    """Return the names of the final effects, the bytes that they need, and the trace."""
    context, trace = Context(CHIPS["sm_90a"], Options()), Trace(verify=True)
    done = run_passes(program(*effects), PASSES, context, trace)
    names = [each.op.name.lower().removeprefix("shared_") for each in all_effects(done.body)]
    return " ".join(names), context.shared_bytes, trace


def test_a_barrier_separates_a_write_from_the_accesses_to_its_bytes():
    a, b = alloc(), alloc()
    effects = [a, b, write(a), write(b), read(a), read(b), read(a), write(a)]
    assert run(*effects)[:2] == ("store store barrier load load load barrier store", 4096)


def test_buffers_that_share_memory_conflict():
    a, b = alloc(HALF), alloc(HALF)
    assert run(a, read(a), b, write(b))[:2] == ("load barrier store", HALF)


@pytest.mark.parametrize(
    ("size", "expected"),
    [(2048, ("load store", 4096)), (12 << 10, ("load barrier store", 12 << 10))],
    ids=["plentiful", "at the price of occupancy"],
)
def test_buffers_stay_apart_while_memory_is_plentiful(size, expected):
    a, b = alloc(size), alloc(size)
    assert run(a, read(a), b, write(b))[:2] == expected


def test_buffers_share_memory_across_a_barrier_that_is_there_anyway():
    a, b = alloc(), alloc()
    assert run(a, read(a), do(Op.BARRIER), b, write(b))[:2] == ("load barrier store", 2048)


def test_a_barrier_that_only_the_first_iteration_needs_comes_before_the_loop():
    a = alloc()
    assert (
        run(a, write(a), loop(param("n"), [], lambda _: ([read(a)], [])))[0]
        == "store barrier for load"
    )


@pytest.mark.parametrize(
    "moved",
    [lambda a: a + 64, lambda a: param("n") + a, lambda a: param("n").lt(0).where(a, a + 64)],
    ids=["on the left", "on the right", "selected"],
)
def test_an_address_keeps_its_buffer_through_arithmetic(moved):
    a = alloc()
    assert run(a, write(a), read(moved(a)))[0] == "store barrier load"


def test_an_address_that_a_loop_carries_keeps_its_buffer():
    a = alloc()
    walk = loop(param("n"), [a], lambda _, at: ([write(at), read(at)], [at + 64]))
    names, _, trace = run(a, walk, write(results_of(walk)[0]))
    assert names == "for barrier store barrier load barrier store"
    _, carried = trace.after("allocate_shared").body.effects[1].body.args
    assert str(carried.type) == "i32 #shared[0:2048]"
    assert "#shared" not in format_program(trace.after("insert_barriers"))


def test_a_loop_that_swaps_two_buffers_may_access_either():
    a, b = alloc(), alloc()
    swap = loop(param("n"), [a, b], lambda _, x, y: ([read(x)], [y, x]))
    names, size, trace = run(a, b, write(b), swap)
    assert (names, size) == ("store barrier for load", 4096)
    assert "#shared[0:2048, 2048:4096]" in format_program(trace.after("allocate_shared"))


def test_an_address_that_a_branch_returns_keeps_both_buffers():
    a, b = alloc(), alloc()
    chosen = branch(param("n").lt(0), ([], [a]), ([], [b]))
    assert run(a, b, write(b), chosen, read(*results_of(chosen)))[0] == "store if barrier load"


def test_a_buffer_from_outside_a_loop_is_live_to_its_end():
    a, b = alloc(), alloc()
    assert run(a, loop(param("n"), [], lambda _: ([read(a), b, write(b)], [])))[1] == 4096


def test_a_buffer_that_is_carried_to_the_next_iteration_is_live_throughout_the_loop():
    first, inner, last = alloc(16), alloc(), alloc()
    body = [inner, write(inner), last, write(last)]
    made = loop(param("n"), [first], lambda _, at: ([read(at), *body], [inner]))
    assert run(first, made)[1] == 4096 + 16


def test_a_managed_buffer_orders_its_own_accesses():
    a, b = alloc(HALF), alloc(HALF, managed=True)
    assert run(a, read(a), b, write(b), read(b))[0] == "load barrier store load"


def test_a_proxy_fence_precedes_the_barrier_between_a_store_and_a_wgmma():
    a = alloc()
    started = wgmma(zeros(), a)
    assert (
        run(a, write(a), started, wait(started))[0] == "store proxy_fence barrier wgmma wgmma_wait"
    )
    assert "fence" not in run(a, read(a), do(Op.BARRIER), started, wait(started))[0]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (512, "store store barrier load load"),
        (HALF, "store barrier load barrier store barrier load"),
    ],
)
def test_stores_share_a_barrier_if_there_is_room(size, expected):
    loads, offsets, access = [], thread_id() * 4, SharedAccess((0,))
    for value in (thread_id(), -thread_id()):
        src, arg = (offsets, const(True, u1), value), PureStore(alloc(size).arg, access)
        buffer = UOp(ThreadOp.PURE_SHARED_STORE, INT, src, arg)
        loads.append(UOp(ThreadOp.PURE_SHARED_LOAD, INT, (buffer, offsets), access))
    use = do(ThreadOp.ASSERT, loads[0].lt(loads[1]), const(True, u1), arg="")
    assert run(use)[0] == f"{expected} assert"


def test_too_much_shared_memory_is_an_error_that_lists_the_buffers():
    a, b = alloc(200_000), alloc(100_000)
    with pytest.raises(OutOfResources, match=r"(?s)300000 bytes.*200000 bytes for a test"):
        run(a, b, write(a), write(b))

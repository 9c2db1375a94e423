"""The verifier, on the GPU's levels."""

import pytest

from blockdsl.backends.amd.buffers import AmdOp
from blockdsl.backends.cpu.ops import CPU, CpuOp
from blockdsl.gpu.ir.async_ops import AsyncDot, AsyncOp
from blockdsl.gpu.ir.levels import ALLOCATED_THREAD, ASYNC, THREAD
from blockdsl.gpu.ir.registers import INT, do, shfl_bfly, shuffle_vector, thread_id
from blockdsl.gpu.ir.thread_ops import PrintLines, ThreadOp
from blockdsl.ir.dtypes import fp16, fp32, i32, u1
from blockdsl.ir.ops import Op, Print
from blockdsl.ir.uop import VOID, UOp, const, iota, region, results_of
from blockdsl.ir.verify import BLOCK, InvalidProgram, node_problem, verify
from tests.gpu.thread_uops import alloc, read, wait, wgmma, zeros
from tests.ir.conftest import graph  # noqa: F401
from tests.ir.programs import array, branch, load, loop, param, program


def show(value):
    return do(ThreadOp.PRINT, const(True, u1), value, arg=PrintLines("", False, 0))


def start(acc=None, in_place=False):
    return wgmma(acc or zeros(), UOp(ThreadOp.SHARED_ADDRESS, INT, (), 0), in_place)


def accepted(*effects, level=THREAD):
    verify(program(*effects), level)


def refused(*effects, because="has not been awaited", level=THREAD):
    with pytest.raises(InvalidProgram, match=because):
        accepted(*effects, level=level)


def test_a_wgmma_result_is_read_only_through_a_wait():
    started = start()
    done = wait(started)
    accepted(started, done, show(done + 1))
    refused(started, show(started))
    refused(started, show(started + 1))
    refused(started, show(shuffle_vector(started, [1, 0])))
    refused(started, done, show(started))


def test_a_wait_leaves_the_newest_in_flight():
    first, second = start(), start()
    older, newer = wait(first, 1), wait(second, 1)
    accepted(first, second, older, show(older))
    refused(first, second, newer, show(newer))
    refused(first, older, second, show(older))


def test_only_a_wgmma_in_place_takes_an_accumulator_in_flight():
    first = start()
    accepted(first, start(first, in_place=True))
    refused(first, start(first))


def accumulating(in_flight, in_place=True):
    def iteration(_, acc):
        started = start(acc, in_place)
        done = wait(started, in_flight)
        return [started, done], [done]

    made = loop(param("n"), [zeros()], iteration)
    return made, results_of(made)[0]


def test_a_result_that_a_loop_leaves_in_flight_needs_a_wait_after_it():
    made, total = accumulating(0)
    accepted(made, show(total))
    made, total = accumulating(1)
    done = wait(total)
    accepted(made, done, show(done))
    refused(made, show(total))


def test_the_next_iteration_may_not_read_what_this_one_leaves_in_flight():
    accepted(accumulating(0, in_place=False)[0])
    refused(accumulating(1, in_place=False)[0])


def test_a_wait_in_a_loop_counts_only_if_the_loop_is_sure_to_run():
    started, acc = start(), UOp(Op.ARG, zeros().type)
    done = wait(acc)
    counted = loop(param("n"), [started], lambda _, x: ([own := wait(x)], [own]))
    refused(started, counted, show(results_of(counted)[0]))
    once = UOp(Op.WHILE, VOID, (started, region([acc], [done], [done, const(False, u1)])))
    accepted(started, once, show(results_of(once)[0]))


def test_a_result_must_be_awaited_on_both_sides_of_a_branch():
    started, test = start(), param("n").lt(0)
    left, right = wait(started), wait(started)
    both = branch(test, ([left], [left]), ([right], [right]))
    accepted(started, both, show(results_of(both)[0]))
    one = branch(test, ([left], [left]), ([], [started]))
    refused(started, one, show(results_of(one)[0]))


def test_a_wgmma_on_one_side_of_a_branch_does_not_make_an_earlier_one_older():
    started, test = start(), param("n").lt(0)
    done = wait(started, 1)
    accepted(started, branch(test, ([start()], []), ([start()], [])), done, show(done))
    refused(started, branch(test, ([start()], []), ([], [])), done, show(done))


def test_an_async_dot_is_read_only_through_a_wait():
    a, acc = const(1, fp16, (64, 64)), const(0, fp32, (64, 64))
    dot = UOp(AsyncOp.ASYNC_DOT, acc.type, (a, a, acc), AsyncDot(None))
    done = UOp(AsyncOp.DOT_WAIT, acc.type, (dot,), 0)
    accepted(dot, done, do(Op.PRINT, done, arg=Print("")), level=ASYNC)
    refused(dot, do(Op.PRINT, dot, arg=Print("")), level=ASYNC)


def test_a_wgmma_with_reversed_operands_is_refused():
    accepted(start())
    refused(start().with_src(start().src[::-1]), because="does not fit")


def test_an_mbarrier_wait_with_no_operands_is_refused():
    accepted(do(ThreadOp.MBARRIER_WAIT, const(True, u1), const(8, i32), const(0, i32)))
    refused(do(ThreadOp.MBARRIER_WAIT), because=r"0 sources .* \(predicate mbarrier parity\)")


def test_block_ops_are_refused_at_thread_level():
    for effect in (show(iota(4)), load(array()), do(Op.PRINT, thread_id(), arg=Print(""))):
        refused(effect, because="is no op of the thread level")
    refused(show(const(0, i32, (2, 2))), because="values_are_register_arrays")


def test_each_level_refuses_the_ops_of_the_others():
    for node, levels in (
        (thread_id(), (BLOCK, CPU)),
        (shfl_bfly(thread_id(), 1), (BLOCK, ASYNC, CPU)),
        (alloc(), (BLOCK, THREAD)),
        (UOp(CpuOp.BOX, INT), (BLOCK, ASYNC, THREAD)),
        (UOp(AmdOp.WINDOW, INT), (BLOCK, THREAD, CPU)),
    ):
        assert all("is no op of" in node_problem(node, level) for level in levels)


def test_after_allocation_an_address_must_name_its_buffer():
    refused(read(const(0, i32)), because="addresses_name_their_buffers", level=ALLOCATED_THREAD)

"""What `assign_layouts` writes into the IR, what its verifier refuses, and that lowering obeys."""

import dataclasses

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from benchmarks.workloads import cases
from blockdsl import sim
from blockdsl.backends.nvidia.compile import NVIDIA_PASSES, NvidiaContext
from blockdsl.backends.nvidia.render import render
from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.layout_ops import LayoutOp
from blockdsl.gpu.ir.levels import LAID_OUT
from blockdsl.gpu.layouts.conversion import Conversion
from blockdsl.gpu.layouts.linear import axis_bases
from blockdsl.gpu.layouts.shared import SharedLayout, canonical_layout
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Type, results_of
from blockdsl.ir.verify import InvalidProgram, verify
from blockdsl.passes.dce import remove_dead_code
from blockdsl.passes.driver import Trace, run_passes
from tests.gpu.stages import after

X = np.arange(64 * 64, dtype=np.int32).reshape(64, 64)


@blockdsl.kernel
def square(x, out, FORM: bl.constexpr):
    i = bl.arange(0, 64)
    at = i[:, None] * 64 + i[None, :]
    block = bl.load(x + at)
    if FORM == "transpose":
        block = bl.trans(block)
    elif FORM == "add index":
        block += at
    elif FORM == "gather":
        block = bl.gather(block, block & 63, 0)
    elif FORM == "loop":
        for _ in range(bl.load(x + 3)):
            block = block * 3 + 1
    else:
        block -= bl.sum(block, FORM, keep_dims=True)
    bl.store(out + at, block)


def laid_out(form):
    return after("assign_layouts", square, (X, X.copy(), form), "sm_80")[0]


def matmul(target):
    case = cases.SMALL["matmul-aligned-f16"]()
    constants = [case.meta[name] for name in case.kernel.arg_names[len(case.args) :]]
    return after("share_staging", case.kernel, (*case.args, *constants), target, num_stages=3)


def nodes(program, *ops):
    return [node for node in toposort([program.body]) if node.op in ops]


def changed(program, op, change):
    """Return the program with `change` applied to each node of that op."""
    with program.graph.active():
        body = transform(program.body, lambda old, new: change(new) if old.op is op else None)
    return program.with_body(body)


def test_a_transpose_is_one_conversion_through_swizzled_shared_memory():
    program = laid_out("transpose")
    [convert] = nodes(program, LayoutOp.CONVERT_LAYOUT)
    [load], [store] = nodes(program, LayoutOp.LOAD), nodes(program, LayoutOp.STORE)
    for access in (load, store):  # Both are coalesced: 16 bytes a thread, and lanes side by side.
        assert (access.arg.values.registers[:2], access.arg.values.lanes[:2]) == ((1, 2), (4, 8))
    shared = convert.arg.staging.shared
    assert shared != SharedLayout.plain(shared.order, 4)


def test_index_arithmetic_is_rematerialized_and_never_converted():
    program = laid_out("add index")
    assert not nodes(program, LayoutOp.CONVERT_LAYOUT)
    assert len({iota.type.layout for iota in nodes(program, Op.IOTA)}) > 2


def test_a_loop_carries_the_layout_of_a_load():
    program = laid_out("loop")
    [loop], [store] = nodes(program, Op.FOR), nodes(program, LayoutOp.STORE)
    assert loop.body.args[1].type.layout == store.arg.values
    assert not nodes(program, LayoutOp.CONVERT_LAYOUT)


def test_only_a_reduction_across_warps_has_an_exchange():
    [down], [along] = (nodes(laid_out(axis), Op.REDUCE) for axis in (0, 1))
    assert along.arg.exchange is None
    assert [each.via for each in down.arg.exchange.gather] == ["shared memory"]
    assert set(down.arg.exchange.layout.warps).isdisjoint(axis_bases((64, 64), 0))


def test_the_results_of_a_laid_out_reduction_are_the_nodes_that_the_program_uses():
    program = laid_out(0)
    [reduce] = nodes(program, Op.REDUCE)
    with program.graph.active():
        assert list(results_of(reduce)) == nodes(program, Op.RESULT)


def test_a_gather_across_warps_goes_through_shared_memory():
    [gather] = nodes(laid_out("gather"), LayoutOp.GATHER)
    assert gather.arg.staging.shared.size == X.nbytes


def test_a_pipelined_dot_loads_its_operands_with_no_bank_conflict():
    program, context = matmul("sm_80")
    [dot] = nodes(program, LayoutOp.DOT)
    for load in dot.operands("a", "b"):
        [slot] = load.src
        assert (load.op, slot.op) == (LayoutOp.LOCAL_LOAD, LayoutOp.MEMDESC_INDEX)
        assert load.arg.matrix and load.arg.conflicts(slot.type.layout, context.chip) == 1


def test_a_wgmma_reads_its_operands_in_shared_memory():
    program, _ = matmul("sm_90a")
    [dot] = nodes(program, LayoutOp.ASYNC_DOT)
    for slot in dot.operands("a", "b"):
        assert slot.operand("buffer").op is AsyncOp.MULTIBUFFER
        assert slot.type.layout == canonical_layout(slot.type, 1)
    assert not nodes(program, LayoutOp.LOCAL_LOAD)


def swap_lanes(node):
    layout = node.type.layout
    return node.replace(type=node.type._replace(layout=layout._replace(lanes=layout.lanes[::-1])))


MISTAKES = {
    "no conversion": ("transpose", LayoutOp.CONVERT_LAYOUT, lambda node: node.src[0]),
    "a conversion that cannot reach": (
        "transpose",
        LayoutOp.CONVERT_LAYOUT,
        lambda node: node.replace(arg=Conversion("shuffles")),
    ),
    "operands in two layouts": ("add index", Op.IOTA, swap_lanes),
    "no layout": ("add index", Op.IOTA, lambda node: node.replace(type=Type(*node.type[:2]))),
    "no exchange": (0, Op.REDUCE, lambda node: node.replace(arg=node.arg._replace(exchange=None))),
    "a gather by shuffles from other warps": (
        "gather",
        LayoutOp.GATHER,
        lambda node: node.replace(arg=dataclasses.replace(node.arg, staging=None)),
    ),
    "a block op": ("gather", LayoutOp.GATHER, lambda node: node.replace(op=Op.GATHER)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_verifier_refuses(mistake):
    form, op, change = MISTAKES[mistake]
    with pytest.raises(InvalidProgram):
        verify(changed(laid_out(form), op, change), LAID_OUT)


def test_lowering_obeys_a_swizzle_that_a_later_pass_has_changed():
    program, context = after("assign_layouts", square, (X, X.copy(), "transpose"), "sm_80")
    rest = NVIDIA_PASSES[[step.name for step in NVIDIA_PASSES].index("lower_to_threads") :]

    def unswizzled(convert):
        staging = convert.arg.staging
        plain = staging._replace(shared=SharedLayout.plain(staging.shared.order, 4))
        return convert.replace(arg=dataclasses.replace(convert.arg, staging=plain))

    def bank_conflicts(program):
        own, out = NvidiaContext(context.chip, context.options), np.zeros_like(X)
        ptx = render(run_passes(program, rest, own, Trace(verify=True)), own.chip, own.options, 0)
        run = sim.run_ptx(ptx, [X, out], grid=1, threads=128, shared_bytes=own.shared_bytes)
        np.testing.assert_array_equal(out, X.T)
        return run.total.bank_conflicts

    assert bank_conflicts(program) == 0
    assert bank_conflicts(changed(program, LayoutOp.CONVERT_LAYOUT, unswizzled)) > 0


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_the_dump_is_the_same_for_a_kernel_from_the_disk_cache(target, tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("BLOCKDSL_VERIFY", raising=False)
    fresh, cached = (
        blockdsl.kernel(square.fn).compile(X, X.copy(), "transpose", target=target) for _ in "12"
    )
    assert "assign_layouts" in dict(fresh.stages) and "assign_layouts" not in dict(cached.stages)
    text = cached.asm["uops_layouts"]
    assert text == fresh.asm["uops_layouts"]
    assert text.startswith("#L0 = registers<register=[")
    assert text.count("convert_layout[via shared memory") == 1


@pytest.mark.parametrize("form", ["loop", 0])
def test_a_general_pass_keeps_the_layouts(form):
    program = laid_out(form)
    with program.graph.active():
        verify(remove_dead_code(program), LAID_OUT)

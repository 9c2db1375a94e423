"""The CPU's passes, each by the UOps that it leaves."""

import ast
import dataclasses
from pathlib import Path

import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends import cpu
from blockdsl.backends.cpu.ops import CPU, LEGAL_CPU, CpuOp
from blockdsl.backends.cpu.passes.grid_order import fastest_axis
from blockdsl.backends.cpu.target import CPUS, describe
from blockdsl.ir.dtypes import fp16, fp32, i16, i32, u8
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import const
from blockdsl.ir.verify import BLOCK, node_problem
from tests.backends.cpu.stages import after, arrays, nodes


def constants(scalars):
    """Return the value of each constant, and None for any other scalar."""
    return [scalar.arg if scalar.op is Op.CONST else None for scalar in scalars]


@blockdsl.kernel
def tile(x, out, pitch, rows):
    row, col = bl.arange(0, 8)[:, None], bl.arange(0, 32)[None, :]
    bl.store(out + row + col * 8, bl.load(x + row * pitch + col, row < rows))


def test_pointers_become_strides_and_a_mask_becomes_a_box():
    (load,) = nodes(after("lower_accesses", tile, *arrays(2), 100, 5), Op.LOAD)
    pointer, mask, _ = load.src
    assert pointer.op is CpuOp.STRIDED and constants(pointer.src[1:]) == [None, 1]
    assert mask.op is CpuOp.BOX and constants(mask.src) == [0, None, 0, 32]


def test_an_access_is_transposed_so_that_its_contiguous_axis_is_last():
    (store,) = nodes(after("lower_accesses", tile, *arrays(2), 100, 5), Op.STORE)
    pointer, _, value = store.src
    assert pointer.shape == (32, 8) and constants(pointer.src[1:]) == [8, 1]
    assert value.op is Op.PERMUTE


@blockdsl.kernel
def gather(x, index, out):
    i = bl.arange(0, 64)
    bl.store(out + i, bl.load(x + bl.load(index + i)))


def test_a_strided_access_has_a_scalar_bounds_check_and_a_gather_checks_each_lane():
    body = after("lower_accesses", gather, *arrays(3, "int32")).body
    assert [e.op for e in body.effects] == [Op.IF, Op.LOAD, CpuOp.FAULT, Op.LOAD, Op.IF, Op.STORE]
    check, _, each_lane, *_ = body.effects
    assert not any(node.shape for node in toposort(check.src[:1]))
    assert check.regions[0].effects[0].arg.positions == (1,) and each_lane.arg.positions == (0,)


def test_no_bounds_check_is_added_if_they_are_off():
    program = after("lower_accesses", gather, *arrays(3, "int32"), bounds_check=False)
    assert [effect.op for effect in program.body.effects] == [Op.LOAD, Op.LOAD, Op.STORE]


@blockdsl.kernel
def add_rows(x, order, out, n, INDIRECT: bl.constexpr):
    i = bl.arange(0, 64)
    total = bl.zeros((64,), bl.float32)
    for row in range(n):
        total += bl.load(x + (bl.load(order + row) if INDIRECT else row) * 64 + i)
    bl.store(out + i, total)


def test_a_loop_prefetches_a_block_some_iterations_ahead():
    x, out = arrays(2)
    (loop,) = nodes(
        after("add_prefetches", add_rows, x, *arrays(1, "int32"), out, 9, False), Op.FOR
    )
    hint, load = loop.body.effects[0], loop.body.effects[-1]
    assert (hint.op, load.op) == (CpuOp.PREFETCH, Op.LOAD)
    ahead, now = hint.src[0], load.src[0]
    assert ahead.type == now.type and ahead.src[1:] == now.src[1:]
    counter = loop.body.args[0]
    users = [node for node in toposort([ahead]) if counter in node.src]
    assert [(node.op, constants(node.src)) for node in users] == [(Op.ADD, [None, 4096 // 256])]


def test_an_address_that_the_loop_loads_is_loaded_early_if_it_is_in_bounds():
    x, out = arrays(2)
    (loop,) = nodes(after("add_prefetches", add_rows, x, *arrays(1, "int32"), out, 9, True), Op.FOR)
    early, hint, *_ = loop.body.effects
    assert (early.op, hint.op) == (Op.LOAD, CpuOp.PREFETCH) and early in toposort([hint])
    assert CpuOp.EXTENT in {node.op for node in toposort([early.operand("mask")])}


@blockdsl.kernel
def laplacian(x, out, n):
    at = bl.arange(0, 16)[:, None] * (n + 2) + bl.program_id(0) * 64 + bl.arange(0, 64)[None, :]
    near = bl.load(x + at - 1) + bl.load(x + at + n + 2) + bl.load(x + at - n - 2)
    bl.store(out + at, near + bl.load(x + at + 32 * (n + 2)))


def test_blocks_that_mostly_overlap_share_one_prefetch():
    assert len(nodes(after("add_prefetches", laplacian, *arrays(2), 100), CpuOp.PREFETCH)) == 2


@blockdsl.kernel
def pieces(x, ROW_AXIS: bl.constexpr):
    at = bl.program_id(ROW_AXIS) * 4096 + bl.program_id(1 - ROW_AXIS) * 64
    bl.store(x + at + bl.arange(0, 64), 1.0)


@pytest.mark.parametrize("row_axis", [0, 1])
def test_the_fastest_grid_axis_is_the_one_along_a_row(row_axis):
    assert fastest_axis(after("lower_accesses", pieces, *arrays(1), row_axis)) == 1 - row_axis


@blockdsl.kernel
def matmul(a, b, out, M: bl.constexpr):
    m, k, n = bl.arange(0, M)[:, None], bl.arange(0, 32), bl.arange(0, 64)[None, :]
    left, right = bl.load(a + m * 32 + k[None, :]), bl.load(b + k[:, None] * 64 + n)
    bl.store(out + m * 64 + n, bl.dot(left, right))


@pytest.mark.parametrize("name, shape", [("avx2", (1, 4, 32, 16)), ("avx512", (32, 64))])
def test_the_right_operand_of_a_dot_is_packed_into_panels_as_wide_as_the_tile(name, shape):
    program = after("lower_dots", matmul, *arrays(3, "float16"), 16, cpu=CPUS[name])
    (node,) = nodes(program, CpuOp.MATMUL)
    assert not nodes(program, Op.DOT)
    assert node.operand("b").shape == shape and {x.dtype for x in node.operands("a", "b")} == {fp32}


@pytest.mark.parametrize("feature, left, words", [("+avx2", i16, 16), ("+avxvnni", u8, 8)])
def test_an_integer_dot_packs_several_values_of_k_into_each_word(feature, left, words):
    machine = CPUS["avx2"].machine
    chosen = describe(machine._replace(features=f"{machine.features},{feature}"))
    program = after("lower_dots", matmul, *arrays(2, "int8"), *arrays(1, "int32"), 16, cpu=chosen)
    *excess, node = nodes(program, CpuOp.MATMUL)
    assert len(excess) == (left is u8)  # what making `a` unsigned has added
    a, b = node.operands("a", "b")
    assert node.arg.instruction is chosen.dots[0]
    assert (a.dtype, b.dtype, b.shape[-2]) == (left, i32, words)


@blockdsl.kernel
def exponential(x):
    i = bl.arange(0, 64)
    v = bl.load(x + i)
    bl.store(x + i, bl.cumsum(bl.exp((v * v).to(bl.float32)), 0, reverse=True))


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_legalize_expands_math_widens_fp16_and_turns_scans_forward(name):
    program = after("legalize", exponential, *arrays(1, "float16"), cpu=CPUS[name])
    assert not nodes(program, Op.MATH) and not nodes(program, Op.EXP2)
    assert len(nodes(program, CpuOp.LDEXP)) == (name == "avx512")
    assert fp16 not in {node.dtype for node in nodes(program, Op.MUL)}
    (scan,) = nodes(program, Op.SCAN)
    assert not scan.arg.reverse and len(nodes(program, Op.FLIP)) == 2


def test_a_processor_without_fp16_conversions_gets_them_in_integer_arithmetic():
    def fp16_casts(chosen):
        program = after("legalize", exponential, *arrays(1, "float16"), cpu=chosen)
        return [x for x in nodes(program, Op.CAST) if fp16 in (x.dtype, x.src[0].dtype)]

    assert fp16_casts(CPUS["avx2"])
    assert not fp16_casts(dataclasses.replace(CPUS["avx2"], fp16_casts=False))


@pytest.mark.parametrize(
    "kernel, args, before, op",
    [
        (matmul, [*arrays(3), 16], "add_prefetches", CpuOp.PARTIAL_DOT),
        (exponential, arrays(1, "float16"), "lower_dots", Op.MATH),
        (exponential, arrays(1, "float16"), "lower_dots", Op.MUL),  # of fp16
        (exponential, arrays(1, "float16"), "lower_dots", Op.SCAN),  # in reverse
    ],
)
def test_the_verifier_refuses_what_legalize_must_remove(kernel, args, before, op):
    (node,) = nodes(after(before, kernel, *args), op)
    assert node_problem(node, CPU) is None
    assert "legal CPU level" in node_problem(node, LEGAL_CPU)


@pytest.mark.parametrize("op", [CpuOp.STRIDED, CpuOp.BOX, CpuOp.FAULT])
def test_the_verifier_refuses_a_cpu_op_at_block_level_or_with_a_wrong_operand(op):
    program = after("lower_accesses", tile, *arrays(2), 100, 5)
    node = nodes(program, op)[0]
    assert "no op of the block level" in node_problem(node, BLOCK)
    with program.graph.active():
        wrong = node.with_src((*node.src[:-1], const(0, fp32)))
    assert "does not fit its operands" in node_problem(wrong, CPU)


def test_each_folder_imports_only_the_folders_before_it():
    folders = ["runtime", "passes", "fusion", "codegen"]
    for position, folder in enumerate(folders):
        later = tuple(f"{cpu.__name__}.{name}" for name in [*folders[position + 1 :], "compile"])
        for path in Path(cpu.__file__).with_name(folder).glob("*.py"):
            imports = [
                x for x in ast.walk(ast.parse(path.read_text())) if type(x) is ast.ImportFrom
            ]
            names = [f"{x.module}.{alias.name}" for x in imports for alias in x.names]
            assert not [name for name in names if name.startswith(later)], path

"""The UOps that the GPU back ends' own rewrites make."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.amd.buffers import AmdOp
from blockdsl.backends.nvidia import CHIPS
from blockdsl.backends.nvidia.legalize import rules_for
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.math import gpu_math_rules
from blockdsl.ir.dtypes import bf16, fp32, fp64, i32
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import rewrite
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Graph
from tests.gpu.stages import after, effects
from tests.ir.programs import param


def ops(value):
    return {node.op for node in toposort([value])}


def test_a_math_function_stays_only_for_the_dtype_that_has_an_instruction():
    rules = gpu_math_rules({("exp2", fp32)}, lacking={fp64: [Op.EXP2]})
    with Graph().active():
        single, double = (param("x", dtype).alu(Op.MATH, arg="exp2") for dtype in (fp32, fp64))
        assert rewrite(single, rules) is single
        assert not ops(rewrite(double, rules)) & {Op.MATH, Op.EXP2}


@pytest.mark.parametrize("target, dtype", [("sm_75", fp32), ("sm_80", bf16)])
def test_bf16_is_multiplied_in_fp32_on_a_chip_that_lacks_it(target, dtype):
    with Graph().active():
        x = param("x", bf16)
        nodes = toposort([rewrite(x * x, rules_for(CHIPS[target]))])
    assert [node.dtype for node in nodes if node.op is Op.MUL] == [dtype]


@pytest.mark.parametrize("divisor, divides", [(8, False), (6, True)])
def test_ptx_shifts_to_divide_by_a_power_of_two(divisor, divides):
    with Graph().active():
        legal = rewrite(param("x", i32) // divisor, rules_for(CHIPS["sm_80"]))
    assert (Op.IDIV in ops(legal)) == divides


@blockdsl.kernel
def scale(x, factor):
    at = x + bl.arange(0, 256)
    bl.store(at, bl.load(at, volatile=True) * bl.load(factor))


def test_amd_uses_no_buffer_instruction_for_a_volatile_or_uniform_access():
    arrays = np.zeros(256, np.float32), np.zeros(1, np.float32)
    program, _ = after("use_buffers", scale, arrays, "gfx942")
    accesses = effects(program.body, ThreadOp.LOAD, ThreadOp.STORE)
    assert [access.src[0].op is AmdOp.WINDOW for access in accesses] == [False, False, True]

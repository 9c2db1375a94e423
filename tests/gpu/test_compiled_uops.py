"""What holds of the UOps after every pass, for a kernel that uses most of a chip's features."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.options import Options
from blockdsl.backends.target import target_named
from blockdsl.ir.dtypes import PointerType, fp64
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Type, UOp
from blockdsl.passes.driver import Trace

TARGETS = ["sm_80", "sm_90a", "gfx942", "cpu"]


@blockdsl.kernel
def gemm(a, b, out, count):
    i = bl.arange(0, 64)
    at = i[:, None] * 64 + i
    acc = bl.zeros((64, 64), bl.float32)
    for k in range(count):
        left, right = bl.load(a + k * 4096 + at), bl.load(b + k * 4096 + at)
        acc = bl.dot(left, right, acc)
    bl.store(out + at, acc)
    bl.atomic_add(out + 4096 + i, bl.max(acc, 1), mask=i < count)


def stages(target):
    halves, singles = np.zeros(1 << 14, np.float16), np.zeros(1 << 14, np.float32)
    program = gemm.compile(halves, halves.copy(), singles, 7, target=target).program
    target_named(target).compile(program, Options(), trace := Trace(verify=True))
    return [stage.program for stage in trace.stages]


@pytest.mark.parametrize("target", TARGETS)
def test_a_pipelined_dot_keeps_its_source_line(target):
    programs = stages(target)
    [line] = {node.loc.line for node in toposort([programs[0].body]) if node.op is Op.DOT}
    for program in programs:
        dots = [x for x in toposort([program.body]) if {"a", "b", "acc"} <= x.op.positions.keys()]
        assert {dot.loc.line for dot in dots} == {line}


@pytest.mark.parametrize("target", TARGETS)
def test_each_type_rule_looks_at_every_operand(target):
    programs = stages(target)
    nodes = {node.op: node for program in programs for node in toposort([program.body])}
    assert len(nodes) > 20
    with programs[0].graph.active():
        misfit = UOp(Op.ARG, Type(PointerType(fp64), (2, 2, 2, 2, 2)))
        for op, node in nodes.items():
            for at in range(len(node.src) * (op is not Op.REGION)):
                src = (*node.src[:at], misfit, *node.src[at + 1 :])
                assert not op.declaration.rule(node.with_src(src), *op.bind(src)), (op, at)

"""The machine code that `ptxas` makes of a pipelined loop keeps the overlap that was scheduled."""

import re

import numpy as np
import pytest

from benchmarks.machine_code import disassemble
from benchmarks.workloads import kernels
from tests.gpu.test_pipeline_passes import ARGS, gradient


def loop_of(kernel):
    """The text of the shortest loop that has a wgmma."""
    code = disassemble(kernel.asm["cubin"])
    loops = re.findall(r"(?s)(?=\n(\.L_x_\d+):(.*?)BRA[^\n]*\(\1\))", code)
    return min((body for _, body in loops if "HGMMA" in body and "EXIT" not in body), key=len)


def test_attention_has_its_softmax_between_its_waits_and_copies_no_accumulator():
    x = [np.zeros(16, np.float16) for _ in range(4)]
    built = kernels.attention.compile(
        *x, 512, 0.5, 128, 128, 128, False, target="sm_90a", num_warps=8
    )
    before, between, after = re.split(r"WARPGROUP\.DEPBAR", loop := loop_of(built))
    assert before.count("HGMMA") == 16 and between.count("MUFU.EX2") >= 64
    assert "MUFU" not in after and len(re.findall(r"\b(IMAD\.)?MOV\b", loop)) < 24


@pytest.mark.parametrize("stages", [2, 3])
def test_four_products_are_not_serialised(stages):
    loop = loop_of(gradient.compile(*ARGS, target="sm_90a", num_stages=stages))
    assert loop.count("HGMMA") == 16 and loop.count("WARPGROUP.DEPBAR") <= 4

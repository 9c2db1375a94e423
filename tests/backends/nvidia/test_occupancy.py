"""`.minnctapersm` is given where a kernel's registers leave no doubt of how many programs fit."""

import re

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl


@blockdsl.kernel
def gate_gradients(x, SIZE: bl.constexpr):
    at = x + bl.arange(0, SIZE)
    a, b, c = bl.load(at), bl.load(at + SIZE), bl.load(at + 2 * SIZE)
    gate = bl.sigmoid(a.to(bl.float32))
    bl.store(at, c * gate)
    bl.store(at + SIZE, c * b * gate * (1 - gate))


def compiled(size, **options):
    return gate_gradients.compile(np.zeros(3 * size, np.float16), size, target="sm_80", **options)


@pytest.mark.parametrize(
    "size, options, programs",
    [
        (16384, {"num_warps": 16}, [2]),  # 48 registers are loaded, so 64 do.
        (8192, {"num_warps": 16}, []),  # Enough threads run however `ptxas` chooses.
        (8192, {"num_warps": 1}, [8]),  # It needs all the registers that a thread can have.
        (16384, {"num_warps": 16, "maxnreg": 128}, []),
    ],
)
def test_the_programs_that_must_fit(size, options, programs):
    found = re.findall(r"\.minnctapersm (\d+)", compiled(size, **options).asm["ptx"])
    assert list(map(int, found)) == programs

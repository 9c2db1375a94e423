"""The one registry of targets, and compiling from a signature."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import blockdsl
from blockdsl.backends.base import HOST
from blockdsl.backends.options import Options
from blockdsl.backends.target import CPU, target_named
from blockdsl.ir.dtypes import PointerType, i32
from blockdsl.ir.ops import Access, Op
from blockdsl.ir.uop import VOID, Graph, Program, UOp, iota, region
from blockdsl.passes.driver import Trace
from blockdsl.runtime.arrays import to_buffer
from blockdsl.runtime.signature import Signature, declared_slot

PACKAGE = Path(blockdsl.__file__).parent
GEMM = """
import numpy as np, blockdsl
a = np.arange(64 * 64).reshape(64, 64).astype("f2") % 3
with blockdsl.use_backend("sim:{name}"):
    np.testing.assert_array_equal(blockdsl.ops.gemm(a, a), a @ a)
assert "{name}" in blockdsl.ops.tiles("{name}")[0].chips
"""


@pytest.mark.parametrize(
    ("vendor", "model", "name"), [("nvidia", "sm_86", "sm_87"), ("amd", "gfx1100", "gfx1102")]
)
def test_a_chip_added_in_one_file_runs_gemm(vendor, model, name, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "blockdsl")
    with open(tmp_path / "blockdsl/backends" / vendor / "chips.py", "a") as chips:
        chips.write(f'CHIPS["{name}"] = dataclasses.replace(CHIPS["{model}"], name="{name}")\n')
    subprocess.run([sys.executable, "-c", GEMM.format(name=name)], cwd=tmp_path, check=True)


def test_no_shared_code_tests_a_targets_name():
    naming = re.compile(r'(startswith\(\(?|[=!]= | in \()"(sm_|gfx)|target [=!]= "')
    found = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if naming.search(path.read_text("utf-8")) and "sim" not in path.relative_to(PACKAGE).parts
    }
    assert found == {"language/target_info.py"}  # Triton's `is_hip_cdna3` and its like


@pytest.mark.parametrize("target", [CPU, target_named("sm_80"), target_named("gfx942")], ids=str)
def test_a_program_compiles_with_no_source_and_no_arrays(target):
    declared = {"out": declared_slot(PointerType(i32), True), "n": declared_slot(i32, False)}
    signature = Signature.declare(declared)
    with Graph().active() as graph:
        out, n = params = signature.params()
        store = UOp(Op.STORE, VOID, (out.index(iota(8)), iota(8).lt(n), iota(8) * 3), Access())
        program = Program("triple", params, region((), [store]), graph)
    compiled = blockdsl.CompiledKernel(program, signature, target, Options(), Trace(verify=True))
    x = np.zeros(8, np.int32)
    if target.is_gpu:
        compiled.binary.simulate((1, 1, 1), [to_buffer(x), 5])
    else:
        compiled.binary.launch((1, 1, 1), [to_buffer(x), 5], HOST)
    assert x.tolist() == [0, 3, 6, 9, 12, 0, 0, 0] and compiled.written == {"out"}

"""`blockdsl compile` writes the binaries that need a vendor's tools."""

import json
import struct
import sys

import pytest

from benchmarks.workloads import kernels
from blockdsl.tools.cli import main

EM_CUDA, EM_AMDGPU = 190, 224


@pytest.mark.parametrize(
    ("emit", "target", "machine"), [("cubin", "sm_80", EM_CUDA), ("hsaco", "gfx942", EM_AMDGPU)]
)
def test_a_binary_holds_the_entry_that_is_named(emit, target, machine, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    output, signature = tmp_path / f"add.{emit}", "*fp16:16, *fp16:16, *fp16:16, i32:16, 1024"
    options = ["--signature", signature, "--target", target, "--emit", emit, "-o", str(output)]
    main(["compile", kernels.__file__, "add", *options])
    code, facts = output.read_bytes(), json.loads((tmp_path / f"add.{emit}.json").read_text())
    assert code[:4] == b"\x7fELF" and struct.unpack_from("<H", code, 18) == (machine,)
    assert f"{facts['entry']}\0".encode() in code
    assert [each["type"] for each in facts["parameters"]] == ["*fp16"] * 3 + ["i32"]

"""The `blockdsl` command."""

import json
import sys

import numpy as np
import pytest

from blockdsl import sim
from blockdsl.runtime import cache
from blockdsl.tools.cli import main

SOURCE = """
import blockdsl
import blockdsl.language as bl

@blockdsl.autotune([blockdsl.Config({"BLOCK": 64})], key=[])
@blockdsl.kernel
def scale(x, out, n, factor, BLOCK: bl.constexpr, MODE: bl.constexpr = "a,b"):
    bl.static_assert(MODE == "a,b")
    i = bl.program_id(0) * BLOCK + bl.arange(0, BLOCK)
    bl.store(out + i, bl.load(x + i, mask=i < n) * factor, mask=i < n)
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "größe k.py").write_text(SOURCE)

    def build(signature, *more, name="scale", target="sm_80"):
        main(["compile", "größe k.py", name, "--signature", signature, "--target", target, *more])

    return build


def test_the_code_and_its_metadata_are_enough_to_launch_it(build, tmp_path):
    build("*fp32, *fp16, i64, fp32, 256, 'a,b'", "--num-warps", "2", "-o", "scale.ptx")
    facts = json.loads((tmp_path / "scale.ptx.json").read_text())
    assert [each["type"] for each in facts["parameters"]] == ["*fp32", "*fp16", "i64", "fp32"]
    assert facts["threads"] == 64
    x, out = np.arange(302, dtype=np.float32)[1:], np.zeros(302, np.float16)[1:]
    shape = {key: facts[key] for key in ("entry", "threads", "shared_bytes")}
    sim.run_ptx((tmp_path / "scale.ptx").read_text(), [x, out, 301, 0.5], grid=2, **shape)
    np.testing.assert_array_equal(out, x / 2)


def test_hints_widen_the_accesses(build, capsys):
    build("*fp32, *fp32, i32, fp32, 1024")
    assert "ld.global.v4" not in capsys.readouterr().out
    build("*fp32:16, *fp32:16, i32:16, fp32, 1024")
    printed = capsys.readouterr()
    assert "ld.global.v4" in printed.out
    assert [each["multiple_of"] for each in json.loads(printed.err)["parameters"]] == [16] * 3 + [1]


@pytest.mark.parametrize(("target", "sign"), [("cpu", "define"), ("gfx942", "amdgpu_kernel")])
def test_other_targets_give_llvm_ir(build, capsys, target, sign):
    build("*bf16, *fp32, i32, fp32, 128", target=target)
    assert sign in capsys.readouterr().out


@pytest.mark.parametrize(
    ("args", "options", "complaint"),
    [
        (["*fp32"], {"name": "scales"}, "no kernel `scales`; it has: scale"),
        (["*fp32, *fp32, i32"], {}, "`factor` is missing"),
        (["*fp32, *fp32, i32, fp32, 8, 'a,b', 1"], {}, "has 7 items"),
        (["*fp33"], {}, r"`x` cannot be '\*fp33'.*did you mean"),
        (["*fp32:8"], {}, "the only hint is ':16'"),
        (["*fp32, *fp32, i32, fp32, 100"], {}, "größe k.py:9: .*power of two"),
        (["*fp32, *fp32, i32, fp32, 8", "--emit", "hsaco"], {}, "sm_80 has no 'hsaco'"),
        (["*fp32, *fp32, i32, fp32, 8", "--emit", "object"], {"target": "cpu"}, "--output"),
        (["*fp32, *fp32, i32, fp32, 8", "-o", "größe k.py"], {}, "overwrite the source"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(build, tmp_path, args, options, complaint):
    with pytest.raises(SystemExit, match=complaint):
        build(*args, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == [SOURCE]


def test_the_cache_is_shown_and_cleared_of_its_own_files_only(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BLOCKDSL_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").write_text("mine")
    cache.store("a", 1)
    cache.store("b", 2)
    main(["cache"])
    assert "holds 2 entries" in capsys.readouterr().out
    main(["cache", "clear"])
    assert cache.load("a") is None
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["notes.txt"]


def test_info(capsys):
    main(["info"])
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("NVIDIA GPUs", "gfx1201", "hsaco linker", "llvmlite"))

"""The benchmarks run, check what they time, and read machine code rightly. No speed is asserted."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import cpu, machine_code, ops, overhead, report, static, timing
from benchmarks.__main__ import main
from benchmarks.workloads import cases, extra_cases

SMALL = {name: cases.SMALL[name] for name in cases.CPU} | extra_cases.SMALL
GPU_SUITE_ON_THE_HOST = """
import importlib
jit = importlib.import_module("triton.runtime.jit")
spell = jit._normalize_ty  # the interpreter knows `constexpr` only by the name `tl.constexpr`
jit._normalize_ty = lambda name: "constexpr" if name == "bl.constexpr" else spell(name)
from benchmarks import gpu, report
from benchmarks.workloads import cases
most = gpu.measure_ceilings("cpu", side=32)
timings = [gpu.measure(name, cases.SMALL[name](), "cpu", most) for name in ("add", "scatter_add")]
report.print_timings(timings, rival="Triton")
"""
SASS = """
        /*0000*/                   LDG.E.128 R4, [R2.64] ;
        /*0010*/                   LDG.E R8, [R2.64] ;
.L_x_0:
        /*0020*/              @!P0 BRA `(.L_x_2) ;
.L_x_1:
        /*0030*/                   HMMA.16816.F32 R4, R8, R12, R4 ;
        /*0040*/                   NOP;
        /*0050*/               @P1 BRA `(.L_x_0) ;
        /*0060*/                   STG.E.U16 [R2.64], R4 ;
        /*0070*/                   EXIT ;
.L_x_2:
        /*0080*/                   BRA `(.L_x_1);
"""


@pytest.mark.parametrize("name", SMALL)
def test_every_contender_computes_the_workload(name):
    assert {"blockdsl", "PyTorch"} <= set(cpu.contenders(SMALL[name](), with_compile=False))


def test_a_wrong_result_is_not_timed():
    case = cases.SMALL["add"]()
    with pytest.raises(AssertionError, match="blockdsl gave a wrong result for add"):
        cpu.contenders(dataclasses.replace(case, grid=(case.grid[0] - 1,)), with_compile=False)


def test_the_cpu_suite_prints_a_table_and_restores_the_affinity(monkeypatch, capsys):
    monkeypatch.setattr(cases, "CPU", cases.SMALL)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(cpu, "keep_freed_memory", lambda: None)
    allowed = os.sched_getaffinity(0)
    main(["cpu", "softmax", "matmul", "--no-compile", "--rounds", "1"])
    printed = capsys.readouterr().out
    assert "GB/s" in printed and "GFLOP/s" in printed and "geometric mean" in printed
    assert os.sched_getaffinity(0) == allowed


def test_ratios_are_against_each_rows_fastest_peer(capsys):
    work = report.Work(2e9, 4e9, "B")
    report.print_timings(
        [
            report.Timing("a", {"blockdsl": 1, "x": 8, "y": 9}, work),
            report.Timing("b", {"blockdsl": 2, "x": 3, "y": 1}, work),
        ]
    )
    printed = capsys.readouterr().out
    assert "geometric mean 2.00, lowest 0.50 (b)" in printed and "25%" in printed


def test_the_gpu_suite_with_tritons_interpreter_in_place_of_a_gpu():
    printed = subprocess.check_output(
        [sys.executable, "-c", GPU_SUITE_ON_THE_HOST],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        text=True,
    )
    assert "Speed against Triton" in printed


def test_the_ops_suite_goes_on_past_a_wrong_case_and_then_fails(monkeypatch, capsys):
    def group(setting):
        right = next(ops.gemms(setting, fused=False))
        yield right._replace(name="wrong", ours=lambda: -right.theirs())
        yield right

    monkeypatch.setattr(ops, "GROUPS", {"gemm": group})
    monkeypatch.setattr(ops, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(timing, "race", timing.race_on_gpu)  # which times the host by the clock
    with pytest.raises(SystemExit, match="in no figure above: gemm of wrong$"):
        main(["ops", "--device", "cpu", "--rounds", "1"])
    printed = capsys.readouterr().out
    assert "256 x 256 x 256" in printed and "wrong" not in printed


def test_a_listing_is_read_along_its_control_flow():
    assert machine_code.read(SASS, machine_code.SASS) == (8, 4, 16, 2, "HMMA.16816.F32", "")


@pytest.mark.parametrize("target", ["sm_80", "gfx1100"])
def test_static_figures_and_losses(target, tmp_path, monkeypatch):
    monkeypatch.setattr(static, "FOLDER", tmp_path)
    we, they = static.ours("add", target), static.tritons("add", target)
    assert we.load_bytes == they.load_bytes == they.store_bytes == we.sectors == 16
    assert static.losses(we, they) == []
    worse = we._replace(load_bytes=8, spill_bytes=4)
    assert static.losses(worse, they) == ["spills more", "has narrower loads"]
    monkeypatch.delattr(static, "build_with_triton")
    assert static.tritons("add", target) == they


def test_overhead_rows():
    rows = [*overhead.launch(1), *overhead.block_size(1)]
    assert [float(row["ratio"]) > 0 for row in rows] == [True] * 5


def test_an_unknown_name_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        main(["static", "mattmul"])
    assert "mattmul: choose from add," in capsys.readouterr().err

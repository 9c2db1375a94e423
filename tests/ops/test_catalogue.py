"""The tile catalogue, the heuristic and autotuning."""

import importlib
import itertools
import pickle

import numpy as np
import pytest

import blockdsl
from blockdsl import ops
from blockdsl.backends.target import target_named, target_names
from blockdsl.ops import heuristic, mainloop, plans, schedule
from blockdsl.ops.heuristic import Shape
from blockdsl.runtime.autotune import Autotuner
from tests.ops.reference import assert_close

KINDS = [(dtype, "ieee") for dtype in ("fp16", "bf16", "fp32", "fp64", "fp8e4nv", "int8")]
KINDS += [("fp32", "tf32"), ("fp32", "tf32x3")]


def first(target, m, n, k, batch=1, k_run=0, alignment=16):
    shape = Shape(batch, m, n, k, 0, k_run, alignment)
    return heuristic.ranked(target_named(target), blockdsl.language.float16, "ieee", shape)[0]


def test_every_target_has_tiles_for_every_type_and_alignment():
    for target, kind in itertools.product(target_names(), KINDS):
        tiles = ops.tiles(target, *kind)
        assert any(tile.alignment == 1 for tile in tiles), (target, kind)
        assert len({tile.name for tile in tiles}) == len(tiles), (target, kind)


def test_the_heuristic_follows_the_shape():
    assert first("sm_90a", 8192, 8192, 8192).name == "128x256_64x3"
    assert first("sm_90a", 8191, 8191, 8191, alignment=1).alignment == 1
    assert first("sm_90a", 8, 4096, 4096).m == 16
    few = first("sm_90a", 1024, 1024, 1024)
    assert 1024 * 1024 // (few.m * few.n) >= 128  # about one for each multiprocessor
    assert first("sm_80", 2**17, 64, 9 * 32, k_run=32).k == 32


def test_a_matrix_times_a_vector_follows_the_matrix_in_memory():
    def name(m, n, along_depth):
        shape = Shape(1, m, n, 4096, 0, 0, 1, along_depth)
        return heuristic.ranked(target_named("cpu"), blockdsl.language.float32, "ieee", shape)[
            0
        ].name

    assert name(1, 4096, (True, False)) == "1x1024_16x1"
    assert name(1, 4096, (True, True)) == "1x8_512x1"
    assert name(4096, 1, (True, True)) == "8x1_512x1"
    assert name(4096, 1, (False, True)) == "1024x1_16x1"


def test_only_thin_deep_products_are_split():
    for target in "cpu", "sm_80":
        assert (
            heuristic.default_splits(target_named(target), Shape(1, 64, 64, 2**16, 0, 0, 16)) >= 16
        )
        assert (
            heuristic.default_splits(target_named(target), Shape(1, 4096, 4096, 2**16, 0, 0, 16))
            == 1
        )
        assert heuristic.default_splits(target_named(target), Shape(1, 64, 64, 64, 0, 0, 16)) == 1


def test_a_search_runs_once_and_is_remembered_on_disk(make, monkeypatch):
    timed, real = [], Autotuner._time

    def time(search, trial):
        timed.append(trial.compiled)
        return real(search, trial)

    monkeypatch.setattr(schedule, "TUNED_TILES", 2)
    monkeypatch.setattr(Autotuner, "_time", time)
    a, b, out = make(16, 16), make(16, 16), np.zeros((16, 16), np.float32)
    for calls in 1, 2, 3:
        ops.gemm(a, b, c=out, beta=1, out=out, tune=True)
        assert_close(out, calls * a.astype(np.float64) @ b, np.float32)
        assert len(timed) == 2
        if calls == 2:
            schedule._TileTuner.cache_clear()  # as in a new process
            plans.plan_for.cache_clear()


def test_a_tile_can_be_pinned_as_an_object_and_a_search_in_the_simulator_times_nothing(chip, make):
    a, b = make(16, 16, dtype=np.float64), make(16, 16, dtype=np.float64)
    tile = min(ops.tiles(ops.arrays.target_of(a).name, a.dtype), key=lambda tile: tile.m * tile.n)
    assert_close(ops.gemm(a, b, tile=tile), a @ b, np.float64)
    if chip != "cpu":
        assert_close(ops.gemm(a, b, tune=True), a @ b, np.float64)


@pytest.mark.parametrize("thing", [mainloop.product, ops.activations.gelu, ops.gemm])
def test_kernels_and_ops_pickle_by_name(thing):
    assert pickle.loads(pickle.dumps(thing)) is thing


@pytest.mark.parametrize("name", ["attention", "cross_entropy", "gemm", "softmax"])
def test_a_submodule_does_not_hide_the_function_of_its_name(name):
    module = importlib.import_module(f"blockdsl.ops.{name}")
    assert getattr(ops, name) is getattr(module, name)

"""`blockdsl.testing`, against a clock that only the timed function moves."""

import csv
import types

import matplotlib
import ml_dtypes
import numpy as np
import pytest

from blockdsl import testing
from blockdsl.runtime import timing


@pytest.fixture
def spend(monkeypatch):
    """`spend(ms)` moves the clock."""
    now = [0.0]
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    def spend(milliseconds):
        now[0] += milliseconds / 1e3

    return spend


def test_do_bench_fills_its_budget_and_leaves_out_the_first_calls(spend):
    costs = iter([500, 20, *[2] * 1000])
    times = testing.do_bench(lambda: spend(next(costs)), warmup=10, rep=41, return_mode="all")
    assert times == pytest.approx([2] * 21)


def test_a_slow_function_is_timed_once(spend):
    assert testing.do_bench(lambda: spend(900), return_mode="all") == pytest.approx([900])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 4),
        ({"return_mode": "min"}, 1),
        ({"return_mode": "max"}, 9),
        ({"return_mode": "median"}, 2),
        ({"quantiles": [0.5, 0, 0.75]}, [2, 1, 5.5]),
        ({"quantiles": [1]}, 9),
    ],
)
def test_summaries(spend, options, expected):
    costs = iter([50, 50, 2, 1, 9])
    result = testing.do_bench(lambda: spend(next(costs)), warmup=1, rep=4, **options)
    assert result == pytest.approx(expected)


def test_gradients_are_dropped_before_each_timed_call(spend):
    tensor, seen = types.SimpleNamespace(grad=None), []

    def backward():
        seen.append(tensor.grad)
        tensor.grad = 1
        spend(10)

    testing.do_bench(backward, grad_to_none=[tensor])
    assert len(seen) > 5 and set(seen) == {None}


@pytest.mark.parametrize("options", [{"return_mode": "best"}, {"quantiles": [50]}])
def test_a_bad_option_is_refused_before_anything_runs(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        testing.do_bench(lambda: pytest.fail("ran"), **options)


def test_assert_close():
    narrow = np.array([1, np.nan, 256], ml_dtypes.bfloat16)
    testing.assert_close(narrow, [1.005, np.nan, 256])
    testing.assert_close(narrow, [1, np.nan, 257], rtol=lambda dtype: 0.01 * (dtype.itemsize == 2))
    with pytest.raises(AssertionError, match="in layer 3"):
        testing.assert_close(narrow, [1, np.nan, 257], err_msg="in layer 3")
    with pytest.raises(AssertionError):
        testing.assert_close(1.0, 1.005, atol=0)


def test_perf_report_prints_and_saves_every_point(tmp_path, capsys):
    matplotlib.use("agg")
    name = 'größe "a" & b'
    lines = {"line_arg": "power", "line_vals": [1, 2], "line_names": ["once", "twice"]}
    bench = testing.Benchmark(["m", "n"], [2, (3, 4)], **lines, plot_name=name, args={"more": 0.5})

    @testing.perf_report(bench)
    def measure(m, n, power, more, sign):
        value = sign * (m * n) ** power + more
        return value if power == 1 else (value, value - 1, value + 1)

    measure.run(print_data=True, save_path=tmp_path / "new", save_precision=1, sign=1)
    assert "144.5" in capsys.readouterr().out
    text = (tmp_path / "new" / f"{name}.csv").read_text()
    assert list(csv.reader(text.splitlines())) == [
        ["m", "n", "once", "twice"],
        ["2", "2", "4.5", "16.5"],
        ["3", "4", "12.5", "144.5"],
    ]
    assert (tmp_path / "new" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert "gr%C3%B6%C3%9Fe%20%22a%22%20%26%20b.png" in (tmp_path / "new/results.html").read_text()

import numpy as np
import pytest

from blockdsl.tools import demo


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(demo, "WARMUP_MS", 0)
    monkeypatch.setattr(demo, "MEASURE_MS", 0)


def test_it_shows_three_kernels_and_ptx(capsys):
    demo.main(size=256)
    lines = capsys.readouterr().out.splitlines()
    timed = [line.split()[0] for line in lines if line.endswith("x")]
    assert timed == ["softmax", "matmul", "attention"]
    assert any(line.startswith(".visible .entry softmax") for line in lines)


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_a_wrong_result_stops_it(wrong):
    example = demo.examples(128, on_gpu=False)[0]
    with pytest.raises(SystemExit, match="softmax is wrong"):
        demo.check_and_time(example._replace(with_numpy=lambda: example.with_numpy() * wrong))

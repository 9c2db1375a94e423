"""A compilation holds back the cycle collector, and leaves it as the user wants it."""

import gc
import os

import pytest

from blockdsl.runtime.collector import paused_collector

USUAL = (700, 11, 12)


@pytest.fixture(autouse=True)
def usual_settings():
    before = gc.get_threshold()
    gc.set_threshold(*USUAL)
    yield
    gc.set_threshold(*before)
    gc.enable()


def test_the_collector_is_left_as_it_was():
    with pytest.raises(ZeroDivisionError), paused_collector():
        before = gc.get_stats()
        with paused_collector():
            kept = [[] for _ in range(10_000)]
        kept += [[] for _ in range(10_000)]
        assert gc.get_stats() == before
        raise ZeroDivisionError
    assert gc.isenabled() and gc.get_threshold() == USUAL


def test_settings_that_are_made_meanwhile_stay():
    with paused_collector():
        gc.disable()
        gc.set_threshold(5000)
    assert not gc.isenabled() and gc.get_threshold() == (5000, *USUAL[1:])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_meanwhile_collects():
    with paused_collector():
        if not (child := os.fork()):
            os._exit(int(gc.get_threshold() != USUAL))
    assert os.waitpid(child, 0)[1] == 0

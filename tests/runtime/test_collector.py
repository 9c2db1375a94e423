"""A compilation pauses the cycle collector, and leaves it as it found it."""

import gc
import os

import pytest

from blockdsl.runtime.collector import paused_collector


def test_the_collector_is_left_as_it_was():
    with pytest.raises(ZeroDivisionError), paused_collector():
        with paused_collector():
            assert not gc.isenabled()
        assert not gc.isenabled()
        raise ZeroDivisionError
    assert gc.isenabled()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_meanwhile_collects():
    with paused_collector():
        if not (child := os.fork()):
            os._exit(int(not gc.isenabled()))
    assert os.waitpid(child, 0)[1] == 0

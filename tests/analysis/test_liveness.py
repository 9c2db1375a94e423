import itertools
import random

import pytest

from blockdsl.analysis.liveness import LiveRange, Request, allocate_first_fit


def test_buffers_share_memory_only_if_their_live_ranges_do_not_overlap():
    requests = {
        "first": Request(100, 4, LiveRange(0, 2)),
        "touching": Request(8, 64, LiveRange(2, 5)),
        "later": Request(60, 4, LiveRange(3, 4)),
    }
    places = {"first": range(100), "touching": range(128, 136), "later": range(60)}
    assert allocate_first_fit(requests) == places


@pytest.mark.parametrize("seed", range(20))
def test_each_buffer_takes_the_lowest_aligned_offset_that_is_free(seed):
    rng, requests = random.Random(seed), {}
    for key in range(15):
        first = rng.randrange(20) if seed % 2 else key
        live = LiveRange(first, first + rng.randrange(6))
        requests[key] = Request(rng.randint(1, 20), 1 << rng.randrange(4), live)
    places = allocate_first_fit(requests)
    for key, (size, alignment, live) in requests.items():
        taken = {at for x in range(key) if requests[x].live.overlaps(live) for at in places[x]}
        candidates = (range(at, at + size) for at in itertools.count(0, alignment))
        assert places[key] == next(place for place in candidates if taken.isdisjoint(place))

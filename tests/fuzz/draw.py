"""The Hypothesis strategy for kernels, and an endless seeded run of it."""

import itertools

import hypothesis
from hypothesis import strategies

from tests.fuzz.kernels import Kernels

FULL_SIZE = 8
BATCH = 100  # Hypothesis begins a run with small examples, and remembers all that it has tried


@strategies.composite
def kernels(draw, size=FULL_SIZE):
    """The `Draft` of a kernel of about `size` statements, and the stores of their results."""
    return Kernels(draw(strategies.randoms(use_true_random=False)).randrange, size).draft()


def drafts(seed, size=FULL_SIZE):
    """Kernels that all differ. Hypothesis only draws them: shrink.py cuts a failing one down."""
    seen = set()
    for number in itertools.count():
        for draft in _batch(f"{seed}.{number}", size):
            if (source := hash(draft.case().source)) not in seen:
                seen.add(source)
                yield draft


def _batch(seed, size):
    drawn = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=BATCH,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),  # a kernel is a large example
    )
    @hypothesis.given(kernels(size))
    def keep(draft):
        drawn.append(draft)

    keep()
    return drawn

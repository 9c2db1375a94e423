"""The generator's random choices, made from small integers that Hypothesis draws."""

import bisect
import collections
import itertools

# Into a draw from a larger range Hypothesis mixes constants from whichever modules are loaded, and
# then the seed alone would not fix the kernels.
FACES = 100


class Dice:
    """`roll(n)` gives an integer from 0 to `n` - 1. Hypothesis favours 0, the simplest choice."""

    def __init__(self, roll):
        self.roll = roll
        # Each kernel has favourites, which finds more than an even mixture of everything does.
        self.liking = collections.defaultdict(lambda: self.choice((1, 0.2, 1, 4, 1)))

    def below(self, count):
        if count <= FACES:
            return self.roll(count)
        return (self.below(-(-count // FACES)) * FACES + self.roll(FACES)) % count

    def chance(self, probability):
        return self.weighted((False, True), (1 - probability, probability))

    def randint(self, low, high):
        return low + self.below(high - low + 1)

    def choice(self, options):
        return options[self.below(len(options))]

    def shuffled(self, options):
        left = list(options)
        return [left.pop(self.below(len(left))) for _ in options]

    def weighted(self, options, weights):
        edges = list(itertools.accumulate(weights))
        return options[bisect.bisect(edges, (self.below(FACES) + 0.5) / FACES * edges[-1])]

    def pick(self, **weights):
        """One of the names, by its weight and this kernel's liking for it."""
        return self.weighted(list(weights), [w * self.liking[name] for name, w in weights.items()])

"""The state of one tuning search: what has been timed, what need not be, and what to compile next.

A config is *hopeless* if it takes half as long again as the best so far. Its trials are cut short.
A search that has become long also drops, without compiling it, any config that lies beyond a
hopeless one. If blocks of 256 are the best and 64 is hopeless, then 16 is dropped.
"""

from __future__ import annotations

import math
import operator
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from blockdsl.runtime.trial import Trial

if TYPE_CHECKING:
    from typing import Protocol

    class Config(Protocol):
        """What a search needs of `autotune.Config`."""

        kwargs: dict[str, Any]
        pre_hook: Any

        def all_kwargs(self) -> dict[str, Any]: ...


Times = Sequence[float]  # milliseconds, at QUANTILES

QUANTILES = (0.5, 0.2, 0.8)
NEVER: Times = [math.inf] * len(QUANTILES)
HOPELESS_RATIO = 1.5
SECONDS_BEFORE_DROPPING = 1.0
SECONDS_WORTH_HELPERS = 0.75  # of compiling still to do; a helper takes about half that to start
_COMPILE_PER_PASSES = 3  # A whole compile takes about so many times as long as its passes.
_BATCH_PER_PROCESS = 4  # No trial runs during a batch, and some processes idle at its end.
_CPU_OPTIONS = ("enable_fp_fusion", "bounds_check", "merge_programs", "debug", "sanitize_overflow")


class Search:
    """Goes through `configs` in order. Unless it `may_drop`, each gets all of its trials."""

    def __init__(self, configs: Sequence[Any], arg_names: Sequence[str], may_drop: bool) -> None:
        self.configs, self.may_drop = configs, may_drop
        self.timings: dict[Any, Times] = {}
        self._names_on_cpu = (*arg_names, *_CPU_OPTIONS)
        self._on_cpu = False
        self._seen: dict[Hashable, Times] = {}  # by code, and by `_identity`
        self._batched: set[Hashable] = set()
        self._compile_seconds = 0.0
        self._start = time.perf_counter()

    def best(self) -> Any:
        return min(self.timings, key=lambda config: self.timings[config][0])

    def hopeless_ms(self) -> float:
        fastest = min((times[0] for times in self.timings.values()), default=math.inf)
        return HOPELESS_RATIO * fastest if self.may_drop and fastest > 0 else math.inf

    def time(self, config: Config, trial: Trial, bench: Callable[[Any], Times]) -> None:
        """Time a config, unless another has had the same code and grid."""
        self._on_cpu, code = not trial.route.target.is_gpu, (trial.fingerprint, config.pre_hook)
        passes = sum(seconds for name, seconds in trial.compiled.stages if name != "frontend")
        self._compile_seconds = _COMPILE_PER_PASSES * passes or self._compile_seconds
        if code not in self._seen:
            self._seen[code] = bench(config)
        self.timings[config] = self._seen[self._identity(config)] = self._seen[code]

    def settles(self, config: Config) -> bool:
        """Give a config its timing if that takes no compiling, and return whether it has one."""
        if (times := self._known(config)) is not None:
            self.timings[config] = times
        return times is not None

    def batch(self, config: Config, helpers: int) -> list[Any]:
        """Return the configs to compile side by side before `config` is timed, if that pays."""
        if not helpers or self._identity(config) in self._batched:
            return []
        untried: dict[Hashable, Config] = {}
        for each in self.configs:
            if each not in self.timings and self._known(each) is None:
                untried.setdefault(self._identity(each), each)
        if len(untried) < 2 or len(untried) * self._compile_seconds < SECONDS_WORTH_HELPERS:
            return []
        chosen = list(untried.values())[: _BATCH_PER_PROCESS * (helpers + 1)]
        self._batched.update(map(self._identity, chosen))
        return chosen

    def _identity(self, config: Config) -> Hashable:
        """Return a value that is equal for configs that differ only in what the target ignores."""
        given = config.all_kwargs()
        names = self._names_on_cpu if self._on_cpu else sorted(given)
        return repr([(name, given.get(name)) for name in names]), config.pre_hook

    def _known(self, config: Config) -> Times | None:
        if (identity := self._identity(config)) in self._seen:
            return self._seen[identity]
        is_long = time.perf_counter() - self._start > SECONDS_BEFORE_DROPPING
        if not is_long or identity in self._batched or (limit := self.hopeless_ms()) == math.inf:
            return None
        best = self.best()
        slow = (each for each, times in self.timings.items() if limit < min(times) < math.inf)
        return NEVER if any(self._is_between(best, each, config) for each in slow) else None

    def _is_between(self, best: Config, slow: Config, other: Config) -> bool:
        """Return whether every size only grows, or only shrinks, from `best` to `slow` to `other`.

        Any other choice must be the same in all three, and so must a GPU's launch options.
        """
        given = [each.kwargs if self._on_cpu else each.all_kwargs() for each in (best, slow, other)]
        sizes: list[tuple[Any, Any, Any]] = []
        for name in {name for each in given for name in each}:
            a, b, c = (each.get(name) for each in given)
            if name in other.kwargs and all(type(x) is int for x in (a, b, c)):
                sizes.append((a, b, c))
            elif not repr(a) == repr(b) == repr(c):
                return False
        steps = [step for a, b, c in sizes for step in ((a, b), (b, c))]
        return any(all(order(*step) for step in steps) for order in (operator.le, operator.ge))

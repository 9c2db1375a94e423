"""Choosing what to run by name, and printing the results as Markdown tables."""

import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

OURS = "blockdsl"


class UnknownName(ValueError):
    pass


def choose(names: Sequence[str], known: Collection[str]) -> list[str]:
    """`names`, or all that are known if there are none."""
    if unknown := [name for name in names if name not in known]:
        raise UnknownName(f"{', '.join(unknown)}: choose from {', '.join(known)}")
    return list(names or known)


def print_table(rows: Iterable[Mapping[str, Any]]) -> None:
    print(tabulate(list(rows), "keys", "github", disable_numparse=True), end="\n\n", flush=True)


def in_milliseconds(seconds: Mapping[str, float]) -> dict[str, str]:
    """A table's cells for each contender's time."""
    return {f"{who} ms": f"{each * 1e3:.3f}" for who, each in seconds.items()}


class Work(NamedTuple):
    """What one launch must do, and how fast the machine was seen to do that kind of thing."""

    amount: float
    ceiling: float | None  # each second, if it was measured
    unit: str  # "B" or "FLOP"


class Timing(NamedTuple):
    name: str
    seconds: dict[str, float]  # by contender
    work: Work | None = None
    uses: tuple[str, ...] = ()  # the notable instructions of our code
    problem: str = ""  # why the case counts as failed although it has times

    @property
    def fastest_peer(self) -> str:
        return min(self.seconds.keys() - {OURS}, key=self.seconds.__getitem__)

    def speed_against(self, peer: str) -> float:
        return self.seconds[peer] / self.seconds[OURS]


def print_timings(timings: Sequence[Timing], rival: str | None = None) -> None:
    """The ratio is blockdsl's speed over that of `rival`, by default each row's fastest peer."""
    contenders = dict.fromkeys(name for timing in timings for name in timing.seconds)
    rows, ratios = [], {}
    for timing in timings:
        name, seconds, work = timing.name, timing.seconds, timing.work
        peer = rival or timing.fastest_peer
        ratios[name] = timing.speed_against(peer)
        times = {f"{who} ms": "" for who in contenders} | in_milliseconds(seconds)
        rows.append({"workload": name, **times, "peer": peer, "ratio": f"{ratios[name]:.2f}"})
        if work is not None:
            rate = work.amount / seconds[OURS]
            rows[-1]["rate"] = f"{rate / 1e9:.1f} G{work.unit}/s"
            rows[-1]["of ceiling"] = f"{rate / work.ceiling:.0%}"
    print_table(rows)
    worst = min(ratios, key=ratios.__getitem__)
    print(
        f"Speed against {rival or 'the fastest peer'}: geometric mean "
        f"{statistics.geometric_mean(ratios.values()):.2f}, lowest {ratios[worst]:.2f} ({worst})."
    )

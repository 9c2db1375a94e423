"""`python -m benchmarks causes`: forms of kernel that are easy to compile badly for a CPU.

Each is timed beside its twins, which compute the same in a form that suits a CPU. The command fails
if a form takes more than the allowed multiple of its best twin's time.
"""

import functools
import statistics
import time
from collections.abc import Callable

import numpy as np

import blockdsl
from benchmarks import timing
from benchmarks.corpora import twins
from benchmarks.report import choose, print_table

AFTER_PYTORCH = "after_pytorch"
_SLOWER_AFTER_PYTORCH, _LAUNCHES = 1.25, 300


def race(case: twins.Twins, rounds: int) -> dict[str, float]:
    """Check each form, and return its shortest time. The first is the form in question."""

    def seconds(run: Callable[[], object]) -> float:
        case.out.fill(0)
        start = time.thread_time()
        run()
        return time.thread_time() - start

    for name, run in case.forms.items():
        seconds(run)
        error = np.linalg.norm(case.out.astype("float64") - case.wanted)
        if not error <= 1e-4 * np.linalg.norm(case.wanted):
            raise AssertionError(f"the form {name!r} gave a wrong result")
    timed = {name: functools.partial(seconds, run) for name, run in case.forms.items()}
    return timing.alternate(timed, rounds)


def after_pytorch() -> dict[str, float]:
    """Return a launch's median time after an operation of PyTorch's, and after another launch."""
    import torch

    x, out, other = torch.randn(3, 1024, 2048)

    def launch_after(work: Callable[[], object]) -> float:
        work()
        start = time.perf_counter()
        twins.softmax[1024](x, out, 2048)
        return time.perf_counter() - start

    before = {
        "after a launch": lambda: twins.softmax[1024](x, other, 2048),
        "after PyTorch": lambda: torch.softmax(x, 1, out=other),
    }
    times = {
        k: statistics.median(launch_after(f) for _ in range(_LAUNCHES)) for k, f in before.items()
    }
    torch.testing.assert_close(out, other)
    return dict(reversed(times.items()))


def main(names: list[str], rounds: int) -> None:
    names = choose(names or list(twins.CAUSES), [*twins.CAUSES, AFTER_PYTORCH])
    if AFTER_PYTORCH not in names:
        timing.restart_with_threads(1)
    elif len(names) > 1:
        raise SystemExit(f"Name {AFTER_PYTORCH} alone: it needs every core, and the others one.")
    print(f"{timing.machine()}\n", flush=True)
    rows, failed = [], []
    for name in names:
        with blockdsl.use_backend("cpu"):
            case = None if name == AFTER_PYTORCH else twins.CAUSES[name]()
            (form, seconds), *others = (race(case, rounds) if case else after_pytorch()).items()
        twin, best = min(others, key=lambda item: item[1])
        allowed = case.allowed if case else _SLOWER_AFTER_PYTORCH
        failed += [name] if seconds > allowed * best else []
        rows.append(
            {"cause": name, "form": form, "ms": f"{seconds * 1e3:.3f}", "best twin": twin}
            | {"its ms": f"{best * 1e3:.3f}", "ratio": f"{seconds / best:.2f}", "allowed": allowed}
        )
    print_table(rows)
    if failed:
        raise SystemExit(f"These take longer than is allowed: {', '.join(failed)}.")

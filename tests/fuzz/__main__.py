"""Runs generated kernels, and prints each kind of failure once, shrunk."""

import argparse
import faulthandler
import gc
import itertools
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tqdm import tqdm

import blockdsl
from tests.fuzz.compare import BACKENDS, CPU_BACKENDS, Rejected, assembled, compare, expected_of
from tests.fuzz.draw import FULL_SIZE, drafts
from tests.fuzz.shrink import shrink
from tests.fuzz.source import Case

HANG_SECONDS = 600


def shrunk(draft, backend, kind, options):
    def finding(case):
        try:
            return compare(case, expected_of(case), backend, options.assemble)
        except (Rejected, SyntaxError, blockdsl.OutOfResources):
            return None

    case = shrink(draft, lambda case: (finding(case) or [None])[0] == kind, options.shrink)
    return case, finding(case)


def fuzz(options):
    tally, shown, lines = Counter(), Counter(), 0
    last = Path(tempfile.gettempdir(), f"blockdsl-fuzz-{os.getpid()}.txt")
    print(f"After a crash or a hang, --replay {last}", flush=True)
    drawn = enumerate(drafts(options.seed, options.size))
    chosen = itertools.islice(drawn, options.skip, options.skip + options.count)
    for number, draft in tqdm(chosen, total=options.count, disable=None):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        case = draft.case()
        last.write_text(str(case))
        lines += case.source.count("\n")
        try:
            expected = expected_of(case)
        except Rejected as error:
            tally["interpreter", "rejected"] += 1
            tqdm.write(f"kernel {number} is rejected: {error}")
            continue
        for backend in options.backend or BACKENDS:
            try:
                finding = compare(case, expected, backend, options.assemble)
            except blockdsl.OutOfResources:
                tally[backend, "too big for the chip"] += 1
                continue
            tally[backend, finding.kind if finding else "agreed"] += 1
            if finding is None:
                continue
            tqdm.write(f"kernel {number} on {backend}: {finding.kind}")
            shown[backend, finding.kind] += 1
            if shown[backend, finding.kind] <= options.show:
                small, again = shrunk(draft, backend, finding.kind, options)
                tqdm.write(f"{small}\n{(again or finding).detail}\n")
    last.unlink()
    print(f"{options.count} kernels, of {lines / options.count:.0f} lines on average")
    tally.update({(backend, "assembled"): count for backend, count in assembled.items()})
    for (backend, outcome), count in sorted(tally.items()):
        print(f"{backend}: {count} {outcome}")
    return bool(shown or tally["interpreter", "rejected"])


def replay(options):
    case = Case.parse(options.replay.read_text())
    expected = expected_of(case)
    findings = {
        b: compare(case, expected, b, options.assemble) for b in options.backend or BACKENDS
    }
    for backend, finding in findings.items():
        print(f"{backend}: {finding.detail if finding else 'agreed'}")
    return any(findings.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    backends = parser.add_mutually_exclusive_group()
    backends.add_argument("--backend", action="append", help=f"repeatable; default: {BACKENDS}")
    backends.add_argument(
        "--each-cpu",
        action="store_const",
        dest="backend",
        const=CPU_BACKENDS,
        help=f"each processor that this host can run: {CPU_BACKENDS}",
    )
    parser.add_argument("--count", type=int, default=1000, help="how many kernels")
    parser.add_argument("--seed", type=int, default=0, help="another gives other kernels")
    parser.add_argument("--skip", type=int, default=0, help="start at the kernel of this number")
    parser.add_argument("--size", type=int, default=FULL_SIZE, help="statements in each")
    parser.add_argument("--assemble", action="store_true", help="make GPU binaries too")
    parser.add_argument("--show", type=int, default=1, help="failures of one kind to shrink")
    parser.add_argument("--shrink", type=float, default=30, help="CPU seconds to spend on each")
    parser.add_argument("--replay", type=Path, help="run a printed case from this file instead")
    options = parser.parse_args()
    faulthandler.enable()
    gc.set_threshold(50_000)  # compiling makes many objects, and few of them die young
    sys.exit(replay(options) if options.replay else fuzz(options))

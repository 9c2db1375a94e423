"""Runs generated kernels, and prints each kind of failure once, shrunk."""

import argparse
import faulthandler
import gc
import sys
from collections import Counter
from pathlib import Path

from tqdm import tqdm

import blockdsl
from tests.fuzz.compare import BACKENDS, Rejected, compare, expected_of
from tests.fuzz.kernels import FULL_SIZE, generate
from tests.fuzz.shrink import shrink
from tests.fuzz.source import Case

HANG_SECONDS = 600


def shrunk(seed, backend, kind, options):
    def finding(case):
        try:
            return compare(case, expected_of(case), backend, options.assemble)
        except (Rejected, SyntaxError, blockdsl.OutOfResources):
            return None

    case = shrink(
        generate(seed, options.size), lambda c: (finding(c) or [None])[0] == kind, options.shrink
    )
    return case, finding(case)


def fuzz(options):
    tally, shown = Counter(), Counter()
    seeds = tqdm(range(options.seed, options.seed + options.count), disable=None)
    for seed in seeds:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        seeds.set_description(f"seed {seed}")
        case = generate(seed, options.size).case()
        try:
            expected = expected_of(case)
        except Rejected as error:
            tally["interpreter", "rejected"] += 1
            seeds.write(f"seed {seed} is rejected: {error}")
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
            seeds.write(f"seed {seed} on {backend}: {finding.kind}")
            shown[backend, finding.kind] += 1
            if shown[backend, finding.kind] <= options.show:
                small, again = shrunk(seed, backend, finding.kind, options)
                seeds.write(f"{small}\n{(again or finding).detail}\n")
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
    parser.add_argument("--backend", action="append", help=f"repeatable; default: {BACKENDS}")
    parser.add_argument("--count", type=int, default=1000, help="how many kernels")
    parser.add_argument("--seed", type=int, default=0, help="of the first kernel")
    parser.add_argument("--size", type=int, default=FULL_SIZE, help="statements in each")
    parser.add_argument("--assemble", action="store_true", help="make GPU binaries too")
    parser.add_argument("--show", type=int, default=1, help="failures of one kind to shrink")
    parser.add_argument("--shrink", type=float, default=30, help="CPU seconds to spend on each")
    parser.add_argument("--replay", type=Path, help="run a printed case from this file instead")
    options = parser.parse_args()
    faulthandler.enable()
    gc.set_threshold(50_000)  # compiling makes many objects, and few of them die young
    sys.exit(replay(options) if options.replay else fuzz(options))

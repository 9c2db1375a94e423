"""Seeded random programs, against models that follow one thread and one byte at a time."""

import itertools
import random

import numpy as np
import pytest

from blockdsl.errors import KernelFault
from tests.sim.handwritten import result, run

OPERATIONS = {"add.u32": "+", "xor.b32": "^", "mul.lo.u32": "*", "sub.u32": "-"}


def statements(rng, names, depth):
    """Generate matching PTX and Python for some statements over registers 0 to 3."""
    ptx, python = [], []
    for _ in range(rng.randint(1, 4)):
        (d, a, b), n = rng.choices(range(4), k=3), next(names)
        test = f"and.b32 %r{n}, %r{a}, 4; setp.eq.u32 %p0, %r{n}, 0;"
        kind = rng.choice(["plain", "guarded", "if", "loop"] if depth else ["plain", "guarded"])
        if kind in ("plain", "guarded"):
            opcode, symbol = rng.choice(list(OPERATIONS.items()))
            guard, condition = (f"{test} @%p0", f"r[{a}] & 4 == 0") if kind != "plain" else ("", 1)
            ptx.append(f"{opcode} %r8, %r{a}, %r{b}; {guard} add.u32 %r{d}, %r8, {n};")
            python.append(f"if {condition}: r[{d}] = (r[{a}] {symbol} r[{b}]) + {n} & 0xFFFFFFFF")
            continue
        inner, lines = statements(rng, names, depth - 1)
        lines = [f"  {line}" for line in lines]
        if kind == "if":
            ptx.append(f"{test} @%p0 bra L{n}; {inner} L{n}:")
            python += [f"if r[{a}] & 4:", *lines]
        else:
            pause = rng.choice(["", "nanosleep.u32 1;"])  # so that threads overtake each other
            again = f"sub.s32 %r{n}, %r{n}, 1; setp.ge.s32 %p0, %r{n}, 0; @%p0 bra L{n};"
            ptx.append(f"and.b32 %r{n}, %r{a}, 3; L{n}: {inner} {pause} {again}")
            python += [f"for _ in range(1 + (r[{a}] & 3)):", *lines]
    return "\n".join(ptx), python


@pytest.mark.parametrize("seed", range(40))
def test_divergent_threads_compute_what_each_would_alone(seed):
    ptx, python = statements(random.Random(seed), itertools.count(9), 3)
    start = "".join(f"mul.lo.u32 %r{n}, %i, {2 * n + 1};" for n in range(4))
    end = "".join(f"add.u32 %r0, %r0, %r{n};" for n in (1, 2, 3))
    code, want = compile("\n".join(python), "model", "exec"), []
    for i in range(80):
        r = [i * (2 * n + 1) for n in range(4)]
        exec(code, {"r": r})
        want.append(sum(r) % 2**32)
    assert result(start + ptx + end, grid=2, threads=40).tolist() == want


def has_race(events, threads):
    """Find a race by brute force: a vector clock per thread, and every access to each byte."""
    known, history = np.zeros((threads, threads), int), {}
    for time, (kind, *details) in enumerate(events, 1):
        if kind == "sync":
            for group in np.arange(threads).reshape(-1, details[0]):
                known[group] = known[group].max(axis=0)
                known[np.ix_(group, group)] = time
            continue
        size, flip, shift, count = details
        for thread, byte in itertools.product(range(count), range(size)):
            earlier = history.setdefault(((thread ^ flip) >> shift) * 16 + byte, [])
            for other, when, did in earlier:
                if "st" in (kind, did) and other != thread and known[thread, other] < when:
                    return True
            earlier.append((thread, time, kind))
    return False


SYNCS = {
    32: "bar.warp.sync -1;",
    64: "shr.u32 %r2, %t, 6; add.u32 %r2, %r2, 1; bar.sync %r2, 64;",
    128: "bar.sync 0;",
}


def test_races_are_exactly_those_of_vector_clocks():
    rng, verdicts = random.Random(0), []
    for _ in range(150):
        events, lines = [], []
        for n in range(rng.randint(2, 5)):
            kind, size = rng.choice(["ld", "ld", "st"]), rng.choice([2, 4, 8])
            flip, count = rng.choice([0, 0, 1, 32, 64]), rng.choice([1, 33, 128])
            shift = rng.choice([0, 0, 1, 6]) if kind == "ld" else 0
            access = f"ld.shared.u{8 * size} %d0, [%r1]"
            if kind == "st":  # of a value that no other store has in any 2 bytes
                access = f"st.shared.u{8 * size} [%r1], {(n + 1) * 0x0001000100010001}"
            events.append((kind, size, flip, shift, count))
            lines.append(f"""xor.b32 %r1, %t, {flip}; shr.u32 %r1, %r1, {shift};
                mad.lo.u32 %r1, %r1, 16, %s; setp.lt.u32 %p0, %t, {count}; @%p0 {access};""")
            if group := rng.choice([0, 32, 32, 64, 128]):
                events.append(("sync", group))
                lines.append(SYNCS[group])
        verdicts.append(has_race(events, 128))
        if verdicts[-1]:
            with pytest.raises(KernelFault, match="shared-memory race"):
                run("\n".join(lines), grid=2, threads=128, shared=2048)
        else:
            run("\n".join(lines), grid=2, threads=128, shared=2048)
    assert 30 < sum(verdicts) < 120

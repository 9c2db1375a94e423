"""Each kind of schedule gives the right values at every trip count, and the simulator no race."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.nvidia import CHIPS
from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.ops import Op
from tests.gpu.products import small_integers
from tests.gpu.stages import after, effects, last_loop

TILES = 7
A, B = (small_integers((TILES, 64, 32), np.float16, seed) for seed in range(2))
TABLE = np.random.default_rng(0).integers(0, TILES, TILES * 64).astype(np.int32)
SCALES = small_integers((TILES * 64,), np.float32)


@blockdsl.kernel
def looping(a, b, table, scales, out, count, FORM: bl.constexpr, COUNT: bl.constexpr):
    i, k = bl.arange(0, 64), bl.arange(0, 32)
    at, entry, top = i[:, None] * 32 + k, 0, bl.zeros((64,), bl.float32)
    fixed, acc = bl.load(a + at), bl.zeros((64, 32 if "attention" in FORM else 64), bl.float32)
    for step in range(COUNT or count):
        here = step * 2048 + at
        if FORM == "gather":
            here += (bl.load(table + step * 64 + i)[:, None] - step) * 2048
        elif FORM == "two indices":
            rows = bl.load(table + bl.load(table + step * 64 + i) * 64 + i)
            here = rows[:, None] * 2048 + at
            acc += rows[:, None]
        elif FORM == "linked list":
            entry = bl.load(table + entry + step)
            here = entry * 2048 + at
        elif FORM == "running offsets":
            entry = (entry + bl.sum(bl.load(table + step * 64 + i))) % 7
            here = entry * 2048 + at
        elif FORM == "paged attention":
            here = bl.load(table + step) * 2048 + at
        if FORM == "other":
            keys = bl.load(b + here, bl.load(table + step * 64 + i)[:, None] < 4, other=2)
        else:
            keys = bl.load(b + here)
        if "attention" in FORM:
            scores = bl.where(i[None, :] <= i[:, None] + step * 32, bl.dot(fixed, keys.T), -1)
            higher = bl.maximum(top, bl.max(scores, 1))
            values = keys if FORM == "attention on one tile" else bl.load(a + here)
            fade = bl.where(higher > top, -1, 1)[:, None]
            acc, top = bl.dot((scores.to(bl.int32) & 3).to(bl.float16), values, acc * fade), higher
        elif FORM == "scales":
            product = bl.dot(bl.load(a + here), keys.T)
            acc += product * bl.load(scales + step * 64 + i) + bl.load(scales + step)
        elif FORM == "unpacked":
            weights = keys * bl.load(scales + step * 64 + i).to(bl.float16)[:, None] - 1
            acc = bl.dot(bl.load(a + here) + 1, weights.T, bl.dot(fixed, weights.T, acc))
        elif FORM == "inner loop":
            for inner in range(step):
                acc = bl.dot(bl.load(a + inner * 2048 + at), keys.T, acc)
        else:
            acc = bl.dot(fixed, keys.T, bl.dot(bl.load(a + here), keys.T, acc))
    bl.store(out + i[:, None] * 64 + bl.arange(0, acc.shape[1]), acc + top[:, None] + entry)


def run(backend, form, count, constant=False, **options):
    out = np.zeros((64, 64), np.float32)
    with blockdsl.use_backend(backend):
        built = looping[1](A, B, TABLE, SCALES, out, count, form, count * constant, **options)
    return out, built


def check(target, form, counts=(0, 1, 2, 6), constant=False, **options):
    for count in counts:
        got, built = run(f"sim:{target}", form, count, constant, **options)
        np.testing.assert_array_equal(got, run("interpreter", form, count)[0])
    return built


def expanded(form, target, constant=0, **options):
    args = (A, B, TABLE, SCALES, np.zeros((64, 64), np.float32), 5, form, constant)
    return after("expand_loops", looping, args, target, **options)[0]


def slots(program):
    return {x.arg.block.shape: x.arg.slots for x in effects(program.body, AsyncOp.MULTIBUFFER)}


@pytest.mark.parametrize(
    "form, target, options",
    [
        ("gather", "sm_80", {"num_stages": 7}),
        ("gather", "gfx942", {}),
        ("two indices", "sm_90a", {}),
        ("linked list", "sm_90a", {}),
        ("running offsets", "sm_80", {}),
        ("other", "sm_80", {}),
        ("scales", "sm_90a", {}),
        ("inner loop", "sm_90a", {}),
        ("attention on one tile", "sm_90a", {"tma": False}),
        ("paged attention", "sm_90a", {}),
    ],
)
def test_every_trip_count(form, target, options):
    check(target, form, (0, 2, 6), **options)


def test_operands_are_unpacked_an_iteration_early_if_a_program_runs_alone(monkeypatch):
    def starts_with_its_dots():
        body = last_loop(expanded("unpacked", "sm_90a")).body
        return effects(body, AsyncOp.ASYNC_DOT)[1].operand("a") in body.args

    assert not starts_with_its_dots()
    alone = CHIPS["sm_90a"].multiprocessor._replace(programs=1)
    monkeypatch.setitem(vars(CHIPS["sm_90a"]), "multiprocessor", alone)
    assert starts_with_its_dots()
    check("sm_90a", "unpacked", (0, 1, 5))


def test_an_index_and_its_gather_share_the_stages():
    assert slots(expanded("plain", "sm_90a", num_stages=5)) == {(64, 32): 5}
    assert slots(expanded("gather", "sm_90a", num_stages=5)) == {(64, 32): 3, (64,): 3}


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize("form", ["scales", "gather", "other", "linked list", "inner loop"])
def test_no_load_is_used_in_the_iteration_that_starts_it(form, target):
    program = expanded(form, target)
    for loop in effects(program.body, Op.FOR):
        loads = [x for x in loop.body.effects if x.op is Op.LOAD]
        inner = [x for each in effects(loop.body, Op.FOR) for x in each.operands("initial")]
        assert set(loads) <= {*loop.body.results, *inner}


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_loop_with_a_slot_for_each_iteration_copies_all_before_it_begins(target):
    body = last_loop(expanded("plain", target, constant=2)).body
    assert not effects(body, AsyncOp.ASYNC_COPY, AsyncOp.ASYNC_TMA_LOAD)
    check(target, "plain", [2], constant=True)


@pytest.mark.parametrize("options, loops", [({}, 0), ({"maxnreg": 64}, 1)])
def test_such_a_loop_is_unrolled_if_it_has_registers_to_spare(options, loops):
    args = (A, B, TABLE, SCALES, np.zeros((64, 64), np.float32), 2, "plain", 2)
    program, _ = after("place_dot_waits", looping, args, "sm_90a", **options)
    dots = [effects(loop.body, ThreadOp.WGMMA) for loop in effects(program.body, Op.FOR)]
    assert sum(map(bool, dots)) == loops
    assert len(effects(program.body, ThreadOp.WGMMA_WAIT)) == 1


def test_a_loop_of_two_iterations_gives_up_a_slot_rather_than_run_alone(monkeypatch):
    assert slots(expanded("plain", "sm_80", constant=2)) == {(64, 32): 2}
    small = CHIPS["sm_80"].multiprocessor._replace(shared_kib=32)
    monkeypatch.setitem(vars(CHIPS["sm_80"]), "multiprocessor", small)
    assert slots(expanded("plain", "sm_80", constant=2)) == {(64, 32): 1}
    assert slots(expanded("plain", "sm_80")) == {(64, 32): 2}


@pytest.mark.parametrize("target, form", [("sm_80", "gather"), ("sm_90a", "plain")])
def test_a_single_slot(target, form, monkeypatch):
    monkeypatch.setitem(vars(CHIPS[target]), "shared_bytes", 17 << 10 if "90" in target else 16640)
    built = check(target, form, (0, 3), num_stages=9)
    assert any("keeps 1 of" in note.text for note in built.binary.notes)


@blockdsl.kernel
def each_stored(a, b, out):
    i, k = bl.arange(0, 64), bl.arange(0, 32)
    at = i[:, None] * 32 + k
    fixed = bl.load(a + at)
    for step in range(3):
        product = bl.dot(fixed, bl.load(b + step * 2048 + at).T)
        bl.store(out + (step * 64 + i[:, None]) * 64 + i, product)


def test_an_unrolled_loop_keeps_its_tma_stores_in_order():
    out = np.zeros((3, 64, 64), np.float32)
    with blockdsl.use_backend("sim:sm_90a"):
        ptx = each_stored[1](A, B, out).asm["ptx"]
    assert ptx.count("cp.async.bulk.commit_group") == 3
    np.testing.assert_array_equal(out, A[0].astype(float) @ B[:3].transpose(0, 2, 1))

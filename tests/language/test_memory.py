"""Loads, stores and atomics."""

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.language.harness import (
    FLOATS,
    INTS,
    SHAPES,
    assert_same,
    bfloat16,
    name,
    offsets,
    refused,
    sample,
)

FP8S = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
row_major = bl.constexpr_function(offsets)


@blockdsl.kernel
def masked_copies(source, padded, zeroed, partial, n, SHAPE: bl.constexpr):
    i = row_major(SHAPE)
    bl.store(padded + i, bl.load(source + i, i < n, other=1, cache_modifier=".cg"))
    bl.store(zeroed + i, bl.load(source + i, i % 3 == 0, eviction_policy="evict_last"))
    (partial + i).store(bl.load(source + i, volatile=True), i >= n, cache_modifier=".wt")


@pytest.mark.parametrize(
    ("dtype", "shape"),
    list(zip([np.bool_, *FP8S, *FLOATS, *INTS], SHAPES[::-1] * 2)),
    ids=name,
)
def test_masked_lanes_are_neither_read_nor_written(backend, dtype, shape):
    a = sample(dtype, shape)
    padded, zeroed, partial = (np.full(shape, 2).astype(dtype) for _ in range(3))
    n, i = a.size * 2 // 3, np.arange(a.size).reshape(shape)
    masked_copies[1](a, padded, zeroed, partial, n, shape)
    assert_same(padded, np.where(i < n, a, dtype(1)))
    assert_same(zeroed, np.where(i % 3 == 0, a, dtype(0)))
    assert_same(partial, np.where(i >= n, a, dtype(2)))


def test_pointers_move_by_any_integer_and_convert(backend):
    @blockdsl.kernel
    def gather(source, picks, addresses, out):
        i = bl.arange(0, 8)
        pick = bl.load(picks + i)
        bl.store(out + i, bl.load(source + pick))  # a uint8 offset is never negative
        bl.store(out + 8 + i, bl.load(source + 255 + pick.to(bl.int8) // 2 - 64))
        bl.store(out + 16 + i, bl.load(bl.where(i % 2 == 0, source + i, source + 100 - i)))
        bl.store(out + 24 + i, bl.load(source.to(bl.pointer_type(bl.int16)) + 2 * i))
        bl.store(addresses + i, (source + i).to(bl.int64) - source.to(bl.int64))

    a, picks = np.arange(256, dtype=np.int32), np.array([0, 255, 128, 127, 6, 200, 2, 2], np.uint8)
    addresses, out, i = np.zeros(8, np.int64), np.zeros((4, 8), np.int32), np.arange(8)
    gather[1](a, picks, addresses, out)
    halves = np.trunc(picks.view(np.int8) / 2)
    np.testing.assert_array_equal(out, [picks, 191 + halves, np.where(i % 2, 100 - i, i), i])
    np.testing.assert_array_equal(addresses, 4 * i)


def test_a_load_ends_before_a_store_to_the_same_memory_begins(backend):
    @blockdsl.kernel
    def shift_twice(source, target, N: bl.constexpr):
        i = bl.arange(0, N)
        for _ in range(2):
            block = bl.load(source + i)
            bl.debug_barrier()
            bl.store(target + i, block)
            bl.debug_barrier()

    a = np.arange(513, dtype=np.int32)
    shift_twice[1](a, a[1:], 512)
    np.testing.assert_array_equal(a, np.maximum(np.arange(513) - 2, 0))


def test_offsets_keep_64_bits_and_dead_lanes_may_point_anywhere(backend):
    @blockdsl.kernel
    def reach(source, out, far):
        i = bl.arange(0, 8)
        bl.store(out + i, bl.load(source - far + (far + i)))
        bl.store(out + 8 + i, bl.load(source - 2**31 + (i.to(bl.uint32) + 2**31)))
        wild = bl.where(i < 3, i, i * far)
        bl.store(out + 16 + wild, bl.load(source + wild, i < 3, other=-i), i < 3)

    out = np.zeros(20, np.int16)
    reach[1](np.arange(1, 9, dtype=np.int16), out, 2**33 + 5)
    np.testing.assert_array_equal(out, [*range(1, 9), *range(1, 9), 1, 2, 3, 0])


def test_code_for_aligned_arguments_is_not_reused_for_others(backend):
    @blockdsl.kernel
    def copy_rows(source, target, stride, n):
        column = bl.arange(0, 128)
        at = bl.arange(0, 4)[:, None] * stride + column
        bl.store(target + at, bl.load(source + at, column < n), column < n)

    a = sample(np.int16, 1024)
    for start, stride, n in [(0, 128, 112)] * 3 + [(1, 128, 112), (0, 129, 112), (0, 128, 111)]:
        b, wanted = np.zeros_like(a), np.zeros_like(a)
        copy_rows[1](a[start:], b[start:], stride, n)
        at = start + np.arange(4)[:, None] * stride + np.arange(n)
        wanted[at] = a[at]
        assert_same(b, wanted)


def test_no_load_is_prefetched_past_the_store_that_feeds_it(backend):
    @blockdsl.kernel
    def powers(chain, n):
        at = row_major((32, 32))
        factor = bl.load(chain + at)
        for k in bl.range(n, num_stages=3):
            bl.store(chain + (k + 1) * 1024 + at, bl.load(chain + k * 1024 + at) @ factor)
            bl.debug_barrier()

    chain = np.zeros((5, 32, 32), np.float16)
    chain[0] = np.roll(np.eye(32), 1, 0) * 2
    powers[1](chain, 4)
    np.testing.assert_array_equal(chain, [np.roll(np.eye(32), k, 0) * 2**k for k in range(1, 6)])


def test_a_store_casts_and_broadcasts_its_value(backend):
    @blockdsl.kernel
    def fill(flags, halves):
        i = bl.arange(0, 4)
        bl.store(flags + i, i * 128)
        bl.store(halves + i[:, None] * 4 + i, i / 3, mask=(i != 2)[:, None])

    flags, halves = np.zeros(4, bool), np.ones((4, 4), np.float16)
    fill[1](flags, halves)
    np.testing.assert_array_equal(flags.view(np.uint8), [0, 1, 1, 1])
    thirds = (np.arange(4) / 3).astype(np.float16)
    np.testing.assert_array_equal(halves, [thirds, thirds, np.ones(4), thirds])


ATOMICS = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@blockdsl.kernel
def collide(cells, values, KINDS: bl.constexpr, SEM: bl.constexpr, SCOPE: bl.constexpr):
    i = bl.program_id(0) * 16 + bl.arange(0, 16)
    for row, kind in enumerate(KINDS):
        atomic = getattr(bl, "atomic_" + kind)
        atomic(cells + row * 4 + i % 4, bl.load(values + i), i % 5 != 0, sem=SEM, scope=SCOPE)


@pytest.mark.parametrize(
    ("dtype", "count", "sem", "scope"),
    [
        (np.int32, 6, None, None),
        (np.uint32, 6, "relaxed", "sys"),
        (np.int64, 6, "acquire", "gpu"),
        (np.uint64, 6, "release", None),
        (np.float32, 3, "acq_rel", None),
        (np.float64, 3, "relaxed", None),
        (np.float16, 1, None, None),
        (bfloat16, 1, "relaxed", None),
    ],
)
def test_each_colliding_lane_takes_effect_once(backend, dtype, count, sem, scope):
    limit, kinds = None if count == 6 else 5, tuple(ATOMICS)[:count]
    cells, values = sample(dtype, (count, 4), limit=limit), sample(dtype, 48, 1, limit)
    wanted, i = cells.copy(), np.flatnonzero(np.arange(48) % 5)
    for row, kind in zip(wanted, kinds):
        ATOMICS[kind].at(row, i % 4, values[i])
    collide[3](cells, values, kinds, sem, scope)
    assert_same(cells, wanted)


def test_bools_are_loaded_and_stored_atomically(backend):
    @blockdsl.kernel
    def negate(flags):
        at = flags + bl.arange(0, 4)
        bl.atomic_store(at, ~bl.atomic_load(at))

    flags = np.array([0, 1, 2, 0], np.uint8)
    negate[1](flags.view(bool))
    assert flags.tolist() == [1, 0, 0, 1]


def test_caching_advice_has_several_spellings():
    @blockdsl.kernel
    def copy(x, CACHE: bl.constexpr, EVICT: bl.constexpr):
        bl.store(x + 1, bl.load(x, cache_modifier=CACHE, eviction_policy=EVICT))

    def code(*advice):
        return copy.compile(np.zeros(2), *advice, target="sm_80").asm["uops"]

    assert code("none", "evict_normal") == code("", None) != code("cg", "") == code(".cg", "")


@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.uint64], ids=name)
def test_atomics_give_the_old_value(backend, dtype):
    @blockdsl.kernel
    def swap(cells, seen):
        i = bl.arange(0, 8)
        bl.store(seen + i, bl.atomic_cas(cells + i, i & 6, 20 + i))
        bl.store(seen + 8 + i, bl.atomic_load(cells + i, mask=i < 7))
        if cells.dtype.element_ty.itemsize > 2:
            bl.store(seen + 16 + i, (cells + i).atomic_xchg(40, i > 0))
        bl.atomic_store(cells + i, 50, mask=i > 3, scope="cta")

    i = np.arange(8)
    cells, seen = i.astype(dtype), np.zeros((3, 8), dtype)
    swap[1](cells, seen)
    swapped, wide = np.where(i % 2, i, 20 + i), cells.itemsize > 2
    np.testing.assert_array_equal(seen, [i, swapped * (i < 7), swapped * (i > 0) * wide])
    np.testing.assert_array_equal(cells, np.select([i > 3, (i > 0) & wide], [50, 40], swapped))


def test_colliding_lanes_get_distinct_old_values_and_floats_order_across_signs(backend):
    @blockdsl.kernel
    def race(counter, tickets, cells, values):
        i = bl.arange(0, 64)
        bl.store(tickets + i, bl.atomic_add(counter + i * 0, 1, mask=i % 2 == 0))
        j = bl.arange(0, 16)
        value = bl.load(values + j % 4)
        bl.store(cells + 32 + j, bl.atomic_max(cells + j, value))
        bl.atomic_min(cells + 16 + j, value)

    values = np.array([-np.inf, -2, -0.0, 1], np.float32)
    cells, tickets = np.tile(values.repeat(4), 3), np.zeros(64, np.int32)
    race[1](np.ones(1, np.int32), tickets, cells, values)
    assert sorted(tickets[::2]) == list(range(1, 33)) and not tickets[1::2].any()
    old, new = values.repeat(4), np.tile(values, 4)
    assert_same(cells.reshape(3, 16), [np.maximum(old, new), np.minimum(old, new), old])


def test_a_scalar_atomic_happens_once_and_a_lock_excludes(backend):
    @blockdsl.kernel
    def accumulate(counter, tickets, lock, total):
        bl.store(tickets + bl.program_id(0), bl.atomic_add(counter, 1))
        while bl.atomic_cas(lock, 0, 1) == 1:
            pass
        i = bl.arange(0, 64)
        bl.store(total + i, bl.load(total + i) + i)
        bl.debug_barrier()
        bl.atomic_xchg(lock, 0)

    counter, tickets, lock, total = (np.zeros(size, np.int32) for size in (1, 6, 1, 64))
    accumulate[6](counter, tickets, lock, total)
    assert sorted(tickets) == list(range(6))
    np.testing.assert_array_equal(total, 6 * np.arange(64))


def test_polling_waits_for_earlier_programs_or_times_out(backend):
    @blockdsl.kernel
    def relay(flags, values, seen):
        pid, i = bl.program_id(0), bl.arange(0, 4)
        bl.atomic_poll(flags + pid, 1)
        bl.store(values + pid + 1, bl.load(values + pid) * 2)
        bl.atomic_store(flags + pid + 1, 1)
        if pid == 2:
            bl.store(seen + i, (flags + i + 2).atomic_poll(1, "relaxed", timeout_ns=100))

    flags, values, seen = np.eye(1, 6, dtype=np.int32), np.ones(4, np.int32), np.zeros(4, bool)
    relay[3](flags, values, seen)
    assert (values.tolist(), seen.tolist()) == ([1, 2, 4, 8], [True, True, False, False])


def test_hints_change_no_value(backend):
    @blockdsl.kernel
    def repeat(source, target, start):
        bl.assume(start >= 0)
        i = bl.max_contiguous(bl.multiple_of(start + bl.arange(0, 64), 8), 64)
        bl.store(target + i, bl.load(source + bl.max_constancy(i // 4, 4)))

    target = np.zeros(72, np.int32)
    repeat[1](np.arange(18, dtype=np.int32), target, 8)
    np.testing.assert_array_equal(target[8:], np.arange(8, 72) // 4)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("no meaning without `mask`", lambda p: bl.load(p, other=1)),
        ("mask must be of type int1", lambda p: bl.load(p, bl.program_id(0))),
        ("does not broadcast to shape ()", lambda p: bl.store(p, bl.arange(0, 4))),
        ("a pointer is needed", lambda p: bl.load(bl.program_id(0))),
        ("cache_modifier cannot be '.wb'", lambda p: bl.load(p, cache_modifier=".wb")),
        ("`atomic_and` cannot take fp32", lambda p: bl.atomic_and(p, 1)),
        ("sem cannot be 'release'", lambda p: bl.atomic_load(p, sem="release")),
        ("waits on integers", lambda p: bl.atomic_poll(p, 1)),
    ],
)
def test_refusals(message, function):
    refused(message, function)


@blockdsl.kernel
def extremes(x, cells, old):
    i = bl.arange(0, 64)
    value = bl.load(x + bl.program_id(0) * 64 + i)
    bl.atomic_max(cells + i % 3, value, i != 5)
    bl.atomic_min(cells + 3 + i % 3, value, i != 5)
    bl.store(old + bl.program_id(0), bl.atomic_max(cells + 6 + bl.program_id(0), 2.0))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16], ids=name)
def test_atomic_extremes_of_halves(backend, dtype):
    x = sample(dtype, (2, 64))
    x[:, 2::3], x[:, 5] = -abs(x[:, 2::3]), 99
    cells, old = np.array([-50] * 3 + [50] * 3 + [-1, 3], dtype), np.zeros(2, dtype)
    extremes[2](x, cells, old)
    groups = [x[:, [i for i in range(at, 64, 3) if i != 5]] for at in range(3)]
    wanted = [*(group.max() for group in groups), *(group.min() for group in groups), 2, 3]
    assert_same(cells, np.array(wanted, dtype))
    assert old.tolist() == [-1, 3]

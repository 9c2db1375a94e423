"""Random numbers, against the known answers of the Random123 library and NumPy's Philox."""

import numpy as np

import blockdsl.language as bl
from tests.language.harness import check, refused


def philox(seed, offset):
    """Philox 4x32-10 in Python integers."""
    words, key = [offset % 2**32, offset >> 32, 0, 0], [seed % 2**32, (seed >> 32) % 2**32]
    for _ in range(10):
        p, q = divmod(0xD2511F53 * words[0], 2**32), divmod(0xCD9E8D57 * words[2], 2**32)
        words = [q[0] ^ words[1] ^ key[0], q[1], p[0] ^ words[3] ^ key[1], p[1]]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return words


def test_the_reference_gives_the_known_answer():
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_seeds_and_offsets_of_each_width(backend):
    narrow, wide = np.array([0, 1, -1, 2**31 - 1], np.int32), np.array([0, 5, 2**32, 2**40 + 3])

    def cases(x, y, seed):
        for at, offsets, key in [(x, narrow.view(np.uint32), -7), (y, wide, -7)]:
            wanted = np.array([philox(key, int(offset)) for offset in offsets], np.uint32)
            yield from zip(bl.randint4x(seed, at), wanted.T)
        yield bl.randint(42, 0), np.uint32(0x9CEAF053)
        yield bl.randint(2**40 + 1, x[1]), np.uint32(philox(2**40 + 1, 1)[0])
        yield bl.rand(0, x[:2]), np.array([0.7980929, 0.05551759], np.float32)

    check(cases, narrow, wide, np.int32(-7))


def test_uniform_and_normal(backend):
    words = np.array([philox(3, offset) for offset in range(64)], np.uint32).T.view(np.int32)
    u = np.where(words < 0, ~words, words).astype(np.float32) * np.float32(4.6566127342e-10)
    radius, angle = np.sqrt(-2 * np.log(u[::2])), np.float32(2 * np.pi) * u[1::2]
    normal = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).reshape(4, 64)
    extremes = np.array([0, -1, 2**63 - 1, -(2**63)])

    def cases(x):
        at = bl.arange(0, 64)
        yield from zip(bl.rand4x(3, at), u)
        for block, wanted in zip(bl.randn4x(3, at), normal):
            yield block, wanted, 1e-5
        yield bl.randn(3, at), normal[0], 1e-5
        yield bl.uint_to_uniform_float(x), np.float32([0, 0, 1 - 2**-23, 1 - 2**-23])
        top = (x >> 32).to(bl.int32)
        yield bl.uint_to_uniform_float(top), np.float32([0, 0, 1 - 2**-24, 1 - 2**-24])

    check(cases, extremes)


def test_philox_of_64_bit_words_is_numpys(backend):
    wanted = np.random.Philox(counter=0, key=12345).random_raw(16).reshape(4, 4)

    def cases(counter):
        yield from zip(bl.philox(12345, counter, 0, 0, 0), wanted.T)

    check(cases, np.arange(1, 5))


def test_threefry_gives_the_known_answers(backend):
    seeds = np.array([0, 2**64 - 1, 0x03707344_13198A2E, 0], np.uint64)
    counters = np.array([[0, 2**32 - 1, 0x243F6A88, 0], [0, 2**32 - 1, 0x85A308D3, 0]], np.uint32)
    first = np.array([0x6B200159, 0x1CB996FC, 0xC4923A9C, 0x6B200159], np.uint32)
    second = np.array([0x99BA4EFE, 0xBB002BE7, 0x483DF7A0, 0x99BA4EFE], np.uint32)

    def cases(seed, c0, c1):
        yield from zip(bl.threefry(seed, c0, c1), (first, second))

    check(cases, seeds, *counters)


def test_a_seed_must_be_an_integer():
    refused("a seed must be an integer", lambda p: bl.rand(0.5, 0))

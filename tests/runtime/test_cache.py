"""The disk cache gives back what is the same, and survives whatever happens to its folder."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from blockdsl.runtime import cache
from tests.kernel_files import load_module

TEXT = """
GAIN = 3

@blockdsl.kernel
def helper(x):
    return x + 1

@blockdsl.kernel
def k(x):
    bl.store(x, helper(bl.load(x)) * GAIN)
"""
SCRIPT = "import numpy, user; x = numpy.ones(1); user.k[1](x); assert x[0] == 6"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKDSL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("BLOCKDSL_VERIFY")
    monkeypatch.delenv("BLOCKDSL_BACKEND", raising=False)
    return tmp_path / "cache"


def run(tmp_path, text=TEXT, **options):
    """The result, and whether any pass ran."""
    x = np.ones(1)
    compiled = load_module(tmp_path, text).k[1](x, **options)
    return x[0], len(compiled.stages) > 1


def test_the_same_kernel_is_loaded_and_any_other_is_compiled(tmp_path):
    assert [run(tmp_path), run(tmp_path)] == [(6, True), (6, False)]
    assert run(tmp_path, TEXT.replace("x + 1", "x + 10")) == (33, True)
    assert run(tmp_path, TEXT.replace("GAIN = 3", "GAIN = 400")) == (800, True)
    assert run(tmp_path, "\n" + TEXT) == (6, True)  # its faults are at other lines
    assert run(tmp_path, bounds_check=False) == (6, True)


def test_another_version_of_blockdsl_finds_nothing(tmp_path, monkeypatch):
    run(tmp_path)
    monkeypatch.setattr(cache, "version", lambda: b"another")
    assert run(tmp_path) == (6, True)


@pytest.mark.parametrize("damage", ["torn", "empty", "flipped", "foreign"])
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    run(tmp_path)
    (entry,) = cache.entries()
    data = entry.read_bytes()
    cache.store("other", "something else")
    (other,) = set(cache.entries()) - {entry}
    flipped = data[:900] + bytes([data[900] ^ 1]) + data[901:]
    damaged = {"torn": data[:900], "empty": b"", "flipped": flipped, "foreign": other.read_bytes()}
    entry.write_bytes(damaged[damage])
    assert [run(tmp_path), run(tmp_path)] == [(6, True), (6, False)]


def test_a_folder_that_cannot_be_made_only_costs_time(tmp_path, folder):
    folder.write_text("a file is in the way")
    assert [run(tmp_path), run(tmp_path)] == [(6, True), (6, True)]


def test_the_least_recently_used_entries_make_room(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 256 * 2500)
    for number in range(1500):
        cache.store(str(number), bytes(1000))
    assert sum(file.stat().st_size for file in cache.entries()) <= cache.MAX_BYTES
    assert cache.load("1499") == bytes(1000)


def start(tmp_path, prelude=""):
    return subprocess.Popen([sys.executable, "-B", "-c", prelude + SCRIPT], cwd=tmp_path)


def test_eight_processes_fill_one_cold_cache(tmp_path):
    load_module(tmp_path, TEXT)
    assert [process.wait() for process in [start(tmp_path) for _ in range(8)]] == [0] * 8
    assert [file.suffix for file in cache.entries()] == [".entry"]


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
@pytest.mark.parametrize("fate", ["full disk", "killed"])
def test_a_write_that_stops_halfway_leaves_no_entry(tmp_path, fate):
    """Past a file size limit a write fails; with the signal restored, the process dies in it."""
    load_module(tmp_path, TEXT)
    limit = "import resource, signal; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)); "
    die = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
    die += "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); "
    killed = fate == "killed"
    assert start(tmp_path, limit + die * killed).wait() == -signal.SIGXFSZ * killed
    assert [file.suffix for file in cache.entries()] == [".partial"] * killed
    assert start(tmp_path).wait() == 0


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_the_folder_is_its_owners_alone_and_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("BLOCKDSL_CACHE_DIR", "~/deep/cache")
    mask = os.umask(0)
    try:
        cache.store("key", 1)
    finally:
        os.umask(mask)
    (entry,) = cache.entries()
    assert entry.parents[1] == tmp_path / "deep" / "cache"
    assert [x.stat().st_mode & 0o777 for x in (entry, *entry.parents[:2])] == [0o600, 0o700, 0o700]


@pytest.mark.skipif(sys.platform != "linux", reason="each system has its own place")
def test_the_default_folder_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("BLOCKDSL_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    for base, wanted in (("", ".cache"), ("~/other", "other")):
        monkeypatch.setenv("XDG_CACHE_HOME", base)
        assert cache.directory() == tmp_path / wanted / "blockdsl"

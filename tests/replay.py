"""Shows whether a change alters any generated code: `make replay BASE=<commit>`.

It runs the commit's tests and the working tree's, each with its own package. As a pytest plugin, it
keeps the code of everything that a test compiles, in build/replay/. A commit's is kept for the next
run. Further arguments go to pytest, in place of the default ones.
"""

import argparse
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
BACKENDS = ["cpu", "sim:sm_80", "sim:sm_90a", "sim:gfx942", "sim:gfx1100"]
ALL_TESTS = ["tests", "--ignore=tests/peers", *(f"--backend={name}" for name in BACKENDS)]
OUTPUT = "BLOCKDSL_REPLAY_OUTPUT"

# What says where the source is: line tables, and the text and line of a failed assertion. The
# numbers of LLVM's other metadata follow those of the line table.
PLACES = re.compile(
    r"^\s*\.(loc|file) .*\n|^!\d+ = .*!DI.*\n|, !dbg !\d+|^\.global .*\.b8 \$text.*\n"
    r"|^\s*st\.param\.b32 \[\$argument2\], .*\n|(?<=!)\d+",
    re.MULTILINE,
)


def note(kernel=None, digest=None):
    """A test is known by its name alone, so that it may move to another file."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "").partition("::")[2].rpartition(" ")[0]
    with open(Path(os.environ[OUTPUT], "index.jsonl"), "a", encoding="utf-8") as index:
        print(json.dumps([test, kernel, digest]), file=index)


def pytest_runtest_call():
    note()


def pytest_configure(config):
    from blockdsl.runtime.compiled import CompiledKernel

    build, folder = CompiledKernel.__init__, Path(os.environ[OUTPUT])

    def noting(self, *args):
        build(self, *args)
        text = getattr(self.binary, "ptx", None) or getattr(self.binary, "llir", None)
        if text is not None:
            code = PLACES.sub("", text).encode()
            digest = hashlib.sha256(code).hexdigest()[:16]
            (folder / f"{digest}.txt").write_bytes(code)
            note(f"{self.name} on {self.target}", digest)

    CompiledKernel.__init__ = noting


def record(tree, folder, pytest_args):
    """Run the tests of `tree` with its own package, and keep their code in `folder`."""
    partial = folder.with_suffix(".partial")
    for old in (partial, folder):
        shutil.rmtree(old, ignore_errors=True)
    partial.mkdir(parents=True)
    (partial / "index.jsonl").touch()
    shutil.copy(__file__, partial / "replay_plugin.py")  # both sides use this version of it
    command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "-p", "replay_plugin"]
    paths = os.pathsep.join(map(str, (tree, partial)))
    environment = os.environ | {OUTPUT: str(partial), "PYTHONPATH": paths}
    if subprocess.run([*command, *pytest_args], cwd=tree, env=environment).returncode:
        print(f"Not every test of {tree} passed, so some kernels may be missing.")
    partial.rename(folder)


def record_commit(name, pytest_args):
    def git(*args):
        return subprocess.check_output(["git", *args], cwd=ROOT)

    commit = git("rev-parse", "--short", f"{name}^{{commit}}").decode().strip()
    method = hashlib.sha256(repr((pytest_args, PLACES.pattern)).encode()).hexdigest()[:8]
    folder = ROOT / "build" / "replay" / f"{commit}-{method}"
    if not folder.exists():
        tree = folder.with_suffix(".tree")
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as files:
            files.extractall(tree, filter="data")
        record(tree, folder, pytest_args)
        shutil.rmtree(tree)
    return folder


def read(folder):
    """The tests that ran, and for each listing's digest the first test and kernel that made it."""
    tests, listings = set(), {}
    for line in (folder / "index.jsonl").read_text(encoding="utf-8").splitlines():
        test, kernel, digest = json.loads(line)
        tests.add(test)
        if kernel:
            listings.setdefault(digest, (test, kernel))
    return tests, listings


def compare(old_folder, new_folder):
    """Whether every listing of the commit was made again, unless its test has gone.

    Which test first compiles a shared kernel depends on their order, so any test may make it.
    """
    (_, before), (tests, after) = read(old_folder), read(new_folder)
    lost = [digest for digest in before if digest not in after]
    changed = [digest for digest in lost if before[digest][0] in tests]
    added = {origin: digest for digest, origin in after.items() if digest not in before}
    for digest in sorted(changed, key=before.get):
        print("changed: {}: {}".format(*before[digest]))
        print(f"  was {old_folder}/{digest}.txt")
        if before[digest] in added:
            print(f"  now {new_folder}/{added[before[digest]]}.txt")
    compared = len(before) - len(lost) + len(changed)
    print(f"{len(changed)} of {compared} listings changed")
    print(f"{len(before) - compared} were not compared, since their tests have gone")
    return compared and not changed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="the commit to compare the working tree with")
    options, pytest_args = parser.parse_known_args()
    old_folder = record_commit(options.base, pytest_args or ALL_TESTS)
    new_folder = old_folder.with_name("working-tree")
    record(ROOT, new_folder, pytest_args or ALL_TESTS)
    return 0 if compare(old_folder, new_folder) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Shows whether a change alters any generated code: `make replay BASE=<commit>`.

It runs the kernel tests of the working tree twice, with the package from the working tree and from
the commit. As a pytest plugin, it notes a hash of the code of everything that each test compiles.
"""

import argparse
import collections
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SUITES = ["tests/language", "tests/frontend", "tests/backends", "tests/simt", "tests/ops"]
BACKENDS = ["cpu", "sim:sm_80", "sim:sm_90a", "sim:gfx942"]
OUTPUT = "BLOCKDSL_REPLAY_OUTPUT"


def digest(code):
    """Of the code, less its strings' bytes and its files' folders: those differ from run to run."""
    code = re.sub(r"^\.b8 .*|^\.global .*\.b8 .*", "", code, flags=re.M)
    return hashlib.sha256(re.sub(r'"[^"\n]*/', '"', code).encode()).hexdigest()


def pytest_configure(config):
    from blockdsl.runtime.compiled import CompiledKernel

    build = CompiledKernel.__init__

    def noting(self, *args):
        build(self, *args)
        code = getattr(self.binary, "ptx", None) or getattr(self.binary, "llir", None)
        if code is not None:
            with open(os.environ[OUTPUT], "a", encoding="utf-8") as output:
                print(json.dumps([f"{self.name} on {self.target}", digest(code)]), file=output)

    CompiledKernel.__init__ = noting


def record(package_root, folder, pytest_args):
    """The hashes of each kernel's variants, with `blockdsl` imported from `package_root`."""
    folder.mkdir()
    (folder / "blockdsl").symlink_to(package_root / "blockdsl")
    output = folder / "hashes.jsonl"
    output.touch()
    command = [sys.executable, "-P", "-m", "pytest", "-q", "-n", "auto", "-p", "tests.replay"]
    command += ["-o", f"pythonpath={folder} {ROOT}", *pytest_args]
    paths = os.pathsep.join(map(str, (folder, ROOT)))
    subprocess.run(command, cwd=ROOT, env=os.environ | {OUTPUT: str(output), "PYTHONPATH": paths})
    hashes = collections.defaultdict(set)
    for name, value in map(json.loads, output.read_text().splitlines()):
        hashes[name].add(value)
    return hashes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="the commit to compare the working tree with")
    options, pytest_args = parser.parse_known_args()
    pytest_args = pytest_args or [*SUITES, *(f"--backend={name}" for name in BACKENDS)]
    archive = subprocess.check_output(["git", "archive", options.base, "blockdsl"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder / "base", filter="data")
        before = record(folder / "base", folder / "before", pytest_args)
        after = record(ROOT, folder / "after", pytest_args)
    changed = sorted(name for name in {*before, *after} if before[name] != after[name])
    for name in changed:
        print(f"changed: {name}")
    variants = sum(map(len, after.values()))
    print(f"{len(changed)} of {len(after)} kernels changed; {variants} variants compared")
    return 1 if changed or not variants else 0


if __name__ == "__main__":
    sys.exit(main())

"""Each folder imports only those below it, as docs/internals/architecture.md lists them."""

import ast
import graphlib
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import blockdsl

ROOT = Path(blockdsl.__file__).parent
BASE = ["errors", "forks", "private_apis"]
CORE = [
    *BASE,
    "ir",
    "language",
    "frontend",
    "analysis",
    "passes",
    "libm",
    "gpu",
    "sim",
    "backends",
    "runtime",
]
MAY_IMPORT = {name: CORE[: position + 1] for position, name in enumerate(CORE)} | {
    "analysis": [*BASE, "ir", "analysis"],
    "passes": [*BASE, "ir", "analysis", "passes"],
    "libm": [*BASE, "ir", "analysis", "passes", "libm"],
    "gpu": [*BASE, "ir", "analysis", "passes", "libm", "gpu"],
    "sim": [*BASE, "ir.dtypes", "sim"],
}
# `Kernel.explain` imports its page when it is called.
EXCEPTIONS = {("runtime/kernel.py", "tools.explain.report")}
APART = {"backends": ["cpu", "nvidia", "amd", "interpreter"], "sim": ["ptx", "amdgpu"]}


def imports(path):
    return imports_in(ast.parse(path.read_text(encoding="utf-8")))


def imports_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", CORE)
def test_layer_imports_nothing_above_it(layer):
    paths = [*ROOT.glob(f"{layer}/**/*.py"), *ROOT.glob(f"{layer}.py")]
    assert paths
    allowed = tuple(f"{name}." for name in MAY_IMPORT[layer])
    wrong = {
        (path.relative_to(ROOT).as_posix(), inner)
        for path in paths
        for name in imports(path)
        if name.split(".")[0] == "blockdsl"
        and not f"{(inner := name.partition('.')[2])}.".startswith(allowed)
    }
    assert wrong <= EXCEPTIONS


@pytest.mark.parametrize("family", APART)
def test_siblings_share_code_only_through_what_is_below_them(family):
    wrong = [
        (path.relative_to(ROOT).as_posix(), name)
        for own, other in itertools.permutations(APART[family], 2)
        for path in ROOT.glob(f"{family}/{own}/**/*.py")
        for name in imports(path)
        if name.startswith(f"blockdsl.{family}.{other}.")
    ]
    assert all((ROOT / family / name).is_dir() for name in APART[family])
    assert wrong == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports for annotations count, and those inside a function do not."""
    paths = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
        for path in ROOT.glob("**/*.py")
        if path.relative_to(ROOT).parts[0] in ("analysis", "gpu", "backends", "runtime")
    }
    graph = {}
    for module, path in paths.items():
        tree = ast.parse(path.read_text("utf-8"))
        outer = [x for x in tree.body if not isinstance(x, ast.FunctionDef | ast.ClassDef)]
        names = list(imports_in(ast.Module(outer, [])))
        graph[module] = {*names, *(name.rpartition(".")[0] for name in names)} & paths.keys()
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()


def test_no_module_imports_a_private_name_of_another():
    private = [
        (path.relative_to(ROOT).as_posix(), name)
        for path in ROOT.glob("**/*.py")
        for name in imports(path)
        if re.fullmatch(r"blockdsl\..*\._[^_].*", name)
    ]
    assert private == []


def test_no_module_has_a_lock_that_a_forked_child_could_find_held():
    """forks.py has what to use instead."""
    locking = r"functools(\.| import .*)cached_property|threading\.R?Lock\(\)"
    found = [path for path in ROOT.glob("**/*.py") if re.search(locking, path.read_text("utf-8"))]
    assert found == [ROOT / "forks.py"]


def test_importing_blockdsl_loads_no_heavy_library():
    heavy = {"torch", "triton", "llvmlite", "ml_dtypes", "cuda", "rocm", "tqdm", "tabulate"}
    script = "import sys, blockdsl; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "blockdsl.language" in loaded
    assert not heavy.intersection(loaded)

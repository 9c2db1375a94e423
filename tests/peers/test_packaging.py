"""A wheel and a Git URL each install into a clean environment, and work away from the checkout.

pip fetches the dependencies. PACKAGING_PYTHON picks another Python for the environments.
"""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jedi
import pytest

import blockdsl
import blockdsl.language as bl

ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("PACKAGING_PYTHON", sys.executable)
PIP = (sys.executable, "-m", "pip", "--quiet")

# The second launch of a kind leaves a recipe, and the third runs the native dispatcher on it.
USE = """
import sys
from pathlib import Path

import blockdsl
from benchmarks.workloads import cases

package = Path(blockdsl.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()

for make in cases.SMALL.values():
    case = make()
    before = case.out.copy()
    for _ in range(3):
        case.out[...] = before
        case.run()
        case.check()
    assert case.kernel._fast.guard_sets

case = next(iter(cases.SMALL.values()))()
for target, load in (("sm_90a", "ld.global"), ("gfx942", "buffer_load")):
    assert load in case.kernel.explain(*case.args, **case.meta, target=target)._repr_html_()
"""


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy of the working tree, committed, so that a build leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def environment(request, repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        run(*PIP, "wheel", "--no-deps", repository, cwd=folder)
        (source,) = folder.glob("blockdsl-*-py3-none-any.whl")
    run(PYTHON, "-m", "venv", "--without-pip", "venv", cwd=folder)
    run(*PIP, "--python", "venv/bin/python", "install", "--no-compile", source, cwd=folder)
    return folder / "venv"


def test_every_file_of_the_package_is_installed(environment, repository):
    (site,) = environment.glob("lib/python*/site-packages")

    def files(folder):
        found = (path for path in (folder / "blockdsl").rglob("*") if path.is_file())
        return {path.relative_to(folder) for path in found if path.suffix != ".pyc"}

    assert files(site) == files(repository)
    assert not {"tests", "benchmarks", "tutorials"} & {path.name for path in site.iterdir()}


def test_kernels_run(environment, tmp_path):
    shutil.copytree(ROOT / "benchmarks/workloads", tmp_path / "benchmarks/workloads")
    (tmp_path / "use.py").write_text(USE)
    run(environment / "bin/python", "use.py", cwd=tmp_path)


def test_command_runs(environment, tmp_path):
    assert "sm_90a" in run(environment / "bin/blockdsl", "info", cwd=tmp_path)


@pytest.mark.parametrize("module", [bl, blockdsl], ids=lambda module: module.__name__)
def test_editors_show_signatures_and_docs(module):
    """jedi reads the source, as editors do. It drops a `*args` that is only passed on."""
    functions = {name: getattr(module, name) for name in module.__all__}
    functions = {name: value for name, value in functions.items() if inspect.isfunction(value)}
    assert functions
    wrong = {}
    for name, function in functions.items():
        call = f"import {module.__name__}\n{module.__name__}.{name}("
        overloads = jedi.Script(call, project=jedi.Project(ROOT)).get_signatures()
        shown = {parameter.name for overload in overloads for parameter in overload.params}
        documented = overloads and all(overload.docstring(raw=True) for overload in overloads)
        hidden = any(parameter.startswith("_") for parameter in shown)
        if shown != set(inspect.signature(function).parameters) or hidden or not documented:
            wrong[name] = shown
    assert wrong == {}


def test_editors_complete_the_methods_of_a_block():
    methods = dict(inspect.getmembers(bl.tensor, inspect.isfunction))
    methods = {name: value for name, value in methods.items() if not name.startswith("_")}
    block = "import blockdsl.language as bl\nbl.arange(0, 8)."
    chained = jedi.Script(f"{block}to(bl.float32).exp().", project=jedi.Project(ROOT))
    offered = {completion.name for completion in chained.complete()}
    assert {"sum", "to"} <= methods.keys() <= offered
    for name, function in methods.items():
        (shown,) = jedi.Script(f"{block}{name}(", project=jedi.Project(ROOT)).get_signatures()
        parameters = list(inspect.signature(function).parameters)
        assert [parameter.name for parameter in shown.params] == parameters[1:], name
        assert shown.docstring(raw=True) == inspect.getdoc(function), name

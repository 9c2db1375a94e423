"""The text that is compiled is the text that Python made the function from, whatever is saved."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import zipfile

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.kernel_files import HEADER, load_module

FACTORY = """
def make_{0}():
    @blockdsl.kernel
    def k(x):
        n = -7
        bl.store(x, {1} + n // 7)
    return k
"""
TEXT = FACTORY.format("one", 2) + FACTORY.format("two", 3)
TOP_LEVEL = "@blockdsl.kernel\ndef top(x):\n    bl.store(x, 5)\n"
# Each edit, and whether the function that runs is still in the file after it.
EDITS = {
    "another function moves to its line": (lambda text: "# note\n" * 7 + text, True),
    "a line is added above": (lambda text: "\n" + text, True),
    "a line is dropped above": (lambda text: text.replace("\n\n", "\n", 1), True),
    "a constant": (lambda text: text.replace("3 +", "9 +"), False),
    "a constant's type": (lambda text: text.replace("n // 7", "n // 7."), False),
    "an annotation": (lambda text: text.replace("n = ", "n: bl.constexpr = "), False),
    "the function is dropped": (lambda text: text.partition("def make_two")[0], False),
    "half saved": (lambda text: text[: text.index("3 +")], False),
    "not Python": (lambda text: "\t'''(" * 99, False),
}


@pytest.fixture(autouse=True)
def on_the_interpreter():
    with blockdsl.use_backend("interpreter"):
        yield


def result_of(kernel):
    x = np.zeros(1, np.int32)
    kernel[1](x)
    return x[0]


@pytest.mark.parametrize("edit", EDITS)
def test_a_factory_finds_its_own_text_or_refuses(edit, tmp_path):
    module, (change, is_still_there) = load_module(tmp_path, TEXT), EDITS[edit]
    (tmp_path / "user.py").write_text(change(HEADER + TEXT))
    if is_still_there:
        assert (result_of(module.make_one()), result_of(module.make_two())) == (1, 2)
    else:
        with pytest.raises(blockdsl.CompilationError, match="`k` has changed since Python read"):
            result_of(module.make_two())


@pytest.mark.parametrize("edit", EDITS)
def test_any_earlier_kernel_of_the_file_keeps_the_text_for_a_factory(edit, tmp_path):
    module = load_module(tmp_path, TEXT + TOP_LEVEL)
    (tmp_path / "user.py").write_text(EDITS[edit][0](HEADER + TEXT))
    assert (result_of(module.make_two()), result_of(module.top)) == (2, 5)


def test_an_edit_during_the_import_is_not_compiled(tmp_path):
    edit = "import pathlib\nme = pathlib.Path(__file__)\n"
    edit += "me.write_text(me.read_text().replace('x, ' + '5', 'x, 66'))\n"
    with pytest.raises(blockdsl.CompilationError, match="has changed"):
        result_of(load_module(tmp_path, edit + TOP_LEVEL).top)


@pytest.mark.parametrize("has_pyc", [False, True])
def test_a_reload_sees_an_edit_that_python_cannot(has_pyc, tmp_path, monkeypatch):
    """The size and the second are the same, so Python runs its cached bytecode if it has any."""
    monkeypatch.setattr(sys, "dont_write_bytecode", not has_pyc)
    file, modules = tmp_path / "user.py", []
    for value in (5, 6):
        file.write_text(HEADER + TOP_LEVEL.replace("5", str(value)))
        os.utime(file, (1e9, 1e9 + has_pyc * value / 10))
        spec = importlib.util.spec_from_file_location("user", file)
        modules.append(importlib.util.module_from_spec(spec))
        spec.loader.exec_module(modules[-1])
    assert [result_of(module.top) for module in modules] == [5, 6]


def test_a_module_in_an_archive(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "kernels.zip", "w") as archive:
        archive.writestr("zipped.py", HEADER + TEXT)
    monkeypatch.syspath_prepend(tmp_path / "kernels.zip")
    assert result_of(importlib.import_module("zipped").make_two()) == 2
    del sys.modules["zipped"]


def test_an_import_hook_may_instrument_the_code(tmp_path):
    class Instrumenting(importlib.machinery.SourceFileLoader):
        def source_to_code(self, data, path):
            return compile(data.replace(b"n = -7", b"n = int(-7)"), path, "exec")

    (file := tmp_path / "hooked.py").write_text(HEADER + TEXT)
    spec = importlib.util.spec_from_loader("hooked", Instrumenting("hooked", str(file)))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert result_of(module.make_two()) == 2


class TestInAClass:
    def test_pytest_rewrites_assertions_and_python_mangles_names(self):
        from blockdsl.language import math

        @blockdsl.kernel
        def k(x):
            __private = math.abs(-4)
            assert __private > 0, "positive"
            bl.store(x, __private)

        assert result_of(k) == 4

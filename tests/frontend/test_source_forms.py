"""Source as people really save it compiles the same, and errors still point at the right place."""

import subprocess
import sys

import numpy as np
import pytest

import blockdsl
from tests.kernel_files import load_module

PLAIN = """
@blockdsl.kernel
def k(out, SIZE: bl.constexpr):
    i = 0 + bl.arange(0, SIZE)
    if SIZE > 1:
        bl.store(out + i, i * 2)
"""
INDENTED = '''
class Holder:
    if True:
        @staticmethod
        @blockdsl.heuristics(
            {},
        )
        @blockdsl.kernel(
            do_not_specialize=["out"],  # def decoy():
        )
        def k(
            out,
            SIZE: "bl.constexpr",
        ):
            """A docstring
at column 0."""
# A comment at column 0.
            i = 0 + bl.arange(0, SIZE)
            bl.store(out + i, \\
  i * 2)
k = Holder.k
'''
NON_ASCII = """
@blockdsl.kernel
def größe(выход, SIZE: bl.constexpr):
    索引 = len("é😀") * 0 + bl.arange(0, SIZE)  # “quoted”
    bl.store(выход + 索引, 索引 * 2)
k = größe
"""
FORMS = {
    "crlf": (PLAIN, {"newline": "\r\n"}),
    "tabs": (PLAIN.replace("    ", "\t"), {}),
    "byte order mark": (PLAIN, {"encoding": "utf-8-sig"}),
    "no last newline": (PLAIN.rstrip(), {}),
    "form feed": ("\n\f" + PLAIN, {}),
    "indented": (INDENTED, {}),
    "non-ascii": (NON_ASCII, {"name": 'ядро "it\'s" {0}\\n%s.py'}),
}


@pytest.mark.parametrize("form", FORMS)
def test_form_compiles_and_locates_errors(backend, form, tmp_path):
    text, options = FORMS[form]
    k, out = load_module(tmp_path, text, **options).k, np.zeros(4, np.int32)
    k[(1,)](out, SIZE=4)
    assert out.tolist() == [0, 2, 4, 6]
    with pytest.raises(blockdsl.CompilationError) as caught:
        k[(1,)](out, SIZE=3)
    number = next(n for n, line in enumerate(text.split("\n"), 3) if "arange" in line)
    heading, quoted, carets = str(caught.value).split("\n")[:3]
    assert heading.startswith(f"{options.get('name', 'user.py')}:{number}: ")
    assert quoted[carets.index("^") : len(carets)] == "bl.arange(0, SIZE)"


def test_editing_the_file_after_import_changes_nothing(backend, tmp_path):
    k, out = load_module(tmp_path, PLAIN).k, np.zeros(4, np.int32)
    (tmp_path / "user.py").write_text("# gone\n")
    k[(1,)](out, SIZE=4)
    assert out.tolist() == [0, 2, 4, 6]


def test_a_kernel_defined_in_ipython(tmp_path):
    cells = [
        "import blockdsl, numpy as np, blockdsl.language as bl",
        PLAIN,
        "out = np.zeros(4, 'i4'); k[(1,)](out, 4); print(out)",
        "try: k[(1,)](out, 3)\nexcept blockdsl.CompilationError as error: print(error)",
    ]
    script = (
        "from IPython.core.interactiveshell import InteractiveShell\n"
        f"shell = InteractiveShell.instance(ipython_dir={str(tmp_path)!r})\n"
        f"for cell in {cells!r}: shell.run_cell(cell, store_history=True).raise_error()"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "[0 2 4 6]" in printed
    assert "Cell In[2]:3: block size 3" in printed
    assert "i = 0 + bl.arange(0, SIZE)" in printed


@pytest.mark.parametrize("separator", ["\n    x = x", ""], ids=["statements", "one expression"])
def test_a_long_chain_of_operations_needs_no_deep_recursion(separator, tmp_path):
    steps = 5000 if separator else 400  # Python's own parser limits one expression
    chain = (separator + " + 3 - bl.program_id(0)") * steps
    text = f"@blockdsl.kernel\ndef k(out):\n    x = bl.load(out){chain}\n    bl.store(out, x)\n"
    out = np.ones(1, np.int32)
    with blockdsl.use_backend("interpreter"):
        load_module(tmp_path, text).k[(1,)](out)
    assert out[0] == 1 + 3 * steps

"""Kernels made from text, in real files."""

import importlib.util

HEADER = "import blockdsl\nimport blockdsl.language as bl\n"


def load_module(folder, text, name="user.py", encoding="utf-8", newline="\n"):
    """Import `text`, which starts at line 3 of its file, after the usual imports."""
    path = folder / name
    path.write_text(HEADER + text, encoding, newline=newline)
    spec = importlib.util.spec_from_file_location("user", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

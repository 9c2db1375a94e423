"""The docs' code samples run, and print what the docs show.

A page's `python` blocks run in order as one script. An `output` block holds what the block before
it prints. `python -m tests.test_docs PAGE...` writes those blocks anew.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```output\n(.*?)^```\n)?", re.M | re.S)


def with_fresh_output(text):
    script = "".join(f"{match[1]}print(end='\\f')\n" for match in SAMPLE.finditer(text))
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "example.py").write_text(script, encoding="utf-8")
        environment = os.environ | {"BLOCKDSL_BACKEND": "cpu"}
        command = [sys.executable, "example.py"]
        printed = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    outputs = iter(printed.split("\f"))

    def refresh(match):
        output = next(outputs).rstrip("\n") + "\n"
        shown = "" if match[2] is None else f"\n```output\n{output}```\n"
        return f"```python\n{match[1]}```\n{shown}"

    return SAMPLE.sub(refresh, text)


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if SAMPLE.search(read(page)) and "import torch" not in read(page)],
    ids=lambda page: page.name,
)
def test_samples(page):
    assert with_fresh_output(read(page)) == read(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        path.write_text(with_fresh_output(read(path)), encoding="utf-8")

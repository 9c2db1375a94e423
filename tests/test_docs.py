"""The docs' code samples run and print what the docs show, and their links and paths are right.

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

from blockdsl.backends.amd.compile import AMD_PASSES
from blockdsl.backends.nvidia.compile import NVIDIA_PASSES

ROOT = Path(__file__).parents[1]
INTERNALS = ROOT / "docs/internals"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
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


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose_of(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.M | re.S)


def anchors_of(page):
    """Return the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page).lower(), re.M)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if SAMPLE.search(read(page)) and "import torch" not in read(page)],
    ids=name_of,
)
def test_samples(page):
    assert with_fresh_output(read(page)) == read(page)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (path, anchor)


def test_every_file_that_a_page_names_exists():
    """A name may leave out leading folders, as it does under a heading that gives them."""
    files = (
        path for top in ("blockdsl", "tests", "benchmarks") for path in (ROOT / top).rglob("*")
    )
    known = {f"/{name_of(path)}{'/' * path.is_dir()}" for path in (*files, *ROOT.glob("*/"))}
    known |= {f"/{name_of(INTERNALS)}/", "/example.py"}
    missing = [
        (name_of(page), name)
        for page in PAGES
        for name in re.findall(r"`(\w[\w/]*(?:\.py|/))`", prose_of(page))
        if not any(path.endswith(f"/{name}") for path in known)
    ]
    assert missing == []


def test_searching_for_a_glossary_term_finds_its_files():
    table = read(INTERNALS / "glossary.md").split("\n## ")[1]
    rows = re.findall(r"^\| ([^|]+) \|.*\| (`[^|]+`) \|$", table, re.M)
    assert len(rows) == table.count("\n| ") - 2  # all but the table's head
    missing = [
        (term, name)
        for term, names in rows
        for name in re.findall(r"`(.+?)`", names)
        if term.lower() not in read(ROOT / "blockdsl" / name).lower()
    ]
    assert missing == []


@pytest.mark.parametrize("name", ["gpu.md", "gemm.md"])
def test_every_gpu_pass_is_described(name):
    prose = prose_of(INTERNALS / name)
    assert [x.name for x in (*AMD_PASSES, *NVIDIA_PASSES) if f"`{x.name}`" not in prose] == []


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        path.write_text(with_fresh_output(read(path)), encoding="utf-8")

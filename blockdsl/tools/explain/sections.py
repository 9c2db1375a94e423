"""The parts of a report's summary, and the summary as plain text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_WIDTH = 100

Row = tuple[Any, ...]  # a `Location` or None, and then a string for each column


class Section(NamedTuple):
    """A heading, any words of introduction, and a table whose rows belong to source lines."""

    heading: str
    words: str = ""
    columns: Sequence[str] = ()
    rows: Sequence[Row] = ()
    quotation: str = ""  # text whose lines must stay as they are


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield indented lines. The last column is wrapped, and the others are aligned."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows)]
    for *cells, last in rows:
        start = "  " + "".join(map(str.ljust, cells, widths))
        for line in textwrap.wrap(last, max(_WIDTH - len(start), _WIDTH // 4)) or [""]:
            yield (start + line).rstrip()
            start = " " * len(start)


def as_text(title: str, facts: Mapping[str, str], sections: Sequence[Section]) -> str:
    lines = [title, *_table(list(facts.items()))]
    for heading, words, columns, rows, quotation in sections:
        lines += ["", heading, *(_table([[words]]) if words else ())]
        lines += textwrap.indent(quotation, "  ").splitlines()
        headings = [["Line", *columns]] if len(columns) > 1 else []
        lines += _table([*headings, *([str(at or ""), *cells] for at, *cells in rows)])
    return "\n".join(lines)

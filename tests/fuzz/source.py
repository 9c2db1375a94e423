"""A generated kernel: as a tree that can be cut down, and as the text of a case that can be run."""

import ast
import dataclasses
import re
from typing import NamedTuple

COMBINERS = {
    "compose": "def compose(a, b, c, d):\n    return a * c, b * c + d\n",
    "crossed": "def crossed(pairs):\n    a, b = bl.split(pairs)\n    return bl.join(b, a)\n",
    "earlier": "def earlier(a, b):\n    return bl.where(a != 0, a, b)\n",
    "greater": "def greater(a, b):\n    return bl.maximum(a, b)\n",
    "least": (
        "def least(a, i, b, j):\n"
        "    first = (a < b) | ((a == b) & (i < j))\n"
        "    return bl.where(first, a, b), bl.where(first, i, j)\n"
    ),
}
NUMBERING = (
    "across, down = bl.num_programs(0), bl.num_programs(1)\n"
    "pid = (bl.program_id(2) * down + bl.program_id(1)) * across + bl.program_id(0)\n"
    "pids = across * down * bl.num_programs(2)"
)


@dataclasses.dataclass(eq=False)
class Code:
    """An expression, or statements. In `text`, @0 and @1 stand for `parts`.

    All that keeps a kernel's result unique is in `text`, so any part may be swapped for another of
    its type. A `tame` value is an integer from -4 to 4: sums of those are exact in any order.
    """

    text: str
    parts: list = ()
    dtype: str | None = None
    shape: tuple = ()
    tame: bool = False
    body: list = dataclasses.field(default_factory=list)
    tail: str = ""  # lines that end the body
    orelse: list = dataclasses.field(default_factory=list)

    def __str__(self):
        lines = re.sub(r"@(\d)", lambda match: str(self.parts[int(match[1])]), self.text)
        if lines.endswith(":"):
            lines += "\n" + indented([*self.body, *self.tail.splitlines()])
        return lines + ("\nelse:\n" + indented(self.orelse) if self.orelse else "")


def indented(statements):
    return "\n".join("    " + line for s in statements or ["pass"] for line in str(s).splitlines())


class Case(NamedTuple):
    """An argument is a number, or an array as (role, dtype, size, offset); see compare.py."""

    source: str
    arguments: dict
    grid: tuple
    options: dict

    def __str__(self):
        return f"# {self[1:]!r}\n{self.source}"

    @classmethod
    def parse(cls, text):
        heading, source = text.split("\n", 1)
        return cls(source, *ast.literal_eval(heading.removeprefix("# ")))


@dataclasses.dataclass
class Draft:
    statements: list
    arguments: dict
    grid: tuple
    options: dict

    def case(self):
        body = indented(self.statements)
        if len(self.grid) > 1:  # the statements know a program by one number
            body = body.replace("bl.program_id(0)", "pid").replace("bl.num_programs(0)", "pids")
            body = f"{indented([NUMBERING])}\n{body}"
        words = set(re.findall(r"\w+", body))
        used = {name: value for name, value in self.arguments.items() if name in words}
        functions = [text for name, text in COMBINERS.items() if name in words]
        functions.append(f"def fuzzed({', '.join([*used, 'ON_GPU: bl.constexpr'])}):\n{body}\n")
        source = "\n\n".join(f"@blockdsl.kernel\n{text}" for text in functions)
        return Case(source, used, self.grid, dict(self.options))

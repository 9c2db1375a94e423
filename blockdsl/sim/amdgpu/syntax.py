"""Parses the text of an LLVM module: its kernel's basic blocks, LDS variables and line table.

LLVM's own parser is not used, because each release refuses the next one's spellings. A type is
flattened to its scalar elements, so `<2 x half>` is `(HALF, HALF)` and `void` is `()`.
"""

from __future__ import annotations

import os
import re
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from blockdsl.errors import KernelFault, Location
from blockdsl.sim import floats
from blockdsl.sim.lanes import UNSIGNED
from blockdsl.sim.program import Site

GLOBAL, LDS, CONSTANT, RESOURCE = 1, 3, 4, 8  # address spaces


class Scalar(NamedTuple):
    kind: Literal["int", "float", "pointer"]
    bits: int
    space: int = 0
    format: floats.Format | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the arrays that hold this scalar. Bits above its width are zero."""
        return _holder(self.bits)


@cache
def _holder(bits: int) -> np.dtype[Any]:
    if bits > 64:
        return np.dtype(object)
    if bits == 1:
        return np.dtype(bool)
    return next(dtype for size, dtype in UNSIGNED.items() if 8 * size >= bits)


Type = tuple[Scalar, ...]

BOOL, I8, I32, I64 = (Scalar("int", bits) for bits in (1, 8, 32, 64))
FLOATS = {
    "half": Scalar("float", 16, format=floats.F16),
    "bfloat": Scalar("float", 16, format=floats.BF16),
    "float": Scalar("float", 32, format=floats.F32),
    "double": Scalar("float", 64, format=floats.F64),
}
_NAMED: dict[str, Type] = {
    "void": (),
    **{name: (scalar,) for name, scalar in FLOATS.items()},
    **{f"i{bits}": (Scalar("int", bits),) for bits in range(1, 257)},
}
_TYPE_STARTS = frozenset([*_NAMED, "ptr", "<", "[", "{"])
_TOKEN = re.compile(r'[%@]?"[^"]*"|[%@!#]?[-+\w.$]+|;.*|\S')
_LABEL = re.compile(r'("[^"]*"|[-\w.$]+):')
_DEBUG = re.compile(r"!dbg (!\d+)")
_FIELD = re.compile(r'(\w+): ("[^"]*"|[^,)]+)')


def byte_size(type: Type) -> int:
    return (sum(scalar.bits for scalar in type) + 7) // 8


class Cursor:
    """The tokens of one statement. Past the end, each is the empty string."""

    def __init__(self, text: str) -> None:
        self.tokens = [*_TOKEN.findall(text), ""]
        self.at = 0

    def peek(self) -> str:
        token: str = self.tokens[self.at]
        return token

    def take(self) -> str:
        token: str = self.tokens[self.at]
        if not token:
            raise KernelFault("cannot read this instruction: it ends too soon")
        self.at += 1
        return token

    def accept(self, token: str) -> bool:
        found: bool = self.tokens[self.at] == token
        self.at += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise KernelFault(
                f"cannot read this instruction: `{self.peek()}` in place of `{token}`"
            )

    def after(self, keyword: str) -> str | None:
        """Return the token that follows `keyword`, anywhere in the statement."""
        return self.tokens[self.tokens.index(keyword) + 1] if keyword in self.tokens else None

    def skip_word(self) -> str:
        """Skip a keyword, with its number or its arguments in brackets, and return it."""
        word = self.take()
        if word == "align":
            self.take()
        depth = int(self.accept("("))
        while depth:
            depth += {"(": 1, ")": -1}.get(self.take(), 0)
        return word

    def flags(self) -> list[str]:
        """Read the keywords up to the next type."""
        words = []
        while self.tokens[self.at] not in _TYPE_STARTS:
            words.append(self.skip_word())
        return words

    def type(self) -> Type:
        token = self.take()
        if token in _NAMED:
            return _NAMED[token]
        if token == "ptr":
            space = 0
            if self.accept("addrspace"):
                self.expect("(")
                space = int(self.take())
                self.expect(")")
            if space == RESOURCE:  # for raw buffers, a resource is an address and a size
                return Scalar("pointer", 64, GLOBAL), I64
            return (Scalar("pointer", 32 if space == LDS else 64, space),)
        if token == "{":
            members = self.type()
            while self.take() == ",":
                members += self.type()
            return members
        if token not in ("<", "["):
            raise KernelFault(f"cannot read this instruction: `{token}` is no type")
        count = int(self.take())
        self.expect("x")
        elements = self.type() * count
        self.take()
        return elements

    def strides(self) -> list[int]:
        """Read a type. Return its size, its element's size, that one's element's, and so on."""
        if self.peek() not in ("<", "["):
            return [byte_size(self.type())]
        count = int(self.tokens[self.at + 1])
        self.at += 3
        inner = self.strides()
        self.take()
        return [count * inner[0], *inner]


def literal_bits(token: str, scalar: Scalar) -> int:
    """Return the bits of a number, in any of the spellings that LLVM has had."""
    if scalar.format is None:
        named = {"true": 1, "false": 0, "null": 0}
        return (named[token] if token in named else int(token)) % (1 << scalar.bits)
    if token.startswith(("f0x", "0xH", "0xR")):
        return int(token[3:], 16)
    if nan := re.fullmatch(r"([-+])(s?)nan\((\w+)\)", token):  # a sign, a kind and a payload
        quiet = (
            literal_bits(f"{nan[1]}inf", scalar) | (not nan[2]) << scalar.format.fraction_bits - 1
        )
        return quiet | int(nan[3], 16)
    if token.startswith("0x"):
        value = np.array([int(token, 16)], np.uint64).view(np.float64)
    else:
        value = np.array([float(token.replace("qnan", "nan"))])
    with np.errstate(all="ignore"):
        return int(scalar.format.encode(value)[0])


class Module:
    """A parsed module. `blocks` starts with the entry block, and `variables` are those in LDS."""

    def __init__(self, text: str) -> None:
        lines = text.split("\n")
        self.variables = [line for line in lines if line[:1] == "@" and "addrspace(3)" in line]
        self._metadata = dict(
            line.split(" = ", 1) for line in lines if line[:1] == "!" and " = " in line
        )
        self._locations: dict[str, Location | None] = {}
        starts = [n for n, line in enumerate(lines) if re.match("define .*amdgpu_kernel", line)]
        if len(starts) != 1:
            raise ValueError(f"the module must define one amdgpu_kernel, and has {len(starts)}")
        self.header = Site("llir", starts[0] + 1, lines[starts[0]], None)
        groups = tuple(f"attributes {group} " for group in re.findall(r"#\d+", self.header.text))
        self.attributes = " ".join([self.header.text, *(x for x in lines if x.startswith(groups))])
        self.blocks = self._split(lines, starts[0] + 1)

    def _split(self, lines: list[str], start: int) -> dict[str, list[Site]]:
        blocks: dict[str, list[Site]] = {}
        # An entry with no label takes the number after those of the parameters.
        label = "%" + str(len(re.findall(r"%\d+[,)]", self.header.text)))
        numbered = enumerate(lines[start:], start + 1)
        for number, line in numbered:
            text = line.strip()
            if text == "}":
                return blocks
            if match := _LABEL.match(text):
                label = f"%{match[1]}"
            elif text and text[0] != ";":
                while text.startswith("switch") and "]" not in text:
                    text += next(numbered, (0, "]"))[1]
                text, _, notes = text.partition(", !")
                source = self._location(found[1]) if (found := _DEBUG.search(f"!{notes}")) else None
                blocks.setdefault(label, []).append(Site("llir", number, text, source))
        raise ValueError("the kernel has no closing brace")

    def _fields(self, name: str | None) -> dict[str, str]:
        return dict(_FIELD.findall(self._metadata.get(name or "", "")))

    def _location(self, name: str) -> Location | None:
        if name not in self._locations:
            fields = self._fields(name)
            file = self._fields(self._fields(fields.get("scope")).get("file"))
            path = os.path.join(*(unquote(file.get(key, "")) for key in ("directory", "filename")))
            caller = self._location(fields["inlinedAt"]) if "inlinedAt" in fields else None
            line = int(fields.get("line", 0))
            self._locations[name] = Location(path, line, caller=caller) if line else None
        return self._locations[name]


def unquote(string: str) -> str:
    def unescape(match: re.Match[bytes]) -> bytes:
        return b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode())

    return os.fsdecode(re.sub(rb"\\(\\|[0-9A-Fa-f]{2})", unescape, string[1:-1].encode()))

"""The format of a recipe: a tuple whose first member is bytes, and whose others keep objects alive.

The bytes are 8-byte words: a `Header`, then its steps. An object is given by its address.
"""

from __future__ import annotations

import enum

from blockdsl.backends.cpu.abi import Fault

# A launch's words are the grid, a fault record, then the arguments as backends/cpu/abi.py has them.
FAULT_WORD = 3
FIRST_ARGUMENT_WORD = FAULT_WORD + len(Fault)
MAX_WORDS = 512
MAX_OBJECTS = 512  # the call's arguments, then the parts that steps take out of them


class Header(enum.IntEnum):
    POSITIONAL = 0  # how many such arguments there are, counting the grid
    KEYWORDS = 1  # the tuple of their names, or 0
    OBJECTS = 2  # how many arguments there are of both kinds
    STEPS = 3
    WORDS = 4  # of a launch
    RESULT = 5  # the `CompiledKernel` that a launch gives
    GRID = 6  # called as the launch was, for a grid that is not plain ints; gives its sizes
    LAUNCH = 7  # the CPU's launch function, or 0
    DESCRIPTOR = 8
    # Called with the words, as bytes, to launch on any other back end or to raise the CPU's fault.
    # It gives whether it has launched.
    FINISH = 9


class Step(enum.IntEnum):
    CHECK = 0
    ARGUMENT = 1  # its position among the objects
    TYPE = 2  # that the argument must have exactly, or 0
    WORD = 3  # the first that the step writes
    A = 4
    B = 5
    C = 6
    D = 7


class Check(enum.IntEnum):
    CONTEXT = 0  # The context variable A holds B.
    ITEM = 1  # The dict A holds C for the key B, or nothing if C is 0.
    ATTRIBUTE = 2  # The attribute B of A is C.
    EQUAL = 3  # The argument equals A.
    ASK = 4  # A, called with the argument, gives True.
    FILL = 5  # Always passes; the word is A.
    INT = 6  # The argument has the `int_class` A, and lies from B to C.
    FLOAT = 7  # The argument converts to a double.
    # The dtype is A, the address has no bits of C, and whether it is a multiple of 16 is D.
    NUMPY = 8  # Its flags have the bits of B.
    TORCH = 9  # Its device is B.
    PAIR = 10  # The arrays at words A and B have the `relation` C.
    MEMBERS = 11  # The argument is a tuple of A members, which become the objects from B on.
    FIELD = 12  # The attribute A, which the argument itself keeps alive, becomes the object B.


def int_class(value: int) -> int:
    """A bit each for: it fits in int32, it is 1, it is a multiple of 16."""
    return (-(2**31) <= value < 2**31) | (value == 1) << 1 | (value % 16 == 0) << 2


def relation(a: tuple[int, int, int], b: tuple[int, int, int]) -> int:
    """Of two (address, low, high): a bit for whether they overlap, and one for being twins."""
    return (a[1] < b[2] and b[1] < a[2]) | (a[0] == b[0]) << 1

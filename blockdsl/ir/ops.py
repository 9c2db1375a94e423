"""The op set of block UOps: each op's sources, `arg` and exact meaning. Every back end obeys this.

Elementwise ops take sources of the result's shape and, unless noted, its dtype: broadcasts and
casts are explicit. Integers wrap, and signedness comes from the dtype. A float op of any width
rounds its exact result to its dtype, to nearest even. No pure op traps, so any may be speculated.

A back end adds its lower-level ops in an enum of its own, derived from `OpKind`.
"""

from __future__ import annotations

import enum
from typing import Literal, NamedTuple


class Nature(enum.Enum):
    """What the graph may do with a node."""

    PURE = "interned, and placed wherever its inputs allow"
    UNIQUE = "has identity, but no place of its own"
    EFFECT = "has identity, and stands once in one region's ordered effects"


class OpKind(enum.Enum):
    """The base of every level's ops. A member's value is its `Nature`."""

    nature: Nature
    __hash__ = object.__hash__  # Enum's own is Python code, and every node hashes its op

    def __new__(cls, nature: Nature) -> OpKind:
        member = object.__new__(cls)
        member._value_ = len(cls.__members__)
        member.nature = nature
        return member

    def __repr__(self) -> str:
        return self.name


PURE, UNIQUE, EFFECT = Nature


class Op(OpKind):
    # Definitions.
    PARAM = PURE  # arg: Param. A scalar or pointer argument of the kernel.
    CONST = PURE  # arg: the bool, int or float that every element holds, exact in the dtype.
    IOTA = PURE  # The int32 block 0, 1, ... n - 1, of shape (n,).
    PROGRAM_ID = PURE  # arg: the axis. An int32 scalar.
    NUM_PROGRAMS = PURE  # arg: the axis. An int32 scalar.
    ARG = UNIQUE  # An argument of a region.

    # Conversions.
    # CAST to bool is `!= 0`. Integer to integer truncates, or extends by the source's signedness.
    # Float to integer truncates and saturates, and NaN gives 0. To a float it rounds once: to
    # nearest even, or as arg (Rounding) says. To fp8 it saturates, infinities too; NaN stays NaN.
    CAST = PURE
    BITCAST = PURE  # Between types of one width, so also between pointers and 64-bit integers.

    # Arithmetic. On floats, arg None lets ADD, SUB and MUL fuse into a MULACC or a DOT (if the
    # launch option `enable_fp_fusion` is on), and lets fp32 FDIV and SQRT be off by 2 ulp.
    # Arg Rounding.NEAREST asks for the correctly rounded result of that op alone.
    # On integers, arg WRAPS marks an ADD that a pass made, and that may overflow: see INDEX.
    NEG = PURE  # Floats and integers. Flips the sign of a zero.
    ABS = PURE  # Floats and signed integers.
    ADD = PURE  # ADD, SUB and MUL never have bool operands: those are XOR, XOR and AND.
    SUB = PURE
    MUL = PURE
    MULHI = PURE  # The high half of the product of uint32 or uint64.
    MULACC = PURE  # a * b + c of floats, rounded once.
    FDIV = PURE
    IDIV = PURE  # Truncates. The lowest value / -1 wraps. x / 0 is 0 (passes/division.py).
    MOD = PURE  # Has the dividend's sign; on floats, C's fmod. An integer x % 0 is x.
    MAX = PURE  # MAX and MIN drop a NaN operand; of 0.0 and -0.0 they give either. Never on bool.
    MIN = PURE
    SHL = PURE  # A count is read as unsigned; from the width up, all bits are shifted out.
    SHR = PURE  # Arithmetic for signed dtypes.
    AND = PURE
    OR = PURE
    XOR = PURE
    CMPLT = PURE  # Comparisons give bool. Only CMPNE is true of NaN. No operand is a pointer,
    CMPLE = PURE  # and only CMPEQ and CMPNE take bools.
    CMPEQ = PURE
    CMPNE = PURE
    WHERE = PURE  # (bool, a, b), of any dtype, pointers too.

    # Math, on fp32 and fp64. The first four are exact; the others are as accurate as docs say.
    FLOOR = PURE
    CEIL = PURE
    TRUNC = PURE
    RINT = PURE
    SQRT = PURE
    RSQRT = PURE
    EXP2 = PURE
    LOG2 = PURE
    MATH = PURE  # arg: a name in ir/functions.py. Expanded into the other ops by a pass.

    HINT = PURE  # arg: Hint. Its source unchanged, with the user's promise about it.
    CUSTOM = PURE  # arg: Assembly. Sources of one shape; gives a tuple of blocks of that shape.

    # Movement.
    RESHAPE = PURE  # Keeps the row-major order.
    PERMUTE = PURE  # arg: for each axis of the result, its axis in the source.
    EXPAND = PURE  # Repeats a scalar, or the size-1 axes of a block of the same rank.
    SHRINK = PURE  # arg: Pick. Keeps one index of one axis, which gets size 1.
    FLIP = PURE  # arg: the axis to reverse.
    STACK = PURE  # Two blocks of one type, side by side on a new last axis of size 2.
    # (block, int32 indices), arg: the axis. Gives the indices' shape, which is the block's on
    # every other axis. Indices wrap: only their low log2(size) bits count.
    GATHER = PURE

    # (blocks of one shape..., combiner), arg: Combine. Give a tuple with one result for each block.
    # The combiner is a region of scalars with no effects and no outside inputs but constants:
    # its arguments are all the left operands, then all the right ones.
    REDUCE = PURE  # Drops the axis; combines in any order.
    SCAN = PURE  # Inclusive. The left operands are the part already scanned.
    # (a, b, acc), arg: Accuracy. acc + a @ b, for rank 2, or 3 with a batch axis. a and b have one
    # dtype, except that fp8 kinds mix, as do int8 and uint8. acc is int32 for those integers, fp64
    # for fp64, else fp32. The order of the sum is free.
    DOT = PURE

    # Memory. Pointers, masks and values have one shape, and a masked-off lane touches nothing.
    # All lanes of one access finish before the next access starts, as far as any one lane can
    # tell; across lanes only BARRIER orders a store before a load. A bool in memory is one byte:
    # stored as 0 or 1, loaded as `!= 0`.
    # (pointer, int32 or int64 count of elements). Signed overflow in the ADD, SUB, MUL, NEG and
    # widening CAST nodes that feed the count directly gives an unspecified address, except in an
    # ADD that WRAPS. passes/widening removes such overflow for large arrays, and
    # analysis/no_wrap.py keeps the passes from adding any.
    INDEX = PURE
    LOAD = EFFECT  # (pointer, mask, other), arg: Access.
    STORE = EFFECT  # (pointer, mask, value), arg: Access.
    # (pointer, mask, value), and the value to compare with for "cas"; arg: Atomic.
    # Gives the old value, or 0 in a masked-off lane. Each lane takes effect exactly once.
    ATOMIC = EFFECT
    BARRIER = EFFECT

    PRINT = EFFECT  # (values of one shape...), arg: Print. One line for each element.
    ASSERT = EFFECT  # (bool block), arg: the message. Faults if any element is false.
    ASSUME = EFFECT  # (bool block). The user's promise; only the checker need look at it.
    CUSTOM_EFFECT = EFFECT  # A CUSTOM that is not pure.

    # Control. Conditions are scalars, so all lanes take one path. Each gives a tuple.
    REGION = UNIQUE  # See `Region`.
    # (trips, initial values..., body), arg: Loop. The body's arguments are a counter, 0 up to
    # trips - 1, then the carried values; its results are their next values. `trips` is an int32
    # or int64 scalar read as unsigned, and may be 0.
    FOR = EFFECT
    # (initial values..., body). The body runs at least once. Its arguments are the carried values;
    # its results are their next values, then a bool that says whether to run again.
    WHILE = EFFECT
    IF = EFFECT  # (bool, region, region). The regions have no arguments, and results of one type.
    RESULT = PURE  # (a node that gives a tuple), arg: the position.

    # What rules return in place of an effect. `rewrite` dissolves both.
    TUPLE = PURE
    SEQUENCE = UNIQUE  # (effects..., value).


def group(*ops: OpKind) -> frozenset[OpKind]:
    return frozenset(ops)


class Group:
    """Ops by their algebra. ASSOCIATIVE is exact on integers only."""

    ROUNDING = group(Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT)
    UNARY = ROUNDING | group(Op.NEG, Op.ABS, Op.SQRT, Op.RSQRT, Op.EXP2, Op.LOG2)
    SUM = group(Op.ADD, Op.SUB, Op.NEG, Op.MUL)  # whose low bits depend only on low bits
    COMPARISON = group(Op.CMPLT, Op.CMPLE, Op.CMPEQ, Op.CMPNE)
    IDEMPOTENT = group(Op.MAX, Op.MIN, Op.AND, Op.OR)
    ASSOCIATIVE = IDEMPOTENT | group(Op.ADD, Op.MUL, Op.XOR)
    COMMUTATIVE = ASSOCIATIVE | group(Op.MULHI, Op.CMPEQ, Op.CMPNE)
    BINARY = COMMUTATIVE | COMPARISON | group(Op.SUB, Op.FDIV, Op.IDIV, Op.MOD, Op.SHL, Op.SHR)
    ALU = UNARY | BINARY | group(Op.MULACC, Op.WHERE, Op.CAST, Op.BITCAST)
    ELEMENTWISE = ALU | group(Op.MATH, Op.INDEX)
    VIEW = group(Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.SHRINK, Op.FLIP)
    MOVEMENT = VIEW | group(Op.STACK, Op.GATHER)
    REDUCE_SCAN = group(Op.REDUCE, Op.SCAN)
    MEMORY = group(Op.LOAD, Op.STORE, Op.ATOMIC)
    LOOP = group(Op.FOR, Op.WHILE)
    CONTROL = LOOP | group(Op.IF)


class Rounding(enum.Enum):
    NEAREST = "rtne"
    ZERO = "rtz"  # Only on a CAST that narrows a float. Finite values stay finite.

    def __repr__(self) -> str:
        return self.value


class Overflow(enum.Enum):
    WRAPS = "wraps"

    def __repr__(self) -> str:
        return self.value


WRAPS = Overflow.WRAPS


class Param(NamedTuple):
    """What a launch's specialisation says of one argument.

    Pointers of different `overlap` numbers lie in disjoint allocations. Pointers of one `twin`
    number hold the same address.
    """

    position: int
    name: str
    divisor: int = 1  # of an integer's value, or of an address in bytes
    overlap: int = 0
    twin: int | None = None
    window: int | None = None  # the allocation is in the 2 GiB from this many bytes before it
    large: bool = False  # the allocation may be too large for int32 offsets
    is_one: bool = False  # the integer is 1
    is_double: bool = False  # the fp32 is a Python float, so the launch has all of its 64 bits
    shared: bool = False  # another process, or another address, may map the same memory


class Hint(NamedTuple):
    """One figure for each axis (one for a scalar), in the sense of Triton's function of that name.

    For a pointer, `multiple_of` counts bytes.
    """

    kind: Literal["multiple_of", "max_contiguous", "max_constancy"]
    values: tuple[int, ...]


class Assembly(NamedTuple):
    """Inline PTX that maps `pack` elements at a time, as in `inline_asm_elementwise`.

    For an AMD GPU, `text` is the name of a hardware counter in `language/extra/hip`.
    """

    text: str
    constraints: str
    results: tuple[object, ...]  # the DType of each
    pack: int


class Pick(NamedTuple):
    axis: int
    at: int


class Combine(NamedTuple):
    axis: int
    reverse: bool = False  # a SCAN from the last element to the first


Precision = Literal["ieee", "tf32", "tf32x3"]
Ordering = Literal["relaxed", "acquire", "release", "acq_rel"]
Scope = Literal["cta", "gpu", "sys"]
AtomicKind = Literal["add", "max", "min", "and", "or", "xor", "xchg", "cas", "load", "store"]


class Accuracy(NamedTuple):
    """The least accuracy that a DOT may have. A target is free to be more exact.

    Some fp8 matrix instructions keep fewer bits of their sum than fp32 has. At most
    `imprecise_terms` products may be summed in that way; those partial sums and `acc` are added in
    fp32. With None, the whole sum may be, `acc` included.
    """

    precision: Precision = "ieee"  # of fp32 operands
    imprecise_terms: int | None = 0


class Access(NamedTuple):
    """Advice on caching. A volatile load is never dropped, merged or moved."""

    cache: str = ""  # ".ca", ".cg" or ".cv" for a load; ".wb", ".cg", ".cs" or ".wt" for a store
    evict: str = ""  # "evict_first" or "evict_last"
    volatile: bool = False

    @property
    def fetches_anew(self) -> bool:
        """Whether a load must see what others have written since the last, so no cache serves."""
        return self.volatile or self.cache == ".cv"


class Atomic(NamedTuple):
    """Floats have "add" (16 bits and up) only; all other kinds reach the IR on integers.

    Those are 32 or 64 bits wide, except that "cas" may be 16, and "load" and "store" 8 or 16.
    An ordering other than "relaxed" covers the accesses of all the program's lanes.
    """

    kind: AtomicKind
    ordering: Ordering = "acq_rel"
    scope: Scope = "gpu"


class Print(NamedTuple):
    """A line reads `pid (0, 0, 0) idx (1, 2) <prefix> <value> <value>`; a scalar has no `idx`.

    Integers print in decimal and floats as C's `%f`; with `hex`, as 0x and all their bits.
    """

    prefix: str
    hex: bool = False


class Loop(NamedTuple):
    num_stages: int | None = None  # None: the launch's

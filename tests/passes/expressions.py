"""Seeded random pure UOps, rich in the edge cases of wrap-around, and their values."""

import math
import random

import numpy as np

from blockdsl.ir import numerics
from blockdsl.ir.dtypes import FLOATS, INTS, SIGNED, PointerType, fp64, i32, i64, pointee, u1, u32
from blockdsl.ir.ops import WRAPS, Access, Combine, Group, Hint, Op, Param, Pick
from blockdsl.ir.shapes import with_size
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import VOID, Type, UOp, const, iota, region, results_of

SPECIAL_FLOATS = (0.0, -0.0, 1.0, -1.0, 2.0, 0.25, 3.0, 0.1, math.inf, -math.inf, math.nan, 2e-40)
INTEGER_OPS = (Op.ADD, Op.SUB, Op.MUL, Op.IDIV, Op.MOD, Op.MAX, Op.MIN, Op.SHL, Op.SHR)
BIT_OPS = (Op.AND, Op.OR, Op.XOR)
FLOAT_OPS = (Op.ADD, Op.SUB, Op.MUL, Op.FDIV, Op.MAX, Op.MIN)
COMPARISONS = (Op.CMPLT, Op.CMPLE, Op.CMPEQ, Op.CMPNE)


class Expressions(random.Random):
    """`any` draws from every pure op; `index`, `mask` and `pointer` write what kernels do."""

    def __init__(self, seed):
        super().__init__(seed)
        self.made = {}

    def shape(self):
        return tuple(self.choice((1, 2, 4, 8, 16)) for _ in range(self.choice((0, 1, 1, 2, 2, 3))))

    def number(self, dtype, wild=0.3):
        if dtype.is_floating():
            return self.choice(SPECIAL_FLOATS)
        if dtype is u1:
            return self.random() < 0.5
        if self.random() < wild:
            edge = self.choice((dtype.min, dtype.max, dtype.max // 2, self.getrandbits(64)))
            return numerics.fit(edge + self.randint(-20, 20) * self.randint(0, 1), dtype)
        small = self.choice((0, 1, -1, 2, 3, 4, 7, 8, 15, 16, -16, 32, 64, self.randint(-9, 99)))
        return numerics.fit(small, dtype)

    def input(self, dtype, shape=()):
        """A parameter, or a load whose value is arbitrary."""
        if shape:
            at = self.input(PointerType(dtype)).expand(shape).index(self.lanes(shape))
            src = (at, const(True, u1, shape), const(0, dtype, shape))
            return UOp(Op.LOAD, Type(dtype, shape), src, Access())
        if dtype is i32 and self.random() < 0.25:
            return UOp(self.choice((Op.PROGRAM_ID, Op.NUM_PROGRAMS)), Type(i32), (), 0)
        divisor = self.choice((1, 16)) if dtype in INTS or dtype.is_ptr() else 1
        return UOp(Op.PARAM, Type(dtype), (), Param(self.randrange(2), "p", divisor))

    def lanes(self, shape):
        return iota(math.prod(shape)).reshape(shape)

    def view(self, shape, make):
        """A view that has `shape`, of what `make` gives for the source's shape."""
        axis = self.randrange(len(shape)) if shape else None
        kind = self.choice(("reshape", "axes", "expand", "expand", "permute", "flip", "pick"))
        if kind == "reshape" or not shape:
            count = math.prod(shape)
            rows = 1 << self.randrange(count.bit_length())
            return make(self.choice([(count,), (rows, count // rows)])).reshape(shape)
        if kind == "axes":
            return make(tuple(size for size in shape if size > 1)).reshape(shape)
        if kind == "expand":
            return make(self.choice([(), *[with_size(shape, axis, 1)] * 3])).expand(shape)
        if kind == "permute":
            order = self.sample(range(len(shape)), len(shape))
            return make(tuple(shape[order.index(a)] for a in range(len(shape)))).permute(order)
        if kind == "flip" or 1 not in shape:
            x = make(shape)
            return UOp(Op.FLIP, x.type, (x,), axis)
        axis, size = len(shape) - 1 - shape[::-1].index(1), self.choice((2, 2, 4))
        x = make(with_size(shape, axis, size))
        return UOp(Op.SHRINK, Type(x.dtype, shape), (x,), Pick(axis, self.randrange(size)))

    def any(self, dtype, shape, depth):
        earlier = self.made.setdefault((dtype, shape), [])
        if earlier and self.random() < 0.2:
            return self.choice(earlier[-3:])
        earlier.append(self._any(dtype, shape, depth))
        return earlier[-1]

    def _any(self, dtype, shape, depth):
        def sub(dtype=dtype, shape=shape):
            return self.any(dtype, shape, depth - 1)

        def operand():
            return const(self.number(dtype), dtype, shape) if self.random() < 0.5 else sub()

        roll = self.random()
        if depth <= 0 or roll < 0.05:
            if dtype in INTS and shape and self.random() < 0.4:
                return self.lanes(shape).cast(dtype)
            constant = self.random() < 0.2
            return const(self.number(dtype), dtype, shape) if constant else self.input(dtype, shape)
        if roll < 0.3:
            return self.view(shape, lambda source: sub(dtype, source))
        if roll < 0.38:
            return sub(u1).where(operand(), operand())
        if roll < 0.5:
            return sub(self.choice((*INTS, *FLOATS, u1))).cast(dtype)
        if roll < 0.56 and shape[-1:] == (2,):
            halves = (sub(dtype, shape[:-1]), sub(dtype, shape[:-1]))
            return UOp(Op.STACK, Type(dtype, shape), halves)
        if dtype is u1 and roll < 0.8:
            a = sub(self.choice((*INTS, *FLOATS[:3])))
            b = self.choice([a.const_like(self.number(a.dtype)), sub(a.dtype)])
            return a.alu(self.choice(COMPARISONS), b)
        if dtype is u1:
            return sub().alu(self.choice((*BIT_OPS, Op.XOR, Op.CMPEQ, Op.CMPNE)), operand())
        if roll < 0.62:
            return -sub() if dtype.is_int_unsigned() else self.choice((abs, UOp.__neg__))(sub())
        if roll < 0.66 and dtype in INTS:
            return sub(self.choice([t for t in INTS if t.bits == dtype.bits])).bitcast(dtype)
        a, b = self.sample([sub(), operand()], 2) if roll < 0.75 else (sub(), operand())
        return a.alu(self.choice(FLOAT_OPS if dtype.is_floating() else INTEGER_OPS + BIT_OPS), b)

    def unusual(self, shape):
        """Shapes of expression that `any` seldom hits on."""
        dtype = self.choice(INTS)
        x, y = self.any(dtype, shape, 1), self.any(dtype, shape, 1)
        real, test = self.any(self.choice(FLOATS), shape, 1), self.any(u1, shape, 1)
        left, right = (UOp(Op.ARG, Type(dtype)) for _ in "ab")
        adder = region([left, right], [], [left + right])
        pair = UOp(Op.STACK, Type(dtype, (*shape, 2)), (x, y))
        rows = self.input(dtype, (1, self.choice((1, 2)), *shape))
        return [
            (x + y) - y,
            (x & 28) % self.choice((28, 29, 100)),
            ((x & 15) * 4) & self.choice((60, 63, 62, 28, 56)),
            real.cast(fp64).cast(real.dtype),
            UOp(Op.SHRINK, Type(dtype, (4, 1, *shape)), (rows.expand((4, 2, *shape)),), Pick(1, 1)),
            (x - y) + y,
            x.cast(i32).alu(Op.ADD, (self.input(i64) & 255).cast(i32), arg=WRAPS),
            (x + y) - x.const_like(1),
            real.alu(Op.NEG).alu(Op.NEG),
            real.cast(self.choice(FLOATS)).cast(real.dtype),
            real / self.choice((2.0**-14, 2.0**-15, 2.0**15, 2.0**127, 2.0**-127, -4.0, 0.5)),
            test.cast(self.choice((*INTS, *FLOATS))).ne(0),
            test.where(test.where(x, y), x + 1),
            (~test).where(x, test.where(y, y + 1)),
            x.bitcast(dtype if dtype.bits < 64 else PointerType(i32)).bitcast(dtype),
            self.input(PointerType(dtype)).index(x.cast(i32) * self.choice((0, 1))),
            UOp(Op.HINT, x.type, (x.const_like(4),), Hint("multiple_of", (4,) * len(shape or [1]))),
            UOp(Op.SHRINK, Type(dtype, (*shape, 1)), (pair,), Pick(len(shape), self.randrange(2))),
            *results_of(UOp(Op.REDUCE, VOID, (x.reshape((1, *shape)), adder), Combine(0))),
        ]

    def index(self, dtype, shape, depth):
        def sub(dtype=dtype, shape=shape):
            return self.index(dtype, shape, depth - 1)

        def scalar():
            return self.index(dtype, (), 1)

        roll = self.random()
        if not shape and (depth <= 0 or roll < 0.6):
            return const(self.number(dtype, 0.05), dtype) if roll < 0.3 else self.input(dtype)
        if depth <= 0:
            if roll < 0.1:
                return self.input(dtype, shape)
            line = with_size((1,) * len(shape), axis := self.randrange(len(shape)), shape[axis])
            return self.lanes(shape if roll < 0.4 else line).cast(dtype).expand(shape)
        if roll < 0.25 and shape:
            return self.view(shape, lambda source: sub(dtype, source))
        if roll < 0.35:
            return sub(self.choice((i32, i32, *INTS))).cast(dtype)
        if roll < 0.4:
            return self.mask(shape, depth - 1).where(sub(), self.choice([sub(), scalar()]))
        if roll < 0.43:
            return -sub()
        if roll < 0.6:
            return sub().alu(self.choice((Op.ADD, Op.ADD, Op.SUB)), sub())
        if roll < 0.8:
            return sub().alu(self.choice((Op.ADD, Op.ADD, Op.SUB, Op.MUL)), scalar())
        return sub().alu(self.choice((*INTEGER_OPS, Op.AND, Op.MOD, Op.IDIV)), scalar())

    def mask(self, shape, depth):
        roll = self.random()
        if depth > 0 and roll < 0.25:
            return self.mask(shape, depth - 1) & self.mask(shape, depth - 1)
        if depth > 0 and roll < 0.5:
            return self.view(shape, lambda source: self.mask(source, depth - 1))
        if depth > 0 and roll < 0.55:
            return ~self.mask(shape, depth - 1)
        dtype = self.choice((i32, i32, i32, i64, u32, *INTS))
        if roll < 0.65:  # as a block pointer's
            x = self.index(dtype, shape, 0) * self.choice((1, 1, 3, -1)) + self.input(dtype)
            return x.ge(self.choice((0, 0, 2, -1))) & x.lt(
                self.index(dtype, shape * (roll < 0.2), 0)
            )
        other = self.index(dtype, shape if roll > 0.9 else (), 1).expand(shape)
        a, b = self.sample([self.index(dtype, shape, self.randint(0, 2)), other], 2)
        return a.alu(self.choice((Op.CMPLT, Op.CMPLT, Op.CMPLE, Op.CMPEQ)), b)

    def pointer(self, dtype, shape, depth):
        roll = self.random()
        if depth <= 0:
            return self.input(PointerType(dtype)).expand(shape)
        if roll < 0.2:
            return self.view(shape, lambda source: self.pointer(dtype, source, depth - 1))
        if roll < 0.3:
            return self.pointer(self.choice(SIGNED), shape, depth - 1).bitcast(PointerType(dtype))
        offset = self.index(self.choice((i32, i32, i64)), shape, depth)
        return self.pointer(dtype, shape, depth - 1).index(offset)


class Values(dict):
    """The value of any node, for one random choice of the inputs."""

    def __init__(self, draw, wild=0.3):
        self.draw, self.wild = draw, wild

    def __missing__(self, root):
        with np.errstate(all="ignore"):
            for node in toposort([root], self._needs):
                if node not in self:
                    self[node] = np.asarray(self._compute(node))
        return self[root]

    def _needs(self, node):
        if node.op is Op.RESULT:
            return node.src[0].src[:1]
        return () if node in self or node.is_effect else node.src

    def _random(self, dtype, divisor=1):
        if dtype.is_ptr():
            return np.uint64((self.draw.randrange(1 << 20) + (1 << 30)) * 8 * min(divisor, 2))
        value = self.draw.number(dtype, self.wild)
        return numerics.from_scalar(value - value % divisor if divisor > 1 else value, dtype)

    def _compute(self, node):
        op, src = node.op, [self[source] for source in self._needs(node)]
        if op is Op.CONST:
            return np.full(node.shape, numerics.from_scalar(node.arg, node.dtype))
        if op is Op.PARAM:
            return self._random(node.dtype, node.arg.divisor)
        if op is Op.LOAD:
            choices = np.array([self._random(node.dtype) for _ in range(8)])
            return choices[self.draw.choices(range(8), k=node.numel)].reshape(node.shape)
        if op in (Op.PROGRAM_ID, Op.NUM_PROGRAMS):
            index = int(self._random(i32)) % (2**31 - 1)
            return np.int32(index + (op is Op.NUM_PROGRAMS))
        if op is Op.INDEX:
            step = src[1].astype(np.int64) * pointee(node.dtype).itemsize
            return src[0] + np.asarray(step).view(np.uint64)
        if op in Group.ALU:
            return numerics.evaluate(op, node.dtype, node.src[-1].dtype, src, node.arg)
        return {
            Op.IOTA: lambda: np.arange(node.numel, dtype=np.int32),
            Op.HINT: lambda: src[0],
            Op.RESULT: lambda: src[0].sum(node.src[0].arg.axis, src[0].dtype),
            Op.RESHAPE: lambda: src[0].reshape(node.shape),
            Op.EXPAND: lambda: np.broadcast_to(src[0], node.shape),
            Op.PERMUTE: lambda: src[0].transpose(node.arg),
            Op.FLIP: lambda: np.flip(src[0], node.arg),
            Op.SHRINK: lambda: src[0].take([node.arg.at], node.arg.axis),
            Op.STACK: lambda: np.stack(src, -1),
        }[op]()

    def whole(self, node):
        """A node's elements as Python integers."""
        return self[node].astype(object)

    def overflows_an_address(self, root):
        """Whether a signed sum or product that feeds a pointer directly has wrapped."""
        exact = {Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply, Op.NEG: np.negative}

        def feeds(node):
            widens = node.op is Op.CAST and node.src[0].dtype.bits < node.dtype.bits
            passes = node.op in exact or node.op in Group.VIEW or widens
            return node.src if passes and node.src[0].dtype in SIGNED else ()

        offsets = [node.src[1] for node in toposort([root], self._operands) if node.op is Op.INDEX]
        return any(
            np.any(exact[node.op](*map(self.whole, node.src)) != self.whole(node))
            for node in toposort(offsets, feeds)
            if node.op in exact and node.dtype in SIGNED
        )

    @staticmethod
    def _operands(node):
        return () if node.is_effect else node.src

"""Random statements over the expressions of values.py.

They have no races. Each store has an array of its own, in which each program, and each lane, has
its own elements. Where a program reuses its memory across lanes, it has the barriers it needs.
"""

import math

from tests.fuzz.source import Code
from tests.fuzz.values import (
    FLOATS,
    FP8S,
    INTS,
    Values,
    bits_of,
    resized,
    spread,
)

GRIDS = ((1, 2), (1, 1, 3), (2, 2), (2, 1, 2), (1, 2, 2), (2, 3), (2, 7), (1, 2, 6))
BY_WIDTH = [[t for t in INTS + FLOATS if bits_of(t) == bits] for bits in (8, 16, 32, 64)]
SLOTS = 4  # places for a store in a loop, so that later trips do not hide all of the earlier ones


class Statements(Values):
    def __init__(self, roll, size):
        super().__init__(roll)
        self.grid = self.choice(GRIDS) if self.chance(0.25) else (self.randint(1, 3),)
        self.grid = (self.randint(4, 9),) if self.chance(0.08) else self.grid
        self.programs = math.prod(self.grid)
        self.names = self.depth = self.loops = 0
        self.room, self.nesting = size, min(size + 1, 3)  # for statements, and of expressions

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def variable(self, dtype, shape, tame=False):
        self.scope.append(Code(self.name("v"), [], dtype, shape, tame))
        return self.scope[-1].text

    def block(self, count, keep=1):
        """Statements in a scope of their own, then stores of the last few of its variables."""
        outer, small = len(self.scope), len(self.small)
        statements = []
        for _ in range(count):
            self.room -= 1
            if self.room < 0 and statements:
                break
            weights = {"define": 5, "store": 1, "tile": 2, "atomic": 0.7, "in_place": 1.2}
            weights["update"] = 6 * bool(self.depth and self.scope)
            weights["swap"] = 1.5 * bool(self.depth and self.scope)
            weights["same_twice"], weights["some_lanes"] = 0.4, 0.8
            weights["flat"], weights["siblings"], weights["count"] = 1.5, 0.4, 0.2
            weights["leave"] = 0.3 + self.loops
            if self.depth < 2 and self.room >= 0:
                weights |= {
                    "branch": 1.5,
                    "loop": 2,
                    "walk": 0.8,
                    "matmul": 0.4 / (1 + self.depth),
                }
            statements += getattr(self, self.pick(**weights))()
        for variable in self.scope[outer:][-keep:]:
            statements += self.store(variable)
        del self.scope[outer:], self.small[small:]
        return statements

    def nested(self, count, loop=False):
        self.depth, self.loops = self.depth + 1, self.loops + loop
        statements = self.block(count)
        self.depth, self.loops = self.depth - 1, self.loops - loop
        return statements

    def define(self):
        dtype = self.choice(FP8S) if self.chance(0.06) else self.dtype()
        tame = dtype in FLOATS and self.chance(0.2)
        value = self.value(dtype, self.shape(), self.randint(1, self.nesting), tame)
        return [Code(f"{self.variable(dtype, value.shape, tame)} = @0", [value])]

    def update(self):
        old = self.choice(self.scope[-5:])
        if old.tame or old.dtype in FP8S or self.chance(0.3):
            return [Code(f"{old.text} = @0", [self.value(old.dtype, old.shape, 2, old.tame)])]
        step = self.value(old.dtype, self.choice((old.shape, old.shape, ())), self.randint(0, 2))
        return [Code(f"{old.text} {self.choice('++-')}= @0", [step])]

    def swap(self):
        """Variables take each other's old values, or views of them."""
        a = self.choice(self.scope[-5:])
        b = self.choice([v for v in self.scope if vars(v) | {"text": a.text} == vars(a)])
        views = [a.text] + [f"bl.flip({a.text})"] * bool(a.shape)
        views += [f"bl.trans({a.text})"] * (len(a.shape) == 2 and a.shape == a.shape[::-1])
        return [Code(f"{a.text}, {b.text} = {b.text}, {self.choice(views)}")]

    def same_twice(self):
        """A product and a sum may fuse or not, but every use must see the same value."""
        dtype, shape = self.choice(FLOATS), self.shape() or (self.length,)
        f, axis = self.name("f"), self.below(len(shape))
        sum_ = self.choice(
            ("@0 * 0.1 + @1 * 0.7", "@0 * 0.3 - @1", "(@0 + 0.1) * (@1 + 0.2) + 1.3")
        )
        peak = f"({f} == bl.max({f}, {axis}, keep_dims=True)).to(bl.int32)"
        found = self.choice(
            (
                f"bl.broadcast_to(bl.max({peak}, {axis}, keep_dims=True), {shape})",
                f"({f} == bl.max(bl.join({f}, {f}), {len(shape)})).to(bl.int32)",
                f"({f} <= bl.associative_scan({f}, {axis}, greater)).to(bl.int32)",
            )
        )
        parts = [self.value(dtype, shape, 1, tame=True) for _ in range(2)]
        return [Code(f"{f} = {sum_}\n{self.variable('int32', shape)} = {found}", parts)]

    def distinct(self, shape):
        """Offsets that differ in every lane, and a number above them all."""
        count = math.prod(shape)
        if self.chance(0.12) and shape:
            mixed = f"(bl.arange(0, {count}) * {self.choice((3, 37))} + 5) & {count - 1}"
            return f"bl.reshape({mixed}, {shape})", count
        order = list(range(len(shape)))[::-1] if self.chance(0.75) else range(len(shape))
        terms, stride = [], 1 if self.chance(0.9) else 2
        for axis in order:
            line = f"bl.arange(0, {shape[axis]})"
            line = f"{shape[axis] - 1} - {line}" if self.chance(0.07) else line
            terms.append(f"{spread(line, axis, len(shape))} * {self.number(stride)}")
            stride = stride * shape[axis] + self.choice((0, 0, 0, 16, 16 if self.aligned else 1))
        return " + ".join(terms) or "0", stride

    def own(self, role, dtype, shape):
        """Pointers to elements that no other lane or program has."""
        offsets, span = self.distinct(shape)
        slot, slots = "bl.program_id(0)", self.programs
        if self.loops:
            slot, slots = f"({slot} * {SLOTS} + {self.small[-1]} % {SLOTS})", slots * SLOTS
        return f"{self.array(role, dtype, span * slots)} + {slot} * {self.number(span)} + {offsets}"

    def store(self, value=None):
        value = value or self.value(self.dtype(), self.shape(), self.nesting)
        dtype = value.dtype if value.dtype in FP8S or self.chance(0.85) else self.dtype()
        at = self.own("out", dtype, value.shape)
        if self.chance(0.3):
            return [Code(f"bl.store({at}, @0, @1)", [value, self.mask(value.shape, 2)])]
        return [Code(f"bl.store({at}, @0)", [value])]

    def window(self, role, dtype, shape, starts, sizes):
        """How to reach the block at `starts` of an array of exactly `sizes`, and no further.

        Gives text in which {} is a store's value, or nothing for a load.
        """
        rank, style = len(shape), self.pick(masks=6, block_pointer=1, descriptor=2)
        order = range(rank) if style != "descriptor" and self.chance(0.3) else range(rank)[::-1]
        strides, span = [0] * rank, 1
        for axis in order:
            strides[axis] = span
            span *= sizes[axis]
            span += -span % 16 if style == "descriptor" or self.aligned or self.chance(0.5) else 0
        size = 1 + sum(stride * (size - 1) for stride, size in zip(strides, sizes))
        if style == "descriptor" and shape[-1] * bits_of(dtype) >= 128:
            array = self.argument(role, (role, dtype, size, 0))
        else:
            array, style = self.array(role, dtype, size), style.replace("descriptor", "masks")
        limits, steps = ([self.number(x) for x in figures] for figures in (sizes, strides))
        if self.chance(0.25):
            array, limits, steps = self.loaded_layout(array, dtype, limits, steps, strides, style)
        action, figures = (
            "store" if role == "out" else "load",
            f"[{', '.join(limits)}], [{', '.join(steps)}]",
        )
        if style == "descriptor":
            made = f"bl.make_tensor_descriptor({array}, {figures}, {list(shape)})"
            return f"{made}.{action}([{', '.join(starts)}], {{}})"
        if style == "block_pointer":
            made = f"bl.make_block_ptr({array}, {figures}, [{', '.join(starts)}], {shape}, None)"
            return f"bl.{action}({made}, {{}}boundary_check={tuple(range(rank))})"
        lines = [spread(f"{starts[a]} + bl.arange(0, {shape[a]})", a, rank) for a in range(rank)]
        tests = [f"({line} < {limit})" for line, limit in zip(lines, limits)]
        tests += [f"({line} >= 0)" for line, start in zip(lines, starts) if "-" in start]
        offsets = " + ".join(f"{line} * {step}" for line, step in zip(lines, steps))
        return f"bl.{action}({array} + {offsets}, {{}}mask={' & '.join(tests)})"

    def loaded_layout(self, array, dtype, limits, steps, strides, style):
        """The same base, sizes and strides, some of which now depend on a loaded 0."""
        zero = f"(bl.load({self.array('tame', 'int32', 16)}) // 8)"
        scales = [self.choice((0, 1, 16)) for _ in limits]
        limits = [f"({x} + {zero} * {by})" if by else x for x, by in zip(limits, scales)]
        if self.chance(0.3):
            steps = [f"({x} + {zero} * 16)" if by > 1 else x for x, by in zip(steps, strides)]
        base = self.pick(same=1, offset=2, pointer=style == "descriptor" and dtype != "int1")
        if base == "pointer":
            array = f"({array}.to(bl.int64) + {zero}).to(bl.pointer_type(bl.{dtype}))"
        return f"({array} + {zero} * 16)" if base == "offset" else array, limits, steps

    def ragged(self, size, blocks):
        """The length of an axis that `blocks` of `size` cover."""
        if self.aligned and self.chance(0.9):
            return max(16, size * blocks - self.choice((0, 16, 32)))
        return max(1, size * blocks - self.choice((0, 0, 16, 16, 1, 5, size // 2, size + 3)))

    def tile(self):
        shape, dtype = self.shape() or (self.length,), self.dtype()
        sizes = [self.ragged(size, 1 if axis else self.programs) for axis, size in enumerate(shape)]
        starts = [f"bl.program_id(0) * {shape[0]}", *["0"] * (len(shape) - 1)]
        if self.chance(0.3):
            starts = [f"{start} - {self.number(self.choice((1, 16)))}" for start in starts]
        if self.chance(0.4):
            text = self.window("out", dtype, shape, starts, sizes).format("@0, ")
            return [Code(text, [self.value(dtype, shape, 2)])]
        text = self.window("input", dtype, shape, starts, sizes).format("")
        return [Code(f"{self.variable(dtype, shape)} = {text}")]

    def flat(self):
        """A flat index that is taken apart, and reads a window or writes rows of another pitch."""
        size, wide = self.choice((32, 64, 64, 256)), self.choice(("int32", "int32", "int64"))
        shape = (self.choice((1, 2, 4)),) * self.chance(0.25) + (size,)
        shape += (1,) * (len(shape) == 1 and self.chance(0.1))
        width, height = self.choice((2, 3, 8, 9, 16, 23, 32, 48, 58, 300)), self.choice((2, 3, 5))
        i, row, col, w, h = *map(self.name, ("i", "row", "col")), *map(self.number, (width, height))
        stores = not self.loops and self.chance(0.3)
        start = self.choice((0, 0, 0, 5) if stores else (0, 0, 0, 5, -19))
        line = f"bl.program_id(0).to(bl.{wide}) * {size} + {start} + bl.arange(0, {size})"
        line = f"{3 * size + 2} - ({line})" if not stores and self.chance(0.08) else line
        line = spread(line, shape.index(size), len(shape))
        lines = [f"{i} = {line}", f"{row}, {col} = {i} // {w}, {i} % {w}"]
        pitch = self.choice((w, w, self.number(width + 3)))
        step = 1 if pitch == w else self.choice((1, 1, 1, 1, 2, self.number(2), 0 + stores))
        rows = self.choice((row, row, f"({row} // {h} * {height + 1} + {row} % {h})"))
        tests = [f"{col} + {{0}} >= 0", f"{col} + {{0}} < {w} - 1", f"{row} + {{0}} > 0"]
        tests += [f"{row} - {{0}} <= {h}", f"{row} % {h} != 1", f"{i} < {self.number(size + 7)}"]
        mask = " & ".join(f"({test})" for test in self.shuffled(tests)[: self.randint(1, 4)])
        mask += " & @0" * self.chance(0.2)
        lead = f" + bl.arange(0, {shape[0]})[:, None] * 16384" * (shape[0] != size)
        dtype, parts = self.dtype(), [self.mask(shape, 1)]
        if stores:
            out = self.array("out", dtype, 1 << 16)
            at = f"{out} + ({rows} * {pitch} + {col}) * {step}{lead}"
            lines.append(f"bl.store({at}, @1, {mask.format(0)})")
            return [Code("\n".join(lines), [*parts, self.value(dtype, shape, 1)])]
        if self.chance(0.15):
            rows = f"(bl.load({self.array('input', 'int32')} + 400 + {row}) & 15)"
        cols = self.choice([f"{col} + {{0}}"] * 4 + [f"bl.minimum({col} + {{0}}, {w} - 2)"])
        at = f"{self.array('input', dtype)} + 8192 + ({rows} * {pitch} + {cols}) * {step}{lead}"
        load = (
            f"bl.load({at}, {mask}, {self.literal(dtype)})"
            if self.chance(0.8)
            else f"bl.load({at})"
        )
        other = self.value(dtype, shape, 1)
        total, shift = self.variable(dtype, shape), self.name("shift")
        lines.append(f"{total} = {load.format(0)}")
        if self.chance(0.3):
            lines.append(f"for {shift} in range(-1, {self.choice((2, self.number(2)))}):")
            lines.append(f"    {total} += {load.format(shift)}")
        if self.chance(0.3):
            lines.append(f"{total} = bl.where({mask.format(1)}, {total}, @1)")
        return [Code("\n".join(lines), [*parts, other])]

    def siblings(self):
        """Several reductions of one block, of which the last may need the first."""
        dtype, shape = self.choice(("int32", "int64", "float32")), self.shape() or (self.length,)
        block, axis = self.name("block"), self.below(len(shape))
        parts = [self.value(dtype, shape, 2, dtype in FLOATS)]
        folds = [f"bl.{name}({{}}, {axis}, keep_dims=True)" for name in ("sum", "max", "min")]
        first, *others = (self.variable(dtype, resized(shape, axis, 1)) for _ in range(3))
        lines = [f"{block} = @0", f"{first} = {self.choice(folds[1:]).format(block)}"]
        for other in others:
            operand = self.choice((block, f"{block} + {block}", f"{block} - {first}"))
            lines.append(f"{other} = {self.choice(folds).format(operand)}")
        lines.append(f"{others[-1]} += {first} - {others[0]}")
        return [Code("\n".join(lines), parts)]

    def count(self):
        bins, shape = self.choice((4, 32, 64)), (self.choice((1, 8, 64, 256)),)
        parts = [self.value("int32", shape, 2), self.mask(shape, 1)]
        counts = f"bl.histogram(@0 % {bins + 3}, {bins}{', @1' * self.chance(0.5)})"
        return [Code(f"{self.variable('int32', (bins,))} = {counts}", parts)]

    def some_lanes(self):
        """Move or add a few vectors under constant masks, once for each element width."""
        shape = (self.choice((2, 4, 8)),) * self.chance(0.85) + (self.choice((8, 16, 2, 4, 8, 32)),)
        steps = (self.number(shape[-1] * self.choice((1, 2))), self.choice((1, 1, 1, 1, 2, 5)))
        offsets = " + ".join(
            f"{spread(f'bl.arange(0, {size})', axis, len(shape))} * {step}"
            for axis, (size, step) in enumerate(zip(shape, steps[-len(shape) :]))
        )
        statements = []
        for dtype in map(self.choice, BY_WIDTH):
            adds = dtype in FLOATS and self.chance(0.2)
            source = self.choice(INTS) if dtype in INTS and self.chance(0.25) else dtype
            role, other = "tame" if adds else "input", self.literal(source, adds)
            mask = f", @0, {other}" * self.chance(0.8)
            load = f"bl.load({self.array(role, source)} + {offsets}{mask}).to(bl.{dtype})"
            at = self.own("sums" if adds else "out", dtype, shape)
            text = (
                f"bl.{'atomic_add' if adds else 'store'}({at}, {load}{', @1' * self.chance(0.7)})"
            )
            statements.append(Code(text, [self.constant_mask(shape) for _ in range(2)]))
        return statements

    def atomic(self):
        dtype, shape = self.choice(("int32", "int32", "uint32", "int64", *FLOATS)), self.shape()
        shape = shape if math.prod(shape) <= 1024 else shape[-1:]
        kind = self.choice(("add", "add", "max", "min", "xor", "or")) if dtype in INTS else "add"
        parts = [self.value(dtype, shape, 2, dtype in FLOATS), self.mask(shape, 1)]
        scope = ", scope='sys'" * self.chance(0.2)
        if self.chance(0.5) and bits_of(dtype) > 16:  # lanes and programs meet, in any order
            at = f"{self.array('sums', dtype, 64)} + (@2 & {self.choice((0, 7, 63))})"
            parts.append(self.value("int32", shape, 1))
            return [Code(f"bl.atomic_{kind}({at}, @0, @1{scope})", parts)]
        kind = self.choice((kind, kind, "xchg", "max", "cas")) if bits_of(dtype) > 16 else kind
        at = self.own("sums", dtype, shape)
        if dtype in FLOATS and kind in ("max", "cas"):  # these tell 0.0 from -0.0
            parts[0] = Code("(@0 + 0.0)", parts[:1], dtype, shape, True)
        if kind == "cas":
            return [Code(f"{self.variable(dtype, shape)} = bl.atomic_cas({at}, 1, @0)", parts[:1])]
        old = self.variable(dtype, shape)
        return [Code(f"{old} = bl.atomic_{kind}({at}, @0, @1{scope})", parts)]

    def in_place(self):
        """Read and write one program's memory through two arguments that overlap."""
        dtype, shape = self.choice((*INTS, *FLOATS)), self.shape()
        (offsets, span), (others, other_span) = self.distinct(shape), self.distinct(shape)
        kind = self.pick(same=3, shifted=2, shuffled=2)
        span, shift = max(span, other_span) + 16, self.choice((1, 4, 16)) * (kind == "shifted")
        start, memory = f"bl.program_id(0) * {self.number(span)}", self.name("shared")
        first, second = self.shuffled([0, shift])
        read, written = (
            self.argument("shared", (memory, dtype, span * self.programs, at))
            for at in (first, second)
        )
        written = read if not shift and self.chance(0.5) else written
        read = f"bl.load({read} + {start} + {offsets})"
        written += f" + {start} + {others if kind == 'shuffled' else offsets}"
        parts = [self.value(dtype, shape, 1), self.mask(shape, 1)]
        old, mask = self.name("old"), ", @1" * self.chance(0.3)
        views = [old, old, old] + [f"bl.flip({old})"] * (kind != "same" and bool(shape))
        new = self.choice([f"{view} + @0" for view in views] + ["@0"])
        lines = [f"{old} = {read}", f"bl.store({written}, {new}{mask})"]
        if kind != "same":  # on a CPU, a load has ended before a later store begins
            lines = [lines[0], "if ON_GPU: bl.debug_barrier()", lines[1], "bl.debug_barrier()"]
        if new == "@0" or self.chance(0.3):
            lines.append(f"{self.variable(dtype, shape)} = {old}")
        if self.chance(0.4):
            lines.append(f"{self.variable(dtype, shape)} = {read}")
            lines += ["bl.debug_barrier()"] * (kind != "same")
        return [Code("\n".join(lines), parts)]

    def condition(self):
        if self.chance(0.4):
            return self.value("int1", (), 2)
        small = self.choice(self.small[-2:])
        compare = self.choice(("<", "==", "!=", ">", "% 2 <", "% 3 =="))
        return Code(f"({small} {compare} {self.number(self.choice((1, 1, 2)))})", [], "int1")

    def branch(self):
        test, body = self.condition(), self.nested(self.randint(1, 3))
        orelse = self.nested(self.randint(1, 2)) if self.chance(0.5) else []
        return [Code("if @0:", [test], body=body, orelse=orelse)]

    def leave(self):
        how = (
            self.choice(("break", "continue", "continue", "break", "return"))
            if self.loops
            else "return"
        )
        test = self.condition()
        return [Code(f"if @0{' and bl.program_id(0) == 1' * (how == 'return')}: {how}", [test])]

    def loop(self):
        index, trips, parts = self.name("i"), self.number(self.choice((0, 1, 2, 3, 3, 5))), []
        if self.chance(0.25):
            trips, parts = "(@0 & 3)", [self.value("int32", (), 1)]
        small = self.choice(self.small)
        heading = self.choice(
            [
                f"for {index} in range({trips}):",
                f"for {index} in range({trips}):",
                f"for {index} in range({small} % 4, {trips} + 4, {self.number(2)}):",
                f"for {index} in range({trips} + 1, 0, -{self.randint(1, 2)}):",
                f"for {index} in bl.range({trips}, num_stages={self.randint(1, 3)}):",
                f"for {index} in range(bl.program_id(0), {self.number(7)}, bl.num_programs(0)):",
                f"for {index} in bl.static_range(2):",
                f"{index} = 0\nwhile {index} < {trips} % 6:",
            ]
        )
        self.small.append(index)
        body = self.nested(self.randint(1, 4), loop=True)
        self.small.pop()
        if "while" in heading:  # in the text, where shrinking cannot remove it
            heading += f"\n    {index} += 1\n    # and then:"
        return [Code(heading, parts, body=body)]

    def walk(self):
        """A loop that advances pointers, or their offsets."""
        dtype, shape = self.choice((*INTS, *FLOATS)), self.shape()
        at, index, array = self.name("at"), self.name("i"), self.array("input", dtype)
        start, address = self.pointers(array, shape), at
        if self.chance(0.3):
            start, address = start.replace(array, "bl.program_id(0)"), f"{array} + {at}"
        step = self.choice((self.number(16), self.number(3), index, f"{index} * 16", "-8"))
        move = self.choice([f"{at} += {step}"] * 3 + [f"if {index} % 2 == 1: {at} += {step}"])
        if self.chance(0.1) and address == at:
            move = f"{at} = {self.pointers(self.array('input', dtype), shape)}"
        lines, trips = [f"{at} = {start} + 64"], self.randint(0, 5)
        if address != at and self.chance(0.5):  # it goes over 2^31 in all, and never overflows
            back, sign = self.name("back"), self.choice((1, -1))
            first, step = (self.number(sign * n) for n in (2**20 - 2**31, 2**29 + 2**28))
            lines += [f"{at} += {first}", f"{back} = -bl.cast({first}, bl.int64)"]
            address = f"{array} + {back} + {at}"
            move = move.replace(f"{at} +=", f"{at} += {step}; {back} -= {step}; {at} +=")
        total = self.variable(dtype, shape)
        lines.append(f"{total} = bl.zeros({shape}, bl.{dtype})")
        lines.append(f"for {index} in range({self.number(trips)}):")
        self.small.append(index)
        body = [Code(f"{total} += bl.load({address}, @0)", [self.mask(shape, 1)]), Code(move)]
        if self.chance(0.2):
            body.insert(self.below(3), Code(f"bl.multiple_of({at}, {(1,) * (len(shape) or 1)})"))
        body += self.nested(self.randint(0, 1), loop=True)
        self.small.pop()
        return [Code("\n".join(lines), body=body), Code(f"{total} -= bl.load({address})")]

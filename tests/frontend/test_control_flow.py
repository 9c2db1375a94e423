"""Loops, branches and exits compute what the same text computes in Python."""

import itertools
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import blockdsl
import blockdsl.language as bl
from tests.kernel_files import load_module


@blockdsl.kernel
def tabulate(function: bl.constexpr, cases, out):
    row = bl.program_id(0)
    bl.store(out + row, function(bl.load(cases + 2 * row), bl.load(cases + 2 * row + 1)))


def assert_as_in_python(function, values=range(-2, 7)):
    cases = np.array(list(itertools.product(values, repeat=2)), np.int32)
    out = np.full(len(cases), -99, np.int64)
    tabulate[(len(cases),)](function, cases, out)
    assert out.tolist() == [function.fn(a, b) for a, b in cases.tolist()]


@blockdsl.kernel
def break_and_continue(a, b):
    total, i = 0, -1
    for i in range(a):
        if i == b:
            continue
        if i > b + 1:
            break
        total += i + 1
    return total * 10 + i


@blockdsl.kernel
def return_from_nested_loops(a, b):
    count = 0
    for i in range(a):
        for j in range(b, 0, -1):
            count += 1
            if i * j == 6:
                return count * 100 + j
            if j == i:
                break
    return -count


@blockdsl.kernel
def while_true(a, b):
    while True:
        a += 2
        if a < b:
            continue
        if a > 3:
            return a


@blockdsl.kernel
def while_with_exits(a, b):
    steps = 0
    while a < 6 and steps < b:
        steps += 1
        a += 1
        if a == 2:
            continue
        if a == 4:
            break
        a += 1
    return steps * 10 + a


@blockdsl.kernel
def exits_from_an_unrolled_loop(a, b):
    total = 0
    for i in (0, 1, 2, 3):
        if i == a:
            break
        if i == b:
            continue
        if total > 4:
            return -total
        total += i + 2
    return total


@blockdsl.kernel
def run_time_steps(a, b):
    total = 0
    if b != 0:
        for i in range(a, 3, b):
            total = total * 3 + i
    for i in reversed(range(a, b, 2)):
        total = total * 3 + i
    return total


@blockdsl.kernel
def a_constant_that_the_loop_changes(a, b, scale=2):
    for _ in range(a):
        scale = scale + b
    return scale


@blockdsl.kernel
def choices_and_logic(a, b):
    if a < 0:
        kind = 1
    elif 0 <= a < b <= 4:
        kind = 2
    elif a in (5, 6) or not b:
        kind = 3
    else:
        return a or b
    return kind * 10 + (a if a > b else 7)


@blockdsl.kernel
def constant_flags(a, b):
    yes = True
    both = yes if a > 0 else True
    if b > 2:
        return 7
    else:
        no = False
        for _ in range(a):
            b += 1
    return (1 if both else 0) + (2 if no else 0) + 4 * b


@blockdsl.kernel
def one_iterator_on_both_sides(a, b):
    pairs, total = zip((1, 2), (a, b)), 0
    if a < b:
        for weight, value in pairs:
            total += weight * value
    else:
        for weight, value in pairs:
            total -= weight * value
    return total


@blockdsl.kernel
def a_name_that_loops_reuse(a, b):
    total = 0
    for i in range(a):
        term = i * i
        total += term
    for i in range(b):
        if i == a:
            continue
        else:
            term = i + 1
        total += term
    for i in (1, 2):
        if i == b:
            return total
        term = total * i
    return term


@pytest.mark.parametrize(
    "function",
    [
        break_and_continue,
        return_from_nested_loops,
        while_true,
        while_with_exits,
        exits_from_an_unrolled_loop,
        run_time_steps,
        a_constant_that_the_loop_changes,
        choices_and_logic,
        constant_flags,
        one_iterator_on_both_sides,
        a_name_that_loops_reuse,
    ],
    ids=lambda function: function.__name__,
)
def test_function_agrees_with_python(backend, function):
    assert_as_in_python(function)


def random_statements(rng, depth, in_loop):
    def value():
        return rng.choice(["a", "b", "x", "y", "1", "2"])

    def test():
        compared = f"{rng.choice('abxy')} {rng.choice(['<', '!='])} {value()}"
        return rng.choice([compared, compared, "flag", f"not flag or {compared}"])

    def truth():
        return rng.choice(["True", "False", "flag", "x < y"])

    def nested(loop):
        return ["    " + line for line in random_statements(rng, depth + 1, loop)]

    lines = []
    for _ in range(rng.randint(1, 3)):
        kinds = ["assign", "flag", "if", "if", "for", "unrolled", "while"]
        kind = rng.choice(kinds if depth < 3 else kinds[:2])
        if kind == "assign":
            lines.append(f"{rng.choice('xy')} = (x * 3 + {value()} - {value()}) & 15")
        elif kind == "flag":
            lines.append("flag = " + rng.choice([truth(), f"{truth()} if {test()} else {truth()}"]))
        elif kind == "if":
            lines += [f"if {test()}:", *nested(in_loop)]
            lines += ["else:", *nested(in_loop)] if rng.random() < 0.5 else []
        elif kind == "while":
            n = f"n{depth}"
            lines += [f"{n} = b", f"while {n} > 0:", f"    {n} -= 1", *nested(True)]
        else:
            over = "range(a)" if kind == "for" else "(1, 2)"
            lines += [f"for i{depth} in {over}:", f"    y = (y + i{depth}) & 15", *nested(True)]
    if depth and rng.random() < 0.5:
        lines.append(
            rng.choice(["return x - y", "return 3", "break", "continue"][: 4 if in_loop else 2])
        )
    return lines


@pytest.mark.parametrize("seed", range(40))
def test_random_control_flow_agrees_with_python(seed, tmp_path):
    body = [
        "x, y, flag = a & 15, 0, False",
        *random_statements(random.Random(seed), 0, False),
        "return x * 16 + y + (256 if flag else 0)",
    ]
    text = "@blockdsl.kernel\ndef f(a, b):\n" + "".join(f"    {line}\n" for line in body)
    with blockdsl.use_backend("interpreter"):
        assert_as_in_python(load_module(tmp_path, text).f, range(4))


@blockdsl.kernel
def first_negative_row(x, out, rows):
    col = bl.arange(0, 8)
    at = x + col
    best = (bl.zeros((8,), bl.float32), 0)
    for _ in range(rows):
        row = bl.load(at)
        if bl.min(row) < 0:
            bl.store(out + col, row + best[0] * best[1])
            return
        best = (bl.maximum(best[0], row), best[1] + 1)
        at += 8
    bl.store(out + col, best[0])


@pytest.mark.parametrize("negative", [0, 2, None])
def test_blocks_pointers_and_tuples_leave_a_loop_early(backend, negative):
    x = np.random.default_rng(0).integers(0, 9, (4, 8)).astype(np.float32)
    wanted = x.max(0)
    if negative is not None:
        x[negative, 3] = -1
        wanted = x[negative] + x[:negative].max(0, initial=0) * negative
    out = np.zeros(8, np.float32)
    first_negative_row[(1,)](x, out, 4)
    assert_array_equal(out, wanted)


@blockdsl.kernel
def count_trips(out, start, stop, step):
    iterations, last = 0, start
    for i in range(start, stop, step):
        iterations, last = iterations + 1, i
    bl.store(out, iterations)
    bl.store(out + 1, last)


@pytest.mark.parametrize(
    "bounds",
    [(2**31 - 9, 2**31 - 1, 5), (-(2**31), 2**31 - 1, 2**30 + 1), (-(2**31) + 7, -(2**31), -5)],
    ids=str,
)
def test_a_range_at_the_edge_of_int32_does_not_overflow(backend, bounds):
    out = np.zeros(2, np.int64)
    count_trips[(1,)](out, *bounds)
    assert out.tolist() == [len(range(*bounds)), range(*bounds)[-1]]


@blockdsl.kernel
def count_mixed_trips(out, n, step):
    down, up, narrow = 0, 0, 0
    for _ in range(n.to(bl.uint32) - 1, -1, -1):
        down += 1
    for _ in range(-n, n.to(bl.uint64), 2):
        up += 1
    for i in range(n.to(bl.uint8), (n // 2).to(bl.uint8), step.to(bl.int8)):
        narrow += i
    bl.store(out + bl.arange(0, 2), bl.join(down, up))
    bl.store(out + 2, narrow)


def test_a_range_of_signed_and_unsigned_bounds_goes_by_their_values(backend):
    out = np.zeros(3, np.int32)
    count_mixed_trips[1](out, 7, -2)
    assert out.tolist() == [7, 7, 7 + 5]


@blockdsl.kernel
def size_stays_constant(out, n, SIZE: bl.constexpr, GROW: bl.constexpr):
    for k in range(n):
        if GROW:
            SIZE += 1
        bl.store(out + k * SIZE + bl.arange(0, SIZE), k)


def test_an_assignment_that_is_compiled_out_leaves_a_constant_constant(backend):
    out = np.zeros(8, np.int32)
    size_stays_constant[(1,)](out, 2, 4, False)
    assert out.tolist() == [0] * 4 + [1] * 4


@blockdsl.kernel
def count_to_loaded(cell, n):
    if n > 0:
        steps = range(bl.load(cell))
    else:
        return
    total = 0
    for i in steps:
        total += i
    bl.store(cell, total)


def test_a_range_takes_its_bounds_out_of_a_branch(backend):
    cell = np.full(1, 5, np.int32)
    count_to_loaded[1](cell, 2)
    assert cell[0] == 10


@blockdsl.kernel
def by_kind(kind):
    if kind == 0:
        return 10
    elif kind == 1:
        return 20


@blockdsl.kernel
def store_by_kind(out, kind):
    by_kind(kind + 5)
    bl.store(out, by_kind(kind))


def test_a_missing_return_faults_only_where_its_value_is_used(backend):
    out = np.zeros(1, np.int32)
    store_by_kind[1](out, 1)
    assert out[0] == 20
    with pytest.raises(blockdsl.KernelFault, match="`by_kind` ended without returning") as caught:
        store_by_kind[1](out, 2)
    assert "bl.store(out, by_kind(kind))" in str(caught.value)

"""Each refusal is a CompilationError at the user's line, in the user's terms."""

import textwrap
import traceback

import numpy as np
import pytest

import blockdsl
from blockdsl.frontend.limits import MAX_NESTING
from tests.kernel_files import load_module

PRELUDE = """import itertools
def plain(x):
    return x

@blockdsl.kernel
def ping(x):
    return pong(x)

@blockdsl.kernel
def pong(x):
    return ping(x + 1)

@blockdsl.kernel
def k(out, n, SIZE: bl.constexpr):
    i = bl.arange(0, 8)
"""

# The line at fault ends in `#!`. Then come words that the message holds outside the quoted source.
CASES = {
    "closure that outlives a branch": (
        "def hold(v):\n    return lambda: v\n"
        "if n > 0:\n    f = hold(bl.load(out))  #!\nelse:\n    return\nbl.store(out, f())",
        "nested function",
    ),
    "with": ("with n:  #!\n    pass", "`with` is not supported"),
    "try": ("try:  #!\n    pass\nfinally:\n    pass", "`try` is not supported"),
    "import": ("from os import path  #!", "`import` is not supported"),
    "set": ("s = {1, 2}  #!", "`set` is not supported"),
    "loop else": ("for j in range(n):  #!\n    pass\nelse:\n    pass", "`else`"),
    "builtin": ("open('x')  #!", "Python's `open`"),
    "misspelt variable": ("bl.store(ouut, 1)  #!", "Did you mean `out`?"),
    "misspelt function": ("bl.stoer(out, 1)  #!", "Did you mean `store`?"),
    "misspelt method": ("i.reshaep(2, 4)  #!", "Did you mean `reshape`?"),
    "misspelt keyword": ("bl.load(out, maks=True)  #!", "maks"),
    "misspelt dtype": ("i.to('flaot16')  #!", "float16"),
    "plain function": ("plain(n)  #!", "@blockdsl.kernel"),
    "argument count": ("ping(n, n)  #!", "wrong arguments for `ping`"),
    "shapes": ("x = 2 * (i + bl.arange(0, 4))  #!", "(8,) and (4,)"),
    "types": ("x = i * 0.5 & 1  #!", "needs integers"),
    "literal": ("x = i.to(bl.uint8) < 300  #!", "300 does not fit in uint8"),
    "size": ("bl.arange(0, SIZE)  #!", "SIZE = 1000. Use blockdsl.next_power_of_2(1000) = 1024"),
    "assigned size": ("m = 16\nbl.arange(0, m)  #!", "bl.constexpr"),
    "size that is 1": ("bl.arange(0, n)  #!", "compile-time constant"),
    "block condition": ("if i > 2:  #!\n    pass", "bl.where"),
    "block item": ("i[0] = 1  #!", "bl.where"),
    "tuple index": ("x = (1, 2)[n]  #!", "compile-time constant"),
    "host function": ("blockdsl.next_power_of_2(n)  #!", "a compile-time number is needed"),
    "unpacking": ("a, b = 1, 2, 3  #!", "3 values into 2"),
    "zero division": ("x = SIZE // 0  #!", "ZeroDivisionError"),
    "carried type": (
        "t = 0\nfor j in range(n):\n    t += 0.5  #!",
        "int32 before the loop, but fp32",
    ),
    "carried shape": ("t = 0\nwhile n > 0:\n    t = t + i  #!", "int32[8]"),
    "unread carried type": ("t = 0\nfor j in range(n):\n    t = i  #!\nt += 1", "int32[8]"),
    "type at a break": (
        "t = 0\nwhile n > 0:\n    if n > 1:\n        if n > 2:\n            t = 0.5  #!\n"
        "        break\nbl.store(out, t)",
        "fp32 on one side",
    ),
    "value lost at a break": (
        "if n > 0:\n    t = 1\nfor j in (0,):\n    if n > 1:\n        break\n    t = 2\n"
        "bl.store(out, t)  #!",
        "only one side",
    ),
    "type lost at a break": (
        "t = 1\nfor j in range(n):\n    if n > 1:\n        t = 0.5  #!\n    if n > 2:\n"
        "        break\n    t = 7\nbl.store(out, t)",
        "fp32 on one side",
    ),
    "function defined in a loop": (
        "def f(): pass\nfor j in range(n):\n    def f(): return 1  #!\nf()",
        "before the loop",
    ),
    "decorator": ("@ping\ndef f(): pass  #!", "cannot have a decorator"),
    "walrus in a comprehension": ("[n := n + j for j in (1, 2)]  #!", "`:=` is not supported"),
    "outer list": ("t = [1]\ndef f():\n    t[0] = 2  #!\nf()", "not this function's"),
    "dict from a branch": (
        "if n > 0:\n    d = {0: bl.load(out)}\nelse:\n    return\nd[0]  #!",
        "cannot take tensors out",
    ),
    "changed dict": ("d = {}\nif n > 5:\n    d.update(a=1)  #!", "cannot change a dict"),
    "power": ("x = 10**10**9  #!", "over 4096 bits"),
    "pow": ("x = pow(SIZE, 10**9)  #!", "over 4096 bits"),
    "shift": ("x = 1 << 10**10  #!", "over 4096 bits"),
    "squaring": (
        "for j in bl.static_range(60):\n    SIZE: bl.constexpr = SIZE * SIZE  #!",
        "over 4096 bits",
    ),
    "repeated tuple": ("x = (0,) * 10**9  #!", "over 100000 members"),
    "repeated text": ("x = 10**9 * 'ab'  #!", "over 100000 members"),
    "doubled tuple": ("t = (n,)\nfor j in bl.static_range(60):\n    t += t  #!", "members"),
    "shared tuple": ("t = n\nfor j in bl.static_range(60):\n    t = (t, t)  #!", "members"),
    "huge sum": ("x = sum(range(10**30))  #!", "unrolls to over"),
    "huge unpacking": ("a, *b = range(10**9)  #!", "unrolls to over"),
    "branch type": ("x = 1\nif n > 0:\n    x = 0.5  #!\nbl.store(out, x)", "fp32 on one side"),
    "one branch": ("if n > 0:\n    x = 1\nbl.store(out, x)  #!", "only one side"),
    "loop local": ("for j in range(n):\n    x = 1\nbl.store(out, x)  #!", "only inside"),
    "loop index": ("for j in range(n):\n    pass\nbl.store(out, j)  #!", "only inside"),
    "float range": ("for j in range(0.5):  #!\n    pass", "must be integers"),
    "endless": ("while True:  #!\n    pass", "never ends"),
    "assert": ("assert SIZE < 10, f'{SIZE} is big'  #!", "1000 is big"),
    "raise": ("raise ValueError('no good')  #!", "no good"),
    "unrolling": ("for j in bl.static_range(10**9):  #!\n    pass", "unrolls to over"),
    "combiner": ("bl.reduce(i, 0, lambda a, b: a + bl.sum(b + i))  #!", "only work on scalars"),
}


def refusal(module):
    with blockdsl.use_backend("interpreter"), pytest.raises(blockdsl.CompilationError) as caught:
        module.k[(1,)](np.zeros(8, np.float32), 2, 1000)
    return caught.value


@pytest.mark.parametrize("name", CASES)
def test_refusal_names_the_line_and_the_cause(name, tmp_path):
    body, words = CASES[name]
    error = refusal(load_module(tmp_path, PRELUDE + textwrap.indent(body, "    ") + "\n"))
    lines = (tmp_path / "user.py").read_text().splitlines()
    number = next(n for n, line in enumerate(lines, 1) if line.endswith("#!"))
    assert str(error).startswith(f"user.py:{number}: ")
    assert lines[number - 1].strip() in str(error)
    assert words in f"{error.cause} {error.advice}"
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    assert not any("frontend" in file and "tests" not in file for file in files)
    assert error.__suppress_context__


def test_recursion_shows_the_chain_of_calls(tmp_path):
    assert str(refusal(load_module(tmp_path, PRELUDE + "    ping(n)\n"))) == textwrap.dedent("""\
        user.py:13: recursive call of `ping`
            return ping(x + 1)
                   ^^^^^^^^^^^
          Calls are inlined, so compile-time values must end them within 32 levels. Use a loop.
        called from user.py:9:
            return pong(x)
                   ^^^^^^^
        called from user.py:18:
            ping(n)
            ^^^^^^^""")


def test_recursion_on_a_constant_that_never_ends_is_refused(tmp_path):
    text = "@blockdsl.kernel\ndef k(out, n, SIZE: bl.constexpr):\n    k(out, n, SIZE + 1)\n"
    assert "recursive call of `k`" in str(refusal(load_module(tmp_path, text)))


@pytest.mark.parametrize(
    "body",
    [
        "x = bl.randint(1, n, n_rounds=10**9)",
        "x = sum(bl.arange(0, 2**20))",
        "for j in bl.static_range(100): bl.sort(i)",
        "for j in bl.static_range(100): " + " + ".join(["j"] * 100),
        "sum(itertools.count())",
        "f = lambda x, d: f(f(x, d - 1), d - 1) if d else x\n    f(n, 30)",
        "t: bl.constexpr = (0,) * 3000\n    for j in bl.static_range(1000): (lambda t: 0)(t)",
    ],
    ids=["library loop", "elements", "repeats", "expression", "iterator", "inlining", "table"],
)
def test_work_that_few_statements_make_is_limited_too(body, tmp_path, monkeypatch):
    monkeypatch.setattr("blockdsl.frontend.limits.MAX_OPERATIONS", 2000)
    monkeypatch.setattr("blockdsl.frontend.frame.MAX_STEPS", 5000)
    assert "unrolls to over" in str(refusal(load_module(tmp_path, f"{PRELUDE}    {body}\n")))


def elif_chain(tmp_path, depth):
    arms = "".join(f"    elif n == {at}:\n        bl.store(out, {at})\n" for at in range(1, depth))
    return load_module(tmp_path, f"{PRELUDE}    if n == 0:\n        pass\n{arms}")


def test_nesting_runs_up_to_its_limit_and_is_refused_past_it(backend, tmp_path):
    out = np.zeros(1, np.float32)
    elif_chain(tmp_path, MAX_NESTING).k[1](out, MAX_NESTING - 1, 8)
    assert out[0] == MAX_NESTING - 1
    assert f"nested over {MAX_NESTING} deep" in str(refusal(elif_chain(tmp_path, MAX_NESTING + 1)))


def test_an_attribute_is_not_assigned_under_a_run_time_branch(tmp_path):
    text = """
        @blockdsl.aggregate
        class Clamped:
            value: bl.tensor

            @blockdsl.kernel
            def __init__(self, x):
                self.value = x
                if x > 9:
                    self.value = x * 0 + 9
    """
    module = load_module(tmp_path, textwrap.dedent(text) + PRELUDE + "    Clamped(n)\n")
    assert "cannot be assigned in a run-time branch" in str(refusal(module))


def test_a_kernel_called_without_a_grid_says_how_to_launch(tmp_path):
    with pytest.raises(blockdsl.CompilationError, match=r"kernel\[grid\]"):
        load_module(tmp_path, PRELUDE).k(np.zeros(8), 1, 8)


def test_a_kernel_without_source_is_refused():
    scope = {}
    exec("def f(x): pass", scope)
    with pytest.raises(blockdsl.CompilationError, match="source of `f` cannot be found"):
        blockdsl.kernel(scope["f"])

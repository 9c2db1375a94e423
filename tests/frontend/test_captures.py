"""Whatever a compilation reads is captured, and a launch checks only what the kernel reads."""

import gc
import sys
import threading
import weakref

import numpy as np
import pytest

import blockdsl
from tests.kernel_files import load_module

# Each source gives 1 through `get()`, until `change()` makes that 2.
SOURCES = {
    "global": "V = 1\ndef get(): return V\ndef change(): globals().update(V=2)",
    "dict": "D = {'v': [1]}\ndef get(): return D['v'][0]\ndef change(): D['v'][0] = 2",
    "environment": """
def get(): return int(os.getenv("BLOCKDSL_TEST_VALUE", "1"))
def change(): os.environ["BLOCKDSL_TEST_VALUE"] = "2"
""",
    "thread-local": """
local = threading.local()
def get(): return getattr(local, "v", 1)
def change(): local.v = 2
""",
    "context variable": """
variable = contextvars.ContextVar("v", default=1)
def get(): return variable.get()
def change(): variable.set(2)
""",
    "file": """
file = pathlib.Path(__file__).with_suffix(".txt")
file.write_text("1")
def get(): return int(file.read_text())
def change(): file.write_text("2")
""",
    "file through NumPy": """
name = __file__ + ".npy"
np.save(name, 1)
def get(): return int(np.load(name))
def change(): np.save(name, 2)
""",
    "buffer": "B = (ctypes.c_int * 1)(1)\ndef get(): return B[0]\ndef change(): B[0] = 2",
    "bound method": "D = {0: 1}\nat = D.get\ndef get(): return at(0)\ndef change(): D[0] = 2",
    "default": "def get(v=[1]): return v[0]\ndef change(): get.__defaults__[0][0] = 2",
    "function's attribute": "def get(): return get.v\nget.v = 1\ndef change(): get.v = 2",
    "function's code": "def get(): return 1\ndef change(): get.__code__ = (lambda: 2).__code__",
    "cache": """
V = 1
@functools.cache
def get(): return V
def change(): globals().update(V=2); get.cache_clear()
""",
    "computed name": """
N = types.SimpleNamespace(ab=1)
def get(): return operator.attrgetter("a" + str("b"))(N)
def change(): N.ab = 2
""",
    "attribute that appears": """
N = types.SimpleNamespace()
def get():
    try: return N.v
    except AttributeError: return 1
def change(): N.v = 2
""",
    "shadowed builtin": "def get(): return abs(1)\ndef change(): globals().update(abs=lambda _: 2)",
    "import": """
def get():
    import string
    return 1 + hasattr(string, "blockdsl_test_value")
def change(): patch.setattr("string.blockdsl_test_value", 0, raising=False)
""",
    "slot": """
class S: __slots__ = ("v",)
s = S(); s.v = 1
def get(): return s.v
def change(): s.v = 2
""",
    "kernel's attribute": """
@blockdsl.kernel
def f(): pass
f.v = 1
def get(): return f.v
def change(): f.v = 2
""",
    "class made by a call": """
C = dataclasses.make_dataclass("C", [("v", int, 1)])
def get(): return C.v
def change(): C.v = 2
""",
    "hidden method": """
class C:
    def v(self): return 1
c = C()
def get(): return c.v()
def change(): c.v = lambda: 2
""",
}
IMPORTS = """
import collections, contextvars, ctypes, dataclasses, enum, functools, math, operator, os, pathlib
import threading, types
import numpy as np
"""
USERS = """
call = bl.constexpr_function(lambda: get())
fresh = bl.constexpr_function(lambda: types.SimpleNamespace(v=get()))
scaled = bl.constexpr_function(lambda x: x * get())

class Object:
    v = property(lambda self: get())
    def __getitem__(self, key): return get()
    def __call__(self): return get()
    def __bool__(self): return get() == 2
    def __len__(self): return get()
    def __iter__(self): return iter([get()])
    def __index__(self): return get()
    def __float__(self): return float(get())
    def __neg__(self): return get()
    def __radd__(self, other): return get()
    def __gt__(self, other): return get() > other
    def __format__(self, spec): return str(get())
    def __repr__(self): return str(get())
    keys = lambda self: ["ndigits"]
o = Object()

class Dynamic:
    def __getattr__(self, name): return get()

class Named(collections.namedtuple("Named", "x")):
    v = property(lambda self: self.x * get())

@bl.aggregate
class Record:
    x: bl.tensor
    v = property(lambda self: self.x * get())
    def method(self): return self.x * get()
    def __neg__(self): return self.x * get()

dynamic, objects = Dynamic(), (o,)

@blockdsl.kernel
def k(out):
    one = bl.program_id(0) + 1
    v = 1
    BODY
    bl.store(out, v)
"""
USES = [
    "v = call()",
    "v = fresh().v",
    "v = scaled(one)",
    "v = o.v",
    "v = getattr(o, 'v')",
    "v = dynamic.v",
    "v = o[0]",
    "v = objects[0][0]",
    "v = o()",
    "v = 2 if o else 1",
    "if o: v = 2",
    "v = (o and 2) or 1",
    "v = 2 - (not o)",
    "v += (one > 0) and o",
    "v += len([0 for _ in 'a' if o])",
    "while o: v = 2; break",
    "v = len(o)",
    "for v in o: pass",
    "v, = o",
    "v = max(0, *o)",
    "v = sum(o)",
    "v = len(str(round(1.125, **o))) - 2",
    "v = (0, 1, 2)[o]",
    "t = (1, 1, 1); t[o] = 2; v = t[2]",
    "v = bl.arange(0, o).numel",
    "for i in bl.static_range(o): v = i + 1",
    "v = int(float(o))",
    "v = -o",
    "v = 0 + o",
    "c: bl.constexpr = 0; c += o; v = c",
    "v += o > 1",
    "v = int(f'{o}')",
    "v = int(f'{o!r}')",
    "v = sum(map(lambda _: call(), 'a'))",
    "v = Named(1).v",
    "v = Record(one).v",
    "v = Record(one).method()",
    "v = -Record(one)",
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKDSL_TEST_VALUE", "1")

    def load(text):
        module = load_module(tmp_path, IMPORTS + text)
        module.patch = monkeypatch
        return module

    return load


def assert_follows(module, backend):
    """Assert that the kernel compiles once while nothing changes, and again after the change."""
    out = np.zeros(1, np.int32)
    with blockdsl.use_backend(backend):
        for value in (1, 2):
            assert len({module.k[1](out) for _ in range(4)}) == 1
            assert out[0] == value
            module.change()


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_of_a_value_is_watched(source, load):
    assert_follows(load(SOURCES[source] + "\n" + USERS.replace("BODY", USES[0])), "cpu")


@pytest.mark.parametrize("source", ["global", "environment"], ids=["pure", "impure"])
@pytest.mark.parametrize("use", USES)
def test_every_use_of_an_object_is_watched(use, source, load):
    assert_follows(load(SOURCES[source] + "\n" + USERS.replace("BODY", use)), "interpreter")


@pytest.mark.parametrize("use", USES[1:4])
def test_the_native_launch_asks_again(use, load):
    assert_follows(load(SOURCES["environment"] + USERS.replace("BODY", use)), "cpu")


# Each case has the code above the kernel, the expression that it stores, and the change.
DIRECT = {
    "environment": (
        "",
        "int(os.environ['BLOCKDSL_TEST_VALUE'])",
        "os.environ.update(BLOCKDSL_TEST_VALUE='2')",
    ),
    "getenv": (
        "",
        "int(os.getenv('BLOCKDSL_TEST_VALUE'))",
        "os.environ.update(BLOCKDSL_TEST_VALUE='2')",
    ),
    "nested item": ("D = {'a': [{'b': 1}]}", "D['a'][0]['b']", "D['a'][0].update(b=2)"),
    "view of a dict": ("D = {0: 1}; V = D.values()", "sum(V)", "D.update({0: 2})"),
    "module for another": (
        "M = math",
        "M.floor(1.0)",
        "globals().update(M=types.SimpleNamespace(floor=bl.constexpr(lambda _: 2)))",
    ),
    "shadowed builtin": ("", "abs(1)", "globals().update(abs=bl.constexpr(lambda _: 2))"),
    "callee's default": (
        "T = [1]\n@blockdsl.kernel\ndef f(t=T): return t[0]",
        "f()",
        "T.insert(0, 2)",
    ),
    "wrapped partial": (
        "T = [1]\nf = bl.constexpr_function(functools.partial(operator.getitem, T))",
        "f(0)",
        "T.insert(0, 2)",
    ),
    "special method": ("T = [1]\nf = T.__len__", "f()", "T.__setitem__(slice(None), [0, 0])"),
    "builtin": ("V = 1\nf = bl.core.builtin(lambda _semantic: V)", "f()", "globals().update(V=2)"),
    "kernel's attribute": ("@blockdsl.kernel\ndef f(): pass\nf.v = 1", "f.v", "setattr(f, 'v', 2)"),
    "aggregate's constant": ("@bl.aggregate\nclass A: C = 1", "A().C", "setattr(A, 'C', 2)"),
    "aggregate's default": (
        "@bl.aggregate\nclass A: x: bl.tensor = 1",
        "A().x",
        "setattr(A, 'x', 2)",
    ),
    "an enum's list": ("class E(enum.Enum): A = [1]", "E.A.value[0]", "E.A.value.insert(0, 2)"),
    "an equal object": (
        "class C:\n    def __init__(self, v): self.v = v\n    __eq__ = lambda *_: True\n"
        "    __hash__ = lambda _: 0\nc = C(1)",
        "c.v",
        "globals().update(c=C(2))",
    ),
}
STORE = "{}\n@blockdsl.kernel\ndef k(out):\n    bl.store(out, {})\ndef change(): {}\n"


@pytest.mark.parametrize("case", DIRECT)
def test_what_the_kernel_itself_reads_is_watched(case, load):
    assert_follows(load(STORE.format(*DIRECT[case])), "cpu")


def test_each_thread_sees_its_own_value(load):
    module, seen = load(STORE.format("local = threading.local()", "local.v", "pass")), {}

    def work(value):
        module.local.v, out = value, np.zeros(3, np.int32)
        with blockdsl.use_backend("cpu"):
            for _ in range(3):
                module.k[1](out)
        seen[value] = out[0]

    for value in (1, 2, 3):
        (thread := threading.Thread(target=work, args=(value,))).start()
        thread.join()
    assert seen == {1: 1, 2: 2, 3: 3}


def test_a_read_that_starts_to_fail_is_an_error_at_its_line(load, monkeypatch):
    module = load(STORE.format(*DIRECT["environment"]))
    for _ in range(3):
        module.k[1](np.zeros(1))
    monkeypatch.delenv("BLOCKDSL_TEST_VALUE")
    with pytest.raises(blockdsl.CompilationError, match="KeyError: 'BLOCKDSL_TEST_VALUE'"):
        module.k[1](np.zeros(1))


@pytest.mark.parametrize("use", USES[:3])
def test_a_value_that_is_never_the_same_is_refused(use, load):
    source = "import itertools\ncount = itertools.count()\ndef get(): return next(count)"
    with pytest.raises(blockdsl.CompilationError, match="different each time") as caught:
        load(source + USERS.replace("BODY", use)).k[1](np.zeros(1))
    assert use in str(caught.value)


def test_running_the_front_end_again_prints_nothing_and_keeps_no_array(load, capsys):
    body = "v = scaled(one); bl.static_print('compiling')"
    module, out = load(SOURCES["environment"] + USERS.replace("BODY", body)), np.zeros(1)
    for _ in range(3):
        module.k[1](out)
    assert capsys.readouterr().out == "compiling\n"
    array = weakref.ref(out)
    del out
    gc.collect()
    assert array() is None


PURE = """
@dataclasses.dataclass
class Settings:
    size: int = 4

class Mode(enum.IntEnum):
    FAST = 1

Pair = collections.namedtuple("Pair", "a b")
settings, MODE, SIZES = Settings(), Mode.FAST, (1, 2)

@bl.constexpr_function
def bits(given):
    assert isinstance(given, Settings), f"{given} is wrong"
    return int(np.log2(given.size)) + math.ceil(SIZES[0] / 2) + np.finfo("float32").bits

twice = bl.core.builtin(lambda x, _semantic: x * 2)

@bl.aggregate
class Sum:
    x: bl.tensor
    def __init__(self, x): self.x = bl.abs(x)
    def __add__(self, other): return Sum(self.x + other.x)
    twice = property(lambda self: self.x * SIZES[1])
    @blockdsl.kernel
    def half(self): return self.x / 2

@blockdsl.kernel
def k(out):
    total = Sum(bl.load(out)) + Sum(bits(settings))
    pair = Pair(twice(total.twice), total.half())
    for i in range(settings.size):
        if MODE == Mode.FAST and settings is not None:
            bl.store(out, min(*pair, pair.a).to(np.float32) + MODE.value + float("inf"))
"""


def test_pure_code_leaves_the_launch_native(load):
    module, out, called = load(PURE), np.zeros(1, np.float32), []
    with blockdsl.use_backend("cpu"):
        for _ in range(3):
            module.k[1](out)
        launch = module.k[1]
        sys.setprofile(
            lambda frame, event, _: event == "call" and called.append(frame.f_code.co_qualname)
        )
        launch(out)
        sys.setprofile(None)
    assert called == []

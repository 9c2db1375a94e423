"""The public names and signatures of the installed Triton are all here."""

import inspect

import pytest
import triton
import triton.language as tl

import blockdsl.language as bl
from blockdsl.compat import modules

# Their constructors take handles into Triton's own IR, which no kernel has.
MADE_BY_THE_COMPILER = {"tensor", "tensor_descriptor", "tensor_descriptor_type"}
DTYPES = [name for name, value in vars(tl).items() if type(value) is tl.dtype]

MODULES = modules.build()


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def plain(value):
    value = getattr(value, "value", value)
    return getattr(value, "name", value)


def parameters(function):
    function = function.fn if isinstance(function, triton.JITFunction) else function
    declared = inspect.signature(function).parameters.values()
    return [p for p in declared if p.name not in ("_semantic", "_generator")]


def assert_takes_the_same_calls(ours, theirs):
    """Names, order and defaults agree. Ours may have further defaults and keywords."""
    mine, wanted = parameters(ours), parameters(theirs)
    assert [(p.name, p.kind) for p in mine[: len(wanted)]] == [(p.name, p.kind) for p in wanted]
    for have, want in zip(mine, wanted):
        assert want.default is want.empty or plain(have.default) == plain(want.default), want
    assert all(extra.default is not extra.empty for extra in mine[len(wanted) :])


def test_the_version_is_the_one_that_is_followed():
    assert triton.__version__ == modules.VERSION


@pytest.mark.parametrize("name", public(tl))
def test_language(name):
    ours, theirs = getattr(bl, name), getattr(tl, name)
    assert name in bl.__all__
    if inspect.ismodule(theirs):
        assert inspect.ismodule(ours)
    elif not callable(theirs):
        assert str(ours) == str(theirs)
    elif name == "PropagateNan":
        assert {m.name: m.value for m in ours} == {m.name: m.value for m in theirs}
    elif name == "slice":
        assert ours is slice
    elif name in ("dtype", "pointer_type"):
        assert str(ours("fp16")) == str(theirs("fp16" if name == "dtype" else tl.float16))
    elif name not in MADE_BY_THE_COMPILER:
        assert_takes_the_same_calls(ours, theirs)


@pytest.mark.parametrize("name", ["tensor", "tensor_descriptor", "block_type", "constexpr"])
def test_methods(name):
    theirs = set(public(getattr(tl, name)))
    if name == "block_type":  # in Triton it inherits all that a dtype has
        theirs = {"scalar", "nbytes", "with_element_ty", "get_block_shapes", "is_block"}
    # `advance` only raises in Triton; here it is a method of block pointers.
    assert theirs - set(dir(getattr(bl, name))) <= {"advance"}


@pytest.mark.parametrize("name", DTYPES)
def test_dtypes_answer_alike(name):
    ours, theirs = getattr(bl, name), getattr(tl, name)
    assert set(public(theirs)) - set(dir(ours)) == {"to_ir"}
    for method in public(ours):
        if (
            method.startswith("is_")
            and method not in ("is_dtype", "is_void")
            and hasattr(theirs, method)
        ):
            assert getattr(ours, method)() == getattr(theirs, method)(), method
    for fact in ("primitive_bitwidth", "int_bitwidth", "fp_mantissa_width", "exponent_bias"):
        if hasattr(theirs, fact):
            assert getattr(ours, fact) == getattr(theirs, fact), fact


@pytest.mark.parametrize("name", ["math", "random", "target_info"])
def test_submodules(name):
    theirs = getattr(tl, name)
    own = [
        n
        for n in public(theirs)
        if getattr(getattr(theirs, n), "__module__", "") == theirs.__name__
    ]
    assert own and set(own) - set(dir(MODULES[theirs.__name__])) <= {"T"}  # a TypeVar


def test_host_names():
    missing = set(public(triton)) - set(dir(MODULES["triton"]))
    assert missing - {"experimental", "profiler"} == {"AsyncCompileMode", "FutureKernel"}
    for name in ("Config", "JITFunction", "heuristics", "reinterpret"):
        ours, theirs = (parameters(getattr(m, name)) for m in (MODULES["triton"], triton))
        assert [p.name for p in ours] == [p.name for p in theirs]

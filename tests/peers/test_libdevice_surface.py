"""Every libdevice function of the installed Triton is here, with its parameters and overloads."""

import ast
import inspect
import re

import pytest
from triton.language import extra as theirs
from triton.language.extra import libdevice as their_libdevice

from blockdsl.ir.dtypes import to_dtype
from blockdsl.ir.functions import FUNCTIONS
from blockdsl.language import extra


def functions(module):
    tree = ast.parse(inspect.getsource(module))
    return [node for node in tree.body if isinstance(node, ast.FunctionDef)]


def dtypes_in(node):
    return tuple(map(to_dtype, re.findall(r"dtype\('(\w+)'\)", ast.unparse(node))))


@pytest.mark.parametrize("module", [their_libdevice, theirs.cuda.libdevice, theirs.hip.libdevice])
def test_names_and_parameters(module):
    assert len(functions(module)) > 50
    for function in functions(module):
        wanted = [arg.arg for arg in function.args.args if arg.arg != "_semantic"]
        assert list(inspect.signature(getattr(extra.libdevice, function.name)).parameters) == wanted


@pytest.mark.parametrize("module", [theirs.cuda.libdevice, theirs.hip.libdevice])
def test_overloads(module):
    for function in functions(module):
        if function.name in ("jn", "yn"):  # loops in the language, with no MATH node
            continue
        (table,) = (node for node in ast.walk(function) if isinstance(node, ast.Dict))
        for operands, result in zip(table.keys, table.values):
            wanted = "int1" if "core.int1" in ast.unparse(function) else dtypes_in(result)[0]
            if function.name == "clz":  # Triton's two back ends disagree on it, and we follow CUDA
                wanted = "int32"
            assert FUNCTIONS[function.name][dtypes_in(operands)] is to_dtype(wanted), function.name


def test_the_rest_of_extra_cuda():
    assert sorted(extra.cuda.__all__) == sorted(theirs.cuda.__all__)

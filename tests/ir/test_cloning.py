"""Cloning a slice of a graph."""

from blockdsl.errors import Location
from blockdsl.ir.cloning import clone_slice
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import current_graph
from tests.ir.programs import array, load, param


def test_only_what_depends_on_a_replacement_is_cloned():
    i, j, fixed = param("i"), param("j"), load(array())
    varying = load(array().index(i * 4))
    total = varying + fixed
    copies = clone_slice(toposort([total]), {i: j})
    assert copies[varying].src[0] is array().index(j * 4)
    assert copies[total] is copies[varying] + fixed
    assert copies[fixed] is fixed and fixed not in copies


def test_an_effect_in_always_is_cloned_with_its_users():
    value = load(array())
    copies = clone_slice(toposort([value + 1]), {}, always={value})
    assert copies[value] is not value and copies[value].src == value.src
    assert copies[value + 1] is copies[value] + 1


def test_a_node_outside_the_slice_is_shared():
    i = param("i")
    outside = i * 2
    assert clone_slice([outside + i], {i: i + 1})[outside + i] is outside + (i + 1)


def test_rebuild_makes_the_clone_at_the_location_of_the_original():
    graph, i = current_graph(), param("i")
    graph.location = Location("k.py", 3)
    total = i + 5
    graph.location = Location("k.py", 9)
    clone = clone_slice([total], {i: i * 2}, rebuild=lambda node, src: src[0] - src[1])[total]
    assert clone is i * 2 - 5
    assert (clone.loc.line, graph.location.line) == (3, 9)

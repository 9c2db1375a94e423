"""The layout algebra, and the shared layouts that are derived from it."""

import random

import pytest

from blockdsl.backends.nvidia import CHIPS
from blockdsl.gpu.layouts.linear import Layout, axis_bases, bits, blocked_layout, independent, span
from blockdsl.gpu.layouts.shared import SharedLayout, choose_shared_layout


def random_layout(rng, index_bits, warp_bits=2):
    order = tuple(rng.sample(bits(index_bits), index_bits))
    return blocked_layout(order, rng.randrange(max(1, index_bits - 5)), 5, warp_bits)


def held(layout, thread):
    return [layout.element(register, thread) for register in range(layout.length)]


def test_the_example_in_the_module():
    layout = Layout(registers=(1, 16), lanes=(2, 4), warps=(8, 0))
    assert layout.element(3, 0b0101) == 27
    assert layout.dimensions == {"register": (1, 16), "lane": (2, 4), "warp": (8, 0)}
    assert layout.replicas == 0b1000
    assert axis_bases((4, 8), 0) == (8, 16)
    assert axis_bases((4, 8), 1) == (1, 2, 4)


@pytest.mark.parametrize("index_bits", [0, 1, 4, 7, 10])
def test_a_blocked_layout_holds_each_element_once_in_its_first_replicas(index_bits):
    layout = random_layout(random.Random(index_bits), index_bits)
    firsts = [thread for thread in range(128) if not thread & layout.replicas]
    elements = [element for thread in firsts for element in held(layout, thread)]
    assert sorted(elements) == list(range(1 << index_bits))


def test_compacting_keeps_what_each_thread_holds():
    rng = random.Random(1)
    for _ in range(50):
        layout = random_layout(rng, 10).shifted(rng.randrange(1024))
        shuffled = layout.with_registers(
            rng.sample((0, *layout.registers), len(layout.registers) + 1)
        )
        assert shuffled.compact() == layout.compact()
        thread = rng.randrange(128)
        assert set(held(shuffled, thread)) == set(held(layout.compact(), thread))


def test_a_layout_holds_another_if_each_thread_has_its_elements():
    rng, answers = random.Random(3), set()
    for _ in range(100):
        whole = random_layout(rng, 9)
        other = random_layout(rng, 9) if rng.random() < 0.2 else whole
        first, second = (
            x.with_registers(rng.sample(x.registers, rng.randint(0, len(x.registers)))).shifted(
                rng.choice([0, rng.choice(bits(9))])
            )
            for x in (whole, other)
        )
        has_all = all(set(held(second, t)) <= set(held(first, t)) for t in range(128))
        assert first.holds(second) == has_all
        answers.add(has_all)
    assert answers == {False, True}


def test_independent_vectors_span_the_same_space_without_repeats():
    rng = random.Random(2)
    for _ in range(100):
        vectors = [rng.randrange(64) for _ in range(rng.randrange(8))]
        assert sorted(span(independent(vectors))) == sorted(set(span(vectors)))


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_shared_layout_between_any_two_layouts_is_dense_and_nearly_free_of_conflicts(
    itemsize, target
):
    rng, chip, conflicts = random.Random(itemsize), CHIPS[target], []
    for _ in range(60):
        writer, reader = random_layout(rng, 11), random_layout(rng, 11)
        shared, *plans = choose_shared_layout(writer, reader, itemsize, chip)
        assert sorted(span(shared.images)) == list(range(0, itemsize << 11, itemsize))
        for plan in plans:
            assert all(shared.offset(base) % plan.size == 0 for base in plan.starts.registers)
            assert all(shared.offset(base) % plan.size == 0 for base in plan.starts.threads)
        conflicts.append(min(plan.conflicts(shared, chip) for plan in plans))
    assert set(conflicts) == {1}


@pytest.mark.parametrize("row", [32, 64, 128])
def test_a_canonical_layout_has_the_swizzle_of_the_ptx_manual(row):
    shape = (16, row // 2)
    shared = SharedLayout.canonical(axis_bases(shape, 1), axis_bases(shape, 0), 2)
    for index in range(8 * row):
        plain = 2 * index
        assert shared.offset(index) == plain ^ ((plain >> 7) & (row // 16 - 1)) << 4

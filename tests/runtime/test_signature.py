"""Every value that a rule of specialisation says may share code does get the same slot."""

import itertools

import pytest

from blockdsl.ir.dtypes import i8, u32
from blockdsl.runtime.signature import inferred_type, integer_slot

EDGES = [at + by for at in (0, 16, -16, 128, 2**31, -(2**31), 2**63) for by in (-16, -1, 0, 1, 2)]


@pytest.mark.parametrize("declared", [None, i8, u32])
@pytest.mark.parametrize("rules", [(True, True), (True, False), (False, False)])
def test_an_integers_class_holds_itself_and_no_integer_of_another_slot(declared, rules):
    values = [x for x in EDGES if declared is None or declared.min <= x <= declared.max]
    found = {x: integer_slot(x, declared or inferred_type(x), not declared, *rules) for x in values}
    for a, b in itertools.product(values, repeat=2):
        low, high, mask, is_multiple = found[a][1]
        if low <= b <= high and (not b & mask) == is_multiple:
            assert found[a][0] == found[b][0], (a, b)
        else:
            assert a != b

"""Chips with less shared memory, on which small kernels have to save it as large ones do."""

import contextlib
import dataclasses
from unittest import mock

from blockdsl.backends import amd, nvidia


@contextlib.contextmanager
def with_shared_memory(target, kib):
    """Compile for `target` as if it had so much. Use a new kernel, which has no code yet."""
    chips = amd.CHIPS if target in amd.CHIPS else nvidia.CHIPS
    smaller = dataclasses.replace(chips[target], shared_bytes=kib << 10)
    with mock.patch.dict(chips, {target: smaller}):
        yield

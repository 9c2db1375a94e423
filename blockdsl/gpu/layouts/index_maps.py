"""Index maps: a whole chain of views as one linear map, to take layouts through it either way."""

from __future__ import annotations

import functools
from typing import NamedTuple

from blockdsl.gpu.layouts import views
from blockdsl.gpu.layouts.linear import Bases, Layout, apply, bits, selecting
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import UOp


class IndexMap(NamedTuple):
    """Takes the index of a view's element to its source's, by the XOR of `bases` and `origin`.

    With no bases the index stays the same.
    """

    bases: Bases | None = None
    origin: int = 0

    @property
    def broadcasts(self) -> bool:
        return self.bases is not None and 0 in self.bases

    def seen_through(self, view: UOp) -> IndexMap:
        """Return the map of `view`, if this is the map of its operand."""
        if view.op is Op.RESHAPE or view.op is Op.HINT:
            return self
        seen = _mapped(self, views.pulled_back(view, Layout(bits(log2(view.numel)), ())))
        return IndexMap(seen.registers, seen.origin)

    def pulled_back(self, layout: Layout) -> Layout:
        """Return the layout in which the source is needed, for the view in `layout`."""
        return (layout if self.bases is None else _mapped(self, layout)).without_repeats()

    def pushed_forward(self, layout: Layout) -> Layout:
        """Return the view's layout that is nearest to `layout`. Broadcast bits go to registers."""
        if self.bases is None:
            return layout
        return layout.map(selecting(self.bases)).completed(1 << len(self.bases))


@functools.lru_cache(maxsize=4096)
def _mapped(view: IndexMap, layout: Layout) -> Layout:
    if (bases := view.bases) is None:
        return layout
    return layout.map(lambda index: apply(bases, index)).shifted(view.origin)

"""Finds a load or store its TMA form: a tensor map, and the coordinates of a box in it.

A TMA load or store moves a box of a tensor between global and shared memory, at the request of one
thread. A tile takes the first kind of tensor map that can describe it:

    ordinary.py     the user's array itself, with the sizes and strides that the launch knows
    sliding.py      a window that slides over the array, where the kernel loads an offset or a size
    in_kernel.py    one that the kernel encodes, where it loads a pointer, a stride or a width
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from blockdsl.analysis.aliasing import allocations_of
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import TmaTile
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.tma.in_kernel import map_in_kernel
from blockdsl.gpu.tma.inference import Placement
from blockdsl.gpu.tma.ordinary import ordinary_map
from blockdsl.gpu.tma.sliding import sliding_map
from blockdsl.gpu.tma.tensor_map import ALIGNMENT, LARGEST_SIZE
from blockdsl.gpu.tma.tiles import Tile, as_tile
from blockdsl.gpu.tma.wrapping import as_unwrapped_tile
from blockdsl.ir.dtypes import i64, u1
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import Type, UOp, const


class Box(NamedTuple):
    """What a copy names: the address of a tensor map, and coordinates. It runs if `chosen`."""

    chosen: UOp
    map: UOp
    coordinates: tuple[UOp, ...]

    def changed(self, change: Callable[[UOp], UOp]) -> Box:
        return Box(change(self.chosen), change(self.map), tuple(map(change, self.coordinates)))


class TmaAccess(NamedTuple):
    """A load or store as TMA does it.

    There are two boxes if the kernel chooses between an ordinary map and a sliding one. A load
    copies exactly one of them. A store that is wholly masked off copies none.
    """

    tile: TmaTile
    boxes: tuple[Box, ...]

    @property
    def coordinates(self) -> list[UOp]:
        """Every scalar that the copies need."""
        return [x for box in self.boxes for x in (box.chosen, box.map, *box.coordinates)]

    def replaced(self, new: Mapping[UOp, UOp]) -> TmaAccess:
        boxes = (box.changed(lambda x: new.get(x, x)) for box in self.boxes)
        return self._replace(boxes=tuple(boxes))


def tile_of(access: UOp, context: Context) -> Tile | None:
    """Return the tile of a load or store, or None if it is not one or TMA is not to be used."""
    if not context.uses_tma:
        return None
    pointer, mask = access.operands("pointer", "mask")
    return as_tile(access, pointer, mask, context) or as_unwrapped_tile(access, context)


def match_tma_access(access: UOp, context: Context, loop: UOp | None = None) -> TmaAccess | None:
    """Return the TMA form of `access` and add its tensor maps to `context`, or return None.

    `loop` is the loop that a load is to be pipelined in. Its tensor map will not change there.
    """
    if (tile := tile_of(access, context)) is None:
        return None
    choices = _maps_of_launch(tile, context)
    if not choices and (placement := map_in_kernel(tile, loop, context)):
        choices = [(const(True, u1), placement)]
    if not choices:
        return None
    if not tile.storing:
        context.tma_reads.add(allocations_of(access.operand("pointer")))
    return TmaAccess(TmaTile(tile.inner), tuple(_box(tile, *each, context) for each in choices))


def needed_test(load: UOp, context: Context, loop: UOp | None) -> UOp | None:
    """Return the test that the kernel needs before `load` may use TMA, if it needs one."""
    if (tile := tile_of(load, context)) is None or _maps_of_launch(tile, context):
        return None
    placement = map_in_kernel(tile, loop, context)
    return placement.fits if placement else None


def _maps_of_launch(tile: Tile, context: Context) -> list[tuple[UOp, Placement]]:
    """Return the placements in maps that the launch encodes, each with the test that chooses it.

    Only a negative divisor or an overflow can take a tile out of its ordinary map. That happens in
    the spare programs of a grid that is larger than its work, which then use a sliding map.
    """
    if tile.root.op is not Op.PARAM or tile.root.arg.divisor % ALIGNMENT:
        return []
    ordinary = ordinary_map(tile, context)
    if ordinary and ordinary[0].is_const(True):
        return [ordinary]
    if (sliding := sliding_map(tile, context)) is None:
        return []
    return [ordinary, (~ordinary[0], sliding)] if ordinary else [(const(True, u1), sliding)]


def _box(tile: Tile, chosen: UOp, placement: Placement, context: Context) -> Box:
    tensor_map, (column, row, *others), wanted, _ = placement
    if not isinstance(tensor_map, UOp):
        if tensor_map not in context.tensor_maps:
            context.tensor_maps.append(tensor_map)
        position = context.tensor_maps.index(tensor_map)
        tensor_map = UOp(ThreadOp.TENSOR_MAP_PARAM, Type(i64), (), position)
    if tile.storing:
        # These may overflow where the rest clip the whole box, and a store refuses a negative one.
        chosen, others = chosen & wanted, [x.maximum(0) for x in others]
    else:  # an unwanted tile is still loaded, from outside the tensor, to get its zeros
        row = wanted.where(row, -LARGEST_SIZE)
    return Box(chosen, tensor_map, (column, row, *others)).changed(context.addresses.simplify)

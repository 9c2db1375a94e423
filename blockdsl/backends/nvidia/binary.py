"""A compiled NVIDIA kernel, and the parameters that both a launch and the simulator give it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from blockdsl.backends.base import Argument, Buffer, Device, GpuBinary, Grid
from blockdsl.backends.nvidia import cubin, driver
from blockdsl.errors import KernelFault
from blockdsl.ir.dtypes import DType
from blockdsl.ir.numerics import bits_of
from blockdsl.simt.context import Note
from blockdsl.simt.recipes import LARGEST_SIZE, STEP, STEPS, MapRecipe, map_base

if TYPE_CHECKING:
    from blockdsl.sim import Counters, Pointer, TensorMap

LARGEST_STRIDE = 1 << 40  # bytes, in a tensor map
L2_PROMOTION = 128
LAUNCHES_KEPT = 1024  # whose arguments have been checked against the maps


@dataclasses.dataclass
class PtxBinary(GpuBinary):
    """With tensor maps comes a `fallback` that has none, for arguments that no map describes."""

    name: str
    target: str
    ptx: str
    entry: str
    threads: int
    shared_bytes: int
    param_types: tuple[DType, ...]
    param_names: tuple[str, ...]
    notes: tuple[Note, ...] = ()
    # The message of each assertion that only traps, by its file and line.
    traps: dict[tuple[str, int], str] = dataclasses.field(default_factory=dict)
    raw_pointers: bool = False  # whether it may reach memory that is no argument's
    tensor_maps: tuple[MapRecipe, ...] = ()
    fallback: PtxBinary | None = None
    _described: dict[object, bool] = dataclasses.field(default_factory=dict, repr=False)

    def listings(self) -> dict[str, Callable[[], str | bytes]]:
        return {
            "ptx": lambda: self.ptx,
            "cubin": lambda: cubin.assemble(self.ptx, self.target).cubin,
        }

    def variant(self, args: Sequence[Argument]) -> PtxBinary:
        if self.fallback is None:
            return self
        key = tuple([arg[:4] if isinstance(arg, Buffer) else arg for arg in args])
        if (described := self._described.get(key)) is None:
            if len(self._described) >= LAUNCHES_KEPT:
                self._described.clear()
            described = all(_describes(recipe, args) for recipe in self.tensor_maps)
            self._described[key] = described
        return self if described else self.fallback

    def parameters(self, args: Sequence[Argument]) -> list[bytes | Buffer | TensorMap]:
        """One for each argument, and then the tensor maps."""
        values: list[bytes | Buffer | TensorMap] = [
            arg
            if isinstance(arg, Buffer)
            else bits_of(arg, dtype).to_bytes(dtype.itemsize, "little")
            for arg, dtype in zip(args, self.param_types, strict=True)
        ]
        return values + [self._tensor_map(recipe, args) for recipe in self.tensor_maps]

    def launch(self, grid: Grid, args: Sequence[Argument], device: Device) -> None:
        driver.DRIVER.launch(self.variant(args), grid, args, device)

    def simulate(self, grid: Grid, args: Sequence[Argument]) -> Counters:
        from blockdsl.sim import run_ptx

        chosen = self.variant(args)
        values = [
            self._pointer(at, value) if isinstance(value, Buffer) else value
            for at, value in enumerate(chosen.parameters(args))
        ]
        try:
            return run_ptx(
                chosen.ptx,
                values,
                grid=grid,
                threads=self.threads,
                shared_bytes=chosen.shared_bytes,
                checked=not self.raw_pointers,
            )
        except KernelFault as fault:
            if (
                fault.location
                and fault.location[:2] in self.traps
                and fault.cause.startswith("trap ")
            ):
                cause = f"assertion failed {fault.cause[5:]}: {self.traps[fault.location[:2]]}"
                raise KernelFault(cause, "", fault.location) from None
            raise

    def _pointer(self, position: int, buffer: Buffer) -> Pointer:
        from blockdsl.sim import Pointer

        name, itemsize = self.param_names[position], buffer.dtype.itemsize
        return Pointer(buffer.address, buffer.low, buffer.high, name, itemsize, buffer.writable)

    def _tensor_map(self, recipe: MapRecipe, args: Sequence[Argument]) -> TensorMap:
        from blockdsl.sim import TensorMap

        buffer = args[recipe.argument]
        assert isinstance(buffer, Buffer)
        return TensorMap(
            self._pointer(recipe.argument, buffer._replace(address=map_base(buffer.address))),
            f"uint{8 * recipe.itemsize}",
            (*(size.at(args) for size in recipe.sizes), STEPS),
            (recipe.stride.at(args) * recipe.itemsize, STEP),
            (*recipe.box, 1),
            swizzle=recipe.box[0] * recipe.itemsize,
            l2_promotion=L2_PROMOTION,
        )


def _describes(recipe: MapRecipe, args: Sequence[Argument]) -> bool:
    """Whether the map is a valid one, and its last dimension reaches all of the allocation."""
    buffer = args[recipe.argument]
    assert isinstance(buffer, Buffer)
    columns, rows = recipe.sizes[0].at(args), recipe.sizes[1].at(args)
    stride, base = recipe.stride.at(args) * recipe.itemsize, map_base(buffer.address)
    return (
        0 < stride < LARGEST_STRIDE
        and stride % STEP == 0
        and 0 < columns < LARGEST_SIZE
        and 0 < rows < LARGEST_SIZE
        and all(each.at(args) * recipe.itemsize % STEP == 0 for each in recipe.aligned)
        and base <= buffer.low - rows * stride - columns * recipe.itemsize
        and buffer.high <= base + STEP * STEPS
    )

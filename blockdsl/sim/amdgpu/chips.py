"""What the simulator knows of each AMD chip. The compiler keeps a table of its own."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Chip(NamedTuple):
    """An AMD chip. `generation` decides which intrinsics exist: see the `chips` of each."""

    name: str
    generation: Literal["cdna2", "cdna3", "cdna4", "rdna3", "rdna4"]
    wave_size: int
    lds_bytes: int


_RDNA3_MODELS = ("00", "01", "02", "03", "50", "51", "52", "53")
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("gfx90a", "cdna2", 64, 64 << 10),
        Chip("gfx942", "cdna3", 64, 64 << 10),
        Chip("gfx950", "cdna4", 64, 160 << 10),
        *(Chip(f"gfx11{model}", "rdna3", 32, 64 << 10) for model in _RDNA3_MODELS),
        Chip("gfx1200", "rdna4", 32, 64 << 10),
        Chip("gfx1201", "rdna4", 32, 64 << 10),
    )
}
CDNA = "cdna2 cdna3 cdna4"
RDNA = "rdna3 rdna4"
EVERY = f"{CDNA} {RDNA}"

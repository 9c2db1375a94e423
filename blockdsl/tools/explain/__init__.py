"""`kernel.explain`: one self-contained HTML page on how a kernel compiles, and why it is slow."""

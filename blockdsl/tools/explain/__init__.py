"""`kernel.explain`: a report, as HTML and as text, on how a kernel compiles, and why it is slow."""

"""Software pipelining: asynchronous loads and dots that run while other work goes on.

loops.py is the pipeliner. It uses backward_slice.py to compute addresses early, and multibuffer.py
for the cp.async and TMA copies. wgmma.py makes dots asynchronous, and operand_prefetch.py overlaps
`mma.sync` with the next iteration's loads from shared memory.
"""

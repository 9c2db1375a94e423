"""TMA (`cp.async.bulk.tensor`): loads and stores of whole tiles, their tensor maps and mbarriers.

tiles.py recognises a tile in an access's pointers and mask, and accesses.py finds it a tensor map:
an ordinary or a sliding one that the launch encodes, or one that the kernel encodes itself. The
pipeliner issues the loads in loops, unpipelined.py the other loads, and stores.py the stores.
"""

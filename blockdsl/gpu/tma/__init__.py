"""TMA (`cp.async.bulk.tensor`): loads and stores of whole tiles, their tensor maps and mbarriers.

accesses.py decides which accesses TMA can do, and inference.py recovers a tensor map from each
one's pointers and mask. The pipeliner issues the loads in loops, and unpipelined.py the rest.
"""

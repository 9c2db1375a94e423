"""Analyses of block UOps. They change no program, and every back end shares them.

- ranges.py: value ranges, and the facts that passes/loop_facts.py records on loop arguments
- signs.py: which values could make an index negative
- axis_info.py: contiguity, divisibility and constancy, known at compile time
- affine/: a block as an origin and strides, known at run time
- masks.py, conjuncts.py: a mask as bounds on each axis
- addresses.py: one object that answers the three kinds of question above
- no_wrap.py: which sums may be assumed not to overflow (nsw)
- aliasing.py, raw_pointers.py: alias analysis
- liveness.py: live ranges
- index_bits.py, splats.py, memo.py: view-to-bit maps, uniform blocks, and memoised recursion
"""

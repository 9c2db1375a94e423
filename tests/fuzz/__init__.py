"""Differential fuzzing: random kernels must give the interpreter's results on every back end.

    python -m tests.fuzz --backend cpu --backend sim:sm_80 --count 1000 --seed 0

values.py and kernels.py write a kernel's source from a seed, such that only one result is right.
compare.py runs it, and shrink.py cuts a failing one down. Keep that in regressions/.
"""

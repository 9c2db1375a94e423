"""Differential fuzzing: random kernels must give the interpreter's results on every back end.

    python -m tests.fuzz --backend cpu --backend sim:sm_80 --count 1000 --seed 0

draw.py has the Hypothesis strategy. With its choices values.py, statements.py and kernels.py write
a kernel's source, such that only one result is right. compare.py runs it, and shrink.py cuts a
failing one down. Keep that in regressions/.
"""

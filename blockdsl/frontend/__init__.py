"""Python source to block UOps.

The front end runs a kernel's AST. Compile-time values are plain Python objects and are computed on
the spot; run-time values are tensors, and computing with them builds UOps. Calls are inlined.

One object runs each inlined call. Its class is built in four layers, each on the one before:
`Frame` (frame.py), `ControlFlow` (control.py), `Expressions` and `Statements`. function.py is the
way in.
"""

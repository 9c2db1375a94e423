"""The front end: it turns a kernel's Python source into block UOps.

It interprets the kernel's AST. Compile-time values are plain Python objects, and are computed on
the spot. Run-time values are tensors, and computing with them builds UOps. Calls are inlined.

One object interprets each inlined call. Its class is built in four layers, each a subclass of the
one before: `Frame` (frame.py), `ControlFlow` (control.py), `Expressions` and `Statements`. The
entry point is `build_program` in function.py.
"""

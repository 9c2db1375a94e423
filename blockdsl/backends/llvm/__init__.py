"""LLVM IR as text, and its way to machine code: what the CPU and AMD back ends share."""

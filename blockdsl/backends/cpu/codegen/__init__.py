"""Code generation: a fusion plan comes in, and vectorised LLVM IR goes out."""

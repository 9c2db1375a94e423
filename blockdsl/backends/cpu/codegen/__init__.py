"""From a fusion plan to vectorised LLVM IR."""

"""The LLVM IR builder, and LLVM's code generator. The CPU and AMD back ends share them."""

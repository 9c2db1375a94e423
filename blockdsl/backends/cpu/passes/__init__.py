"""The passes that rewrite block UOps into the ones that the CPU's code generator accepts."""

"""Layout assignment: which thread holds each element of a block, and in which memory space."""

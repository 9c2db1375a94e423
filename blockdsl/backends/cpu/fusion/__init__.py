"""The fusion plan: which blocks are materialized in scratch memory, and where."""

"""UOps: their types, ops, patterns, verifier and printer. Start with ops.py."""

"""From block UOps to thread UOps, for every GPU. compile.py has the passes in order."""

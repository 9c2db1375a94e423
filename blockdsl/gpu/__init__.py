"""From block UOps to thread UOps, for every GPU. `passes.py` has the steps in order."""

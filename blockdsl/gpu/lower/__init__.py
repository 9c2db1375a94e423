"""Lowering from laid-out UOps to thread UOps. It obeys the layouts in the IR, and chooses none."""

"""Lowering from laid-out block UOps to thread UOps."""

"""Passes and analyses on block UOps that every back end shares."""

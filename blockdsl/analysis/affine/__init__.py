"""Affine forms: a block of integers or pointers as an origin and strides."""

"""Rewrites dots, before they have layouts, into those that the matrix instructions do well."""

"""A regular package, so that a stray `tests` package in site-packages cannot hide this one."""

"""Repeated launches, with no Python between `kernel[grid](...)` and the back end.

When a launch finds its code already compiled, it leaves a *recipe*: a list of checks under which a
later launch may use the same code, each of which also extracts its argument's words. One native
function, registered as a CPython builtin, tries a kernel's recipes in turn. If none fits, or
anything is wrong, it calls the ordinary launch, which alone raises errors.

layout.py is the format, record.py writes a recipe, and dispatcher.py runs it.
"""

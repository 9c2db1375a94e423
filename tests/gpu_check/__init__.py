"""`make gpu-check`: all that can be learnt from a GPU in nine minutes. See docs/checking.md."""

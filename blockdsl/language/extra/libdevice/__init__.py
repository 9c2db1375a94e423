"""The functions of CUDA's libdevice, on every back end. docs/math.md gives the error of each."""

# ruff: noqa: F403
from blockdsl.language.extra.libdevice.conversions import *
from blockdsl.language.extra.libdevice.elementary import *
from blockdsl.language.extra.libdevice.fast import *
from blockdsl.language.extra.libdevice.integers import *
from blockdsl.language.extra.libdevice.recurrences import jn as jn
from blockdsl.language.extra.libdevice.recurrences import yn as yn
from blockdsl.language.extra.libdevice.rounded import *
from blockdsl.language.extra.libdevice.special import *

"""Another name for `blockdsl.language.extra.libdevice`."""

from blockdsl.language.extra.libdevice import *  # noqa: F403

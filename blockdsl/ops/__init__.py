"""The standard kernels, written in the language, for NumPy arrays and PyTorch tensors.

docs/ops.md is the manual. To read the source, start with views.py and then mainloop.py.
"""

from blockdsl.ops.catalogue import Tile, tiles
from blockdsl.ops.convolution import conv2d, conv2d_dgrad, conv2d_wgrad
from blockdsl.ops.custom import custom_op
from blockdsl.ops.flash import attention, attention_backward
from blockdsl.ops.matmul import gemm
from blockdsl.ops.norms import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from blockdsl.ops.probabilities import (
    cross_entropy,
    cross_entropy_backward,
    softmax,
    softmax_backward,
)

__all__ = [
    "Tile",
    "attention",
    "attention_backward",
    "conv2d",
    "conv2d_dgrad",
    "conv2d_wgrad",
    "cross_entropy",
    "cross_entropy_backward",
    "custom_op",
    "gemm",
    "layer_norm",
    "layer_norm_backward",
    "rms_norm",
    "rms_norm_backward",
    "softmax",
    "softmax_backward",
    "tiles",
]

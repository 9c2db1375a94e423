"""The library of standard kernels (GEMM, convolution, attention, softmax, norms, cross entropy).

They are written in the language, and take NumPy arrays and PyTorch tensors. docs/ops.md is the
manual. To read the source, start with views.py and then mainloop.py.

Some names, such as `gemm` and `attention`, are those of a submodule and of its function. Python
binds a submodule here only when it first loads it, which the imports below do before they bind the
function. So `ops.gemm` is always the function; `from blockdsl.ops.gemm import ...` reaches the
module.
"""

from blockdsl.ops.attention import attention, attention_backward
from blockdsl.ops.catalogue import Tile, tiles
from blockdsl.ops.convolution import conv2d, conv2d_dgrad, conv2d_wgrad
from blockdsl.ops.cross_entropy import cross_entropy, cross_entropy_backward
from blockdsl.ops.custom import custom_op
from blockdsl.ops.gemm import gemm
from blockdsl.ops.norms import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from blockdsl.ops.paged_attention import paged_attention
from blockdsl.ops.quantized import dequantize, quantize, quantized_gemm
from blockdsl.ops.softmax import softmax, softmax_backward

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
    "dequantize",
    "gemm",
    "layer_norm",
    "layer_norm_backward",
    "paged_attention",
    "quantize",
    "quantized_gemm",
    "rms_norm",
    "rms_norm_backward",
    "softmax",
    "softmax_backward",
    "tiles",
]

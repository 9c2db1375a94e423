"""The functions and types that a kernel uses: `import blockdsl.language as bl`.

A kernel runs once for each program of a grid. Its run-time values are `tensor`s: scalars, or blocks
whose sizes are compile-time powers of two. The names follow `triton.language`.

    @blockdsl.kernel
    def double(x, n, BLOCK: bl.constexpr):
        i = bl.program_id(0) * BLOCK + bl.arange(0, BLOCK)
        bl.store(x + i, 2 * bl.load(x + i, mask=i < n), mask=i < n)

docs/language.md is the manual.
"""

from builtins import slice

from blockdsl.ir import dtypes as _dtypes
from blockdsl.ir.shapes import MAX_BLOCK_NUMEL, validate_block_shape
from blockdsl.language import core, extra, math, random, standard, target_info
from blockdsl.language import dtype_attributes as _dtype_attributes  # noqa: F401
from blockdsl.language import methods as _methods  # noqa: F401 (it gives `tensor` its methods)
from blockdsl.language.aggregates import aggregate, aggregate_replace
from blockdsl.language.assembly import inline_asm_elementwise
from blockdsl.language.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_poll,
    atomic_store,
    atomic_xchg,
    atomic_xor,
)
from blockdsl.language.block_pointers import advance, make_block_ptr
from blockdsl.language.constants import constexpr, constexpr_function, constexpr_type
from blockdsl.language.creation import (
    arange,
    canonicalize_dtype,
    cast,
    full,
    get_primitive_bitwidth,
    num_programs,
    program_id,
    swizzle2d,
    zeros,
    zeros_like,
)
from blockdsl.language.debugging import device_assert, device_print, static_assert, static_print
from blockdsl.language.descriptors import (
    load_tensor_descriptor,
    make_tensor_descriptor,
    store_tensor_descriptor,
    tensor_descriptor,
    tensor_descriptor_type,
)
from blockdsl.language.hints import assume, expect_zero, max_constancy, max_contiguous, multiple_of
from blockdsl.language.host_descriptors import TensorDescriptor
from blockdsl.language.mapping import map_elementwise
from blockdsl.language.math import (
    PropagateNan,
    abs,
    add,
    cdiv,
    ceil,
    clamp,
    cos,
    div_rn,
    erf,
    exp,
    exp2,
    fdiv,
    floor,
    fma,
    log,
    log2,
    maximum,
    minimum,
    mul,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    sqrt_rn,
    sub,
    umulhi,
    where,
)
from blockdsl.language.matmul import dot
from blockdsl.language.memory import debug_barrier, load, store
from blockdsl.language.movement import (
    broadcast,
    broadcast_to,
    cat,
    expand_dims,
    flip,
    gather,
    interleave,
    join,
    pad,
    permute,
    ravel,
    reshape,
    split,
    squeeze,
    trans,
    unsqueeze,
    view,
)
from blockdsl.language.random import (
    pair_uniform_to_normal,
    philox,
    philox_impl,
    rand,
    rand4x,
    randint,
    randint4x,
    randn,
    randn4x,
    threefry,
    uint_to_uniform_float,
)
from blockdsl.language.ranges import condition, range, static_range
from blockdsl.language.reductions import (
    argmax,
    argmin,
    associative_scan,
    cumprod,
    cumsum,
    max,
    min,
    reduce,
    reduce_or,
    softmax,
    sum,
    xor_sum,
)
from blockdsl.language.scaled import dot_scaled
from blockdsl.language.sorting import bitonic_merge, histogram, sort, topk
from blockdsl.language.tensors import block_type, tensor, to_tensor
from blockdsl.language.types import const, str_to_ty, tuple, tuple_type

int1 = _dtypes.u1
int8 = _dtypes.i8
int16 = _dtypes.i16
int32 = _dtypes.i32
int64 = _dtypes.i64
uint8 = _dtypes.u8
uint16 = _dtypes.u16
uint32 = _dtypes.u32
uint64 = _dtypes.u64
float16 = _dtypes.fp16
bfloat16 = _dtypes.bf16
float32 = _dtypes.fp32
float64 = _dtypes.fp64
float8e4nv = _dtypes.fp8e4nv
float8e5 = _dtypes.fp8e5
float8e4b15 = _dtypes.fp8e4b15
float8e4b8 = _dtypes.fp8e4b8
float8e5b16 = _dtypes.fp8e5b16
void = _dtypes.void
dtype = _dtypes.DType
pointer_type = _dtypes.PointerType

# Further names that kernels written for Triton use.
pi32_t = pointer_type(int32)
TRITON_MAX_TENSOR_NUMEL = MAX_BLOCK_NUMEL

__all__ = [
    "MAX_BLOCK_NUMEL",
    "PropagateNan",
    "TRITON_MAX_TENSOR_NUMEL",
    "TensorDescriptor",
    "abs",
    "add",
    "advance",
    "aggregate",
    "aggregate_replace",
    "arange",
    "argmax",
    "argmin",
    "associative_scan",
    "assume",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_load",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_poll",
    "atomic_store",
    "atomic_xchg",
    "atomic_xor",
    "bfloat16",
    "bitonic_merge",
    "block_type",
    "broadcast",
    "broadcast_to",
    "canonicalize_dtype",
    "cast",
    "cat",
    "cdiv",
    "ceil",
    "clamp",
    "condition",
    "const",
    "constexpr",
    "constexpr_function",
    "constexpr_type",
    "core",
    "cos",
    "cumprod",
    "cumsum",
    "debug_barrier",
    "device_assert",
    "device_print",
    "div_rn",
    "dot",
    "dot_scaled",
    "dtype",
    "erf",
    "exp",
    "exp2",
    "expand_dims",
    "expect_zero",
    "extra",
    "fdiv",
    "flip",
    "float16",
    "float32",
    "float64",
    "float8e4b15",
    "float8e4b8",
    "float8e4nv",
    "float8e5",
    "float8e5b16",
    "floor",
    "fma",
    "full",
    "gather",
    "get_primitive_bitwidth",
    "histogram",
    "inline_asm_elementwise",
    "int1",
    "int16",
    "int32",
    "int64",
    "int8",
    "interleave",
    "join",
    "load",
    "load_tensor_descriptor",
    "log",
    "log2",
    "make_block_ptr",
    "make_tensor_descriptor",
    "map_elementwise",
    "math",
    "max",
    "max_constancy",
    "max_contiguous",
    "maximum",
    "min",
    "minimum",
    "mul",
    "multiple_of",
    "num_programs",
    "pad",
    "pair_uniform_to_normal",
    "permute",
    "philox",
    "philox_impl",
    "pi32_t",
    "pointer_type",
    "program_id",
    "rand",
    "rand4x",
    "randint",
    "randint4x",
    "randn",
    "randn4x",
    "random",
    "range",
    "ravel",
    "reduce",
    "reduce_or",
    "reshape",
    "rsqrt",
    "sigmoid",
    "sin",
    "slice",
    "softmax",
    "sort",
    "split",
    "sqrt",
    "sqrt_rn",
    "squeeze",
    "standard",
    "static_assert",
    "static_print",
    "static_range",
    "store",
    "store_tensor_descriptor",
    "str_to_ty",
    "sub",
    "sum",
    "swizzle2d",
    "target_info",
    "tensor",
    "tensor_descriptor",
    "tensor_descriptor_type",
    "threefry",
    "to_tensor",
    "topk",
    "trans",
    "tuple",
    "tuple_type",
    "uint16",
    "uint32",
    "uint64",
    "uint8",
    "uint_to_uniform_float",
    "umulhi",
    "unsqueeze",
    "validate_block_shape",
    "view",
    "void",
    "where",
    "xor_sum",
    "zeros",
    "zeros_like",
]

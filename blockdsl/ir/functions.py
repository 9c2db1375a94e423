"""The functions that `Op.MATH` can name, with their types. Names and types follow CUDA's libdevice.

libm/ expands each into ALU ops. A back end that has an instruction for one matches it first.
"""

from __future__ import annotations

from blockdsl.ir.dtypes import DType, fp32, fp64, i32, i64, u1, u32, u64

# For each function, the result type of each accepted list of operand types.
Overloads = dict[tuple[DType, ...], DType]

FUNCTIONS: dict[str, Overloads] = {}

# The suffixes that round to nearest even, toward zero, down and up.
MODES = ("rn", "rz", "rd", "ru")

_REAL = (fp32, fp64)
_WORDS = (i32, u32, i64, u64)


def _define(names: str, overloads: Overloads) -> None:
    for name in names.split():
        FUNCTIONS.setdefault(name, {}).update(overloads)


def _uniform(arity: int, types: tuple[DType, ...] = _REAL) -> Overloads:
    return {(dtype,) * arity: dtype for dtype in types}


def _unary(types: tuple[DType, ...], result: DType) -> Overloads:
    return {(dtype,): result for dtype in types}


_define("exp exp2 exp10 expm1 log log2 log10 log1p sqrt rsqrt cbrt rcbrt", _uniform(1))
_define("sin cos tan sinpi cospi asin acos atan sinh cosh tanh asinh acosh atanh", _uniform(1))
_define("erf erfc erfcx erfinv erfcinv normcdf normcdfinv lgamma tgamma", _uniform(1))
_define("j0 j1 y0 y1 cyl_bessel_i0 cyl_bessel_i1", _uniform(1))
_define("abs floor ceil trunc rint nearbyint round logb", _uniform(1))
_define("pow atan2 hypot rhypot fmod remainder fdim copysign nextafter", _uniform(2))
_define("fma norm3d rnorm3d", _uniform(3))
_define("norm4d rnorm4d", _uniform(4))
_define("pow ldexp scalbn", {(dtype, i32): dtype for dtype in _REAL})
_define("isnan isinf finitef isfinited", _unary(_REAL, u1))
_define("signbit ilogb", _unary(_REAL, i32))
_define("llrint llround", _unary(_REAL, i64))
_define("rcp64h", _uniform(1, (fp64,)))
_define("saturatef rsqrt_rn fast_expf fast_exp10f fast_tanhf", _uniform(1, (fp32,)))
_define("fast_logf fast_log2f fast_log10f fast_sinf fast_cosf fast_tanf", _uniform(1, (fp32,)))
_define("fast_powf fast_dividef", _uniform(2, (fp32,)))

_define("abs", _uniform(1, (i32, i64)))
_define("clz popc ffs", _unary(_WORDS, i32))
_define("brev", _uniform(1, _WORDS))
_define("mulhi", _uniform(2, _WORDS))
_define("mul24 hadd rhadd", _uniform(2, (i32, u32)))
_define("byte_perm", _uniform(3, (i32, u32)))
_define("sad", {(dtype, dtype, u32): dtype for dtype in (i32, u32)})

# Bits that keep their values. As in Triton, an unsigned result comes in the signed type.
_define("int_as_float", {(i32,): fp32})
_define("uint_as_float", {(u32,): fp32})
_define("float_as_int float_as_uint", {(fp32,): i32})
_define("longlong_as_double", {(i64,): fp64})
_define("double_as_longlong", {(fp64,): i64})
_define("double2hiint double2loint", {(fp64,): i32})
_define("hiloint2double", {(i32, i32): fp64})

_FLOAT_NAMES = {"float": fp32, "double": fp64}
_INTEGER_NAMES = {"int": i32, "uint": u32, "ll": i64, "ull": u64}

# The source and target types of each rounding conversion, named without its mode.
CONVERSIONS: dict[str, tuple[DType, DType]] = {"double2float": (fp64, fp32)}
for _float_name, _float in _FLOAT_NAMES.items():
    for _integer_name, _integer in _INTEGER_NAMES.items():
        CONVERSIONS[f"{_float_name}2{_integer_name}"] = (_float, _integer)
        CONVERSIONS[f"{_integer_name}2{_float_name}"] = (_integer, _float)

for _mode in MODES:
    _define(f"rcp_{_mode} sqrt_{_mode}", _uniform(1))
    _define(f"add_{_mode} sub_{_mode} mul_{_mode} div_{_mode}", _uniform(2))
    _define(f"fma_{_mode}", _uniform(3))
    for _name, (_source, _target) in CONVERSIONS.items():
        _define(f"{_name}_{_mode}", {(_source,): {u32: i32, u64: i64}.get(_target, _target)})

"""Arguments, launch limits, tensor maps, and how faults are reported."""

import numpy as np
import pytest

from blockdsl.errors import KernelFault
from blockdsl.sim import TensorMap, run_ptx
from tests.sim.handwritten import aligned, kernel, run

ECHO = """.version 8.0
.target sm_80
.address_size 64
.visible .entry echo(.param .u64 .ptr .global .align 4 out, .param .{type} x) .reqntid 1
{{ .reg .b64 at, v; ld.param.u64 at, [out]; ld.param.u{bits} v, [x]; st.global.u64 [at], v; ret; }}
"""


def echo(type, *args, grid=1, threads=1, **options):
    out = np.zeros(1, np.uint64)
    ptx = ECHO.format(type=type, bits=type[1:])
    run_ptx(ptx, [out, *args], grid=grid, threads=threads, **options)
    return out[0]


@pytest.mark.parametrize(
    ("type", "value", "bits"),
    [
        ("u32", -1, 0xFFFFFFFF),
        ("u8", True, 1),
        ("u64", np.int32(-1), 2**64 - 1),
        ("u64", None, 0),
        ("f32", 1, 0x3F800000),
        ("b32", 1.0, 0x3F800000),
        ("f32", np.float64(1), 0x3F800000),
        ("f64", 1.0, 0x3FF << 52),
        ("b16", np.float16(1), 0x3C00),
        ("b16", b"\x01\x02", 0x201),
    ],
)
def test_scalar_argument(type, value, bits):
    assert echo(type, value) == bits


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        ((), {}, "`echo` takes 2 arguments, not 1"),
        ((2**32,), {}, "`x` has 4 bytes, which cannot hold 4294967296"),
        ((np.zeros(1),), {}, "`x` has 4 bytes, but its argument has 8"),
        (("1",), {}, "cannot take a str"),
        ((1,), {"threads": 32}, r"\.reqntid"),
        ((1,), {"threads": 2048}, "1 to 1024 threads"),
        ((1,), {"grid": (1, 65536)}, "larger than a GPU's largest"),
        ((1,), {"grid": (1, 1, 1, 1)}, "one to three sizes"),
        ((1,), {"shared_bytes": 1 << 20}, "shared bytes"),
    ],
)
def test_bad_launch(args, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        echo("u32", *args, **options)


def test_an_empty_grid_runs_nothing():
    assert echo("u32", 5, grid=(3, 0)) == 0


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("frobnicate.b32 %r0, %r1;", "unknown instruction `frobnicate.b32`"),
        ("add.sideways.u32 %r0, %t, 1;", r"does not know its \.sideways"),
        ("ld.global.twice.u32 %r0, [%a0];", r"does not know its \.twice"),
        ("add.u32 %r0, %t;", "does not take 2 operands"),
        ("add.u32 %r0, %d0, 1;", "%d0 is the wrong size"),
        ("add.u32 %r160, %t, 1;", "not a declared register"),
        ("add.u32 %r0, %t, 1x;", "1x"),
        ("add.f32 %r0, %t, 1;", "no operand for .f32"),
        ("cvt.f16.f32 %h0, %t;", r"lacks \.rn"),
        ("barrier.cluster.arrive;", "unknown instruction"),
        ("ld.global.b128 %d0, [%a0];", "unknown instruction"),
        ("mov.u32 %r0, %envreg0;", "`%envreg0` is not declared, or is unknown"),
        ("bra NOWHERE;", "no label `NOWHERE`"),
        ("#include <x>", "not PTX"),
    ],
)
def test_what_is_not_understood_faults_before_anything_runs(body, cause):
    out = np.zeros(1, np.uint32)
    with pytest.raises(KernelFault, match=cause) as caught:
        run(f"st.global.u32 [%a0], 1;\n{body}", out)
    assert caught.value.location.line == kernel("\n?", 1).splitlines().index("?") + 1
    assert out[0] == 0


def test_a_fault_quotes_the_source_and_its_callers(tmp_path):
    source = tmp_path / 'é; "k".py'
    source.write_text("outer()\ninner()\n")
    escaped = "".join(
        f"\\{byte:03o}" if byte in b'"\xc3\xa9' else chr(byte) for byte in bytes(source)
    )
    body = ".loc 1 1 0\n.loc 1 2 0, function_name name, inlined_at 1 1 0 // a comment\ntrap;"
    module = f'.file 1 "{escaped}"\n.section .debug_str {{\nname:\n.b8 0\n}}'
    with pytest.raises(KernelFault) as caught:
        run(body, module=module)
    lines = [line.strip() for line in str(caught.value).splitlines()]
    assert lines[0] == f"{source.name}:2: trap in thread 0 of program (0, 0, 0)"
    assert [lines[1], *lines[3:]] == ["inner()", f"called from {source.name}:1:", "outer()"]


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"base": aligned(np.zeros(16, "f2"))[1:]}, "start at a multiple of 16"),
        ({"dtype": "complex64"}, "dtype is one of"),
        ({"dims": (1,) * 6}, "rank 1 to 5"),
        ({"dims": (0, 8)}, "sizes of 1 to"),
        ({"strides": (256, 256)}, "one stride fewer"),
        ({"strides": (200,)}, "multiples of 16"),
        ({"box": (64, 257)}, "box sizes of 1 to 256"),
        ({"box": (4, 8)}, "rows that are multiples of 16"),
        ({"swizzle": 64}, "no longer than its swizzle"),
        ({"element_strides": (1, 9)}, "element strides of 1 to 8"),
        ({"dtype": "uint16", "nan_fill": True}, "hold floats"),
        ({"interleave": 16}, "rank 3 or more"),
    ],
)
def test_tensor_map_is_checked_as_the_driver_checks_it(change, rule):
    fields = {"dtype": "float16", "dims": (128, 8), "strides": (256,), "box": (64, 8)}
    fields["base"] = aligned(np.zeros((8, 128), "f2"))
    assert len(TensorMap(**fields).encode()) == 128
    with pytest.raises(ValueError, match=rule):
        TensorMap(**fields | change)

"""The bytes that a GPU driver reads for each kind of parameter."""

import ctypes
import struct
import threading

import pytest

from blockdsl.backends.base import HOST, Buffer
from blockdsl.backends.device.parameters import Parameters
from blockdsl.ir import dtypes


def pointers(address, count):
    return list((ctypes.c_void_p * count).from_address(address))


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        (dtypes.u1, True, b"\x01"),
        (dtypes.i8, -2, b"\xfe"),
        (dtypes.u16, 0xBEEF, b"\xef\xbe"),
        (dtypes.i32, -(2**31), b"\x00\x00\x00\x80"),
        (dtypes.i64, -1, b"\xff" * 8),
        (dtypes.u64, 2**64 - 1, b"\xff" * 8),
        (dtypes.fp16, 1.5, b"\x00\x3e"),
        (dtypes.bf16, -2.0, b"\x00\xc0"),
        (dtypes.fp8e4nv, 448.0, b"\x7e"),
        (dtypes.fp32, 0.1, struct.pack("<f", 0.1)),
        (dtypes.fp32, -1e300, struct.pack("<f", -float("inf"))),
        (dtypes.fp64, 1e300, struct.pack("<d", 1e300)),
    ],
)
def test_a_scalar_is_read_at_its_own_width(dtype, value, expected):
    array = Buffer(0x7F0012345678, dtypes.fp32, 0, 0, HOST, True, None)
    parameters = Parameters([dtype, dtypes.PointerType("fp32"), dtype])
    places = pointers(parameters.place(parameters.pack([value, array, value]), b""), 3)
    assert ctypes.string_at(places[0], len(expected)) == expected
    assert ctypes.string_at(places[1], 8) == struct.pack("<Q", array.address)
    assert ctypes.string_at(places[2], len(expected)) == expected


def test_tensor_maps_come_last_and_are_aligned():
    parameters = Parameters([dtypes.i32])
    places = pointers(parameters.place(parameters.pack([7]), b"a" * 128 + b"b" * 128), 3)
    assert ctypes.string_at(places[0], 4) == struct.pack("<i", 7)
    assert [ctypes.string_at(place, 128) for place in places[1:]] == [b"a" * 128, b"b" * 128]
    assert places[1] % 128 == places[2] % 128 == 0


def test_another_thread_does_not_overwrite_placed_parameters():
    parameters = Parameters([dtypes.i32])
    (mine,) = pointers(parameters.place(parameters.pack([1]), b""), 1)
    other = threading.Thread(target=lambda: parameters.place(parameters.pack([2]), b""))
    other.start()
    other.join()
    assert ctypes.string_at(mine, 4) == struct.pack("<i", 1)

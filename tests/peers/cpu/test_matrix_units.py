"""Instructions that the host may lack: Arm's under qemu, and AMX and VNNI through amx.c."""

import ctypes
import dataclasses
import itertools
import re
import struct
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.cpu import target
from blockdsl.backends.cpu.runtime import abi
from blockdsl.backends.cpu.target import AMX_DOTS, CPUS, describe
from blockdsl.backends.llvm.builder import Module, Value
from blockdsl.backends.llvm.host import ARM_CAPABILITIES

bf16, random = ml_dtypes.bfloat16, np.random.default_rng(0)


@blockdsl.kernel
def gemm(a, b, c, M, N, K, BM: bl.constexpr, BK: bl.constexpr, FORM: bl.constexpr):
    rows = (bl.program_id(0) * BM + bl.arange(0, BM))[:, None]
    cols = (bl.program_id(1) * 32 + bl.arange(0, 32))[None, :]
    acc = bl.load(c + rows * N + cols, (rows < M) & (cols < N))
    for start in range(0, K, BK):
        ks = start + bl.arange(0, BK)
        left = bl.load(a + rows * K + ks[None, :], (rows < M) & (ks < K)[None, :], 0.0)
        at = ks[:, None] + cols * K if FORM == "along k" else ks[:, None] * N + cols
        right = bl.load(b + at, (ks < K)[:, None] & (cols < N), 0.0)
        acc = bl.dot(left, right, -acc if FORM == "in each iteration" else acc)
    bl.store(c + rows * N + cols, acc, (rows < M) & (cols < N))


def check(run, left, right, tile, form, m=48, scales=(1, 1)):
    """Compare `run(grid, arrays, sizes, constants)`, which leaves its result in the last array."""
    n, k, step = 45, 35 * tile[1] + 3, tile[1]

    def values(dtype, shape, scale):
        if np.dtype(dtype).kind in "iu":
            return random.integers(0, 256, shape).astype(dtype)
        return (random.integers(-7, 8, shape) * scale).astype(dtype)

    a, b = values(left, (m, k), scales[0]), values(right, (k, n), scales[1])
    wide = "int32" if np.dtype(left).kind in "iu" else "float32"
    c = values(wide, (m, n), scales[0] * scales[1])
    wanted = c.astype(float)
    for at in range(0, k, step):
        product = a[:, at : at + step].astype(float) @ b[at : at + step].astype(float)
        wanted = product + (-wanted if form == "in each iteration" else wanted)
    arrays = [a, b.T.copy() if form == "along k" else b, c]
    run((-(-m // tile[0]), 2), arrays, (m, n, k), (*tile, form))
    np.testing.assert_array_equal(c, wanted)


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    monkeypatch.delenv("BLOCKDSL_CPU", raising=False)
    numbers = itertools.count()

    def compiled(cpu, *args):
        with monkeypatch.context() as patch:  # The disk cache knows only the real host.
            patch.setenv("BLOCKDSL_CACHE_DIR", str(tmp_path / f"cache{next(numbers)}"))
            patch.setattr(target, "host", lambda: cpu)
            return blockdsl.kernel(gemm.fn).compile(*args, target="cpu")

    return compiled


def with_features(name, features):
    machine = CPUS[name].machine
    return describe(machine._replace(features=",".join(filter(None, [machine.features, features]))))


# Arm. A program with no C library reads its memory from stdin, runs the grid, and writes it back.

BASE, ARGUMENTS, THREAD, ARRAYS, SCRATCH, END = 1 << 28, 64, 1024, 4096, 4 << 20, 64 << 20
OPENAT, READ, WRITE, EXIT = 56, 63, 64, 93


def runner_source():
    module = Module()
    module.lines += [
        f"@memory = global [{END} x i8] zeroinitializer, align 4096",
        # mov x8, x3; svc 0; ret
        "@system = constant [3 x i32] [i32 u0xAA0303E8, i32 u0xD4000001, i32 u0xD65F03C0], "
        'section ".text"',
    ]
    f = module.define("poll", "i32", ["ptr", "i32"])
    f.ret(f.integer(0, "i32"))
    f = module.define("_start", "void", [])
    memory = Value(f, "@memory", "ptr")

    def system(number, *args):
        words = [x if isinstance(x, Value) else f.integer(x) for x in (*args, number)]
        return f.call(Value(f, "@system", "ptr"), "i64", words)

    size = system(READ, 0, memory, SCRATCH)
    thread = memory.gep(THREAD)
    abi.put(thread, abi.Thread.POLL, Value(f, "@poll", "ptr"))
    with f.for_range(abi.get(memory, 1)) as y, f.for_range(abi.get(memory, 0)) as x:
        ids = [n.convert("trunc", "i32") for n in (x, y, f.integer(0), f.integer(1))]
        outcome = f.call(
            abi.ENTRY, "i32", [memory.gep(ARGUMENTS), thread, memory.gep(SCRATCH), *ids]
        )
        with f.if_then(outcome.compare("ne", abi.Outcome.DONE)):
            system(EXIT, 1, 0, 0)
    # After the grid's two words comes the name of a file, which is appended to the output.
    file = system(OPENAT, 0, memory.gep(16), 0)
    system(WRITE, 1, memory, size + system(READ, file, memory.gep(size), 4096))
    system(EXIT, 0, 0, 0)
    return str(module)


@pytest.fixture
def qemu(tmp_path):
    machine = CPUS["neon"].machine
    (tmp_path / "runner.o").write_bytes(machine.object_code(machine.optimize(runner_source(), [])))

    def run(binary, grid, arrays, sizes, model="max"):
        """Run a kernel, and return the emulated process's auxiliary vector."""
        (tmp_path / "kernel.o").write_bytes(binary.code)
        link = ["ld.lld-19", f"--section-start=.bss={BASE:#x}", "runner.o", "kernel.o", "-o", "run"]
        subprocess.run(link, cwd=tmp_path, check=True)
        data, words = b"", []
        for array in arrays:
            data += bytes(-len(data) % 64)
            start = BASE + ARRAYS + len(data)
            words += [start, start, start + array.nbytes]
            data += array.tobytes()
        head = struct.pack("qq48s", *grid, b"/proc/self/auxv")
        image = (head + np.array([*words, *sizes], "int64").tobytes()).ljust(ARRAYS, b"\0") + data
        (tmp_path / "image").write_bytes(image)
        with open(tmp_path / "image", "rb") as stdin, open(tmp_path / "out", "wb") as stdout:
            command = ["qemu-aarch64", "-cpu", model, tmp_path / "run"]
            subprocess.run(command, stdin=stdin, stdout=stdout, check=True, timeout=60)
        out, result = (tmp_path / "out").read_bytes(), arrays[-1]
        result.flat = np.frombuffer(out, result.dtype, result.size, words[-3] - BASE)
        return dict(struct.iter_unpack("QQ", out[len(image) :]))

    return run


TINY = (2.0**-130, 2.0**20)  # The left operand is subnormal, which the instructions would flush.


@pytest.mark.parametrize(
    "features, instruction, left, right, tile, form, scales",
    [
        ("", "fmla", "float32", "float32", (32, 16), "along k", (1, 1)),
        ("+dotprod", "sdot", "int8", "int8", (32, 32), "along n", None),
        ("+dotprod", "sdot", "uint8", "int8", (16, 32), "along k", None),
        ("+dotprod", "udot", "int8", "uint8", (16, 4), "in each iteration", None),
        ("+i8mm", "smmla", "int8", "int8", (32, 32), "along k", None),
        ("+i8mm", "usmmla", "uint8", "int8", (16, 8), "in each iteration", None),
        ("+i8mm", "ummla", "int8", "uint8", (32, 64), "along n", None),
        ("+bf16", "bfmmla", bf16, bf16, (32, 32), "along n", (1, 1)),
        ("+bf16", "bfmmla", bf16, bf16, (16, 16), "along k", TINY),
        ("+bf16", "bfdot", bf16, bf16, (16, 2), "in each iteration", (1, 1)),
    ],
)
def test_arm(compile_for, qemu, features, instruction, left, right, tile, form, scales):
    def run(grid, arrays, sizes, constants):
        kernel = compile_for(with_features("neon", features), *arrays, *sizes, *constants)
        assert re.search(rf"\t{instruction}\t", kernel.asm["asm"])
        qemu(kernel.binary, grid, arrays, sizes)

    check(run, left, right, tile, form, 48 if features else 3, scales or (1, 1))


def test_the_capability_bits_are_those_that_an_arm_process_is_given(compile_for, qemu):
    arrays, sizes = [np.zeros(16, "float32") for _ in range(3)], (16, 16, 16)
    binary = compile_for(CPUS["neon"], *arrays, *sizes, 16, 4, "along n").binary
    models = {"cortex-a72": [], "neoverse-n1": ["dotprod"], "max": ["dotprod", "i8mm", "bf16"]}
    for model, wanted in models.items():
        given = qemu(binary, (0, 0), arrays, sizes, model)
        found = [name for name, (key, bit) in ARM_CAPABILITIES.items() if given[key] >> bit & 1]
        assert found == wanted


# x86-64. The code is for AVX2, with calls into amx.c in place of the intrinsics.


@pytest.fixture(scope="module")
def emulation(tmp_path_factory):
    library = tmp_path_factory.mktemp("amx") / "amx.so"
    flags = ["-O1", "-mavx2", "-mfma", "-fno-strict-aliasing", "-shared", "-fPIC"]
    subprocess.run(["gcc", *flags, Path(__file__).with_name("amx.c"), "-o", library], check=True)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


@pytest.mark.parametrize(
    "instruction, left, right, tile, form, scales",
    [
        ("tdpbssd", "int8", "int8", (64, 64), "along n", (1, 1)),
        ("tdpbsud", "int8", "uint8", (16, 16), "along k", (1, 1)),
        ("tdpbusd", "uint8", "int8", (32, 128), "in each iteration", (1, 1)),
        ("tdpbuud", "uint8", "uint8", (32, 32), "along k", (1, 1)),
        ("tdpbf16ps", bf16, bf16, (64, 32), "along k", (1, 1)),
        (
            "tdpbf16ps",
            ml_dtypes.float8_e4m3fn,
            ml_dtypes.float8_e5m2,
            (32, 16),
            "in each iteration",
            (1, 1),
        ),
        ("tdpbf16ps", bf16, bf16, (32, 32), "along n", TINY),
        ("vpdpbusd", "int8", "int8", (32, 32), "along n", (1, 1)),
    ],
)
def test_x86(compile_for, emulation, instruction, left, right, tile, form, scales):
    cpu = dataclasses.replace(CPUS["avx2"], dots=tuple(itertools.chain(*AMX_DOTS.values())))
    if instruction == "vpdpbusd":
        cpu = dataclasses.replace(cpu, dots=with_features("avx2", "+avxvnni").dots)
    faults, calls = (ctypes.c_int.in_dll(emulation, name) for name in ("faults", "multiplications"))
    calls.value = 0

    def run(grid, arrays, sizes, constants):
        binary = compile_for(cpu, *arrays, *sizes, *constants).binary
        intrinsic = r"@llvm\.x86\.(?:avx512\.)?((?:ldtile|tile|tdp|vpdp)\w+)[.\d]*"
        binary = dataclasses.replace(binary, llir=re.sub(intrinsic, r"@emulated_\1", binary.llir))
        assert f"@emulated_{instruction}(" in binary.llir
        words = [x.ctypes.data + offset for x in arrays for offset in (0, 0, x.nbytes)]
        arguments, fault = np.array([*words, *sizes], "int64"), np.zeros(len(abi.Fault), "int64")
        assert not binary.pool.launch(
            binary.descriptor, arguments.ctypes.data, *grid, 1, fault.ctypes.data
        )

    check(run, left, right, tile, form, 37 if form == "in each iteration" else 112, scales)
    assert faults.value == 0 and (calls.value == 0) == (scales is TINY)


@pytest.mark.parametrize("form", ["along k", "along n"])
def test_thin_products_compile_for_avx512(compile_for, form):
    a, c = np.zeros(16, bf16), np.zeros(16, "float32")
    text = compile_for(CPUS["avx512"], a, a, c, 1, 64, 64, 8, 64, form).asm["asm"]
    assert re.search(r"vfmadd\d+ps.*%zmm", text)


@pytest.mark.parametrize(
    "dtype, wide, name", [("int8", "int32", "tdpbssd"), (bf16, "float32", "tdpbf16ps")]
)
def test_llvm_selects_the_amx_instructions(compile_for, dtype, wide, name):
    cpu = with_features("avx512", "+amx-tile,+amx-int8,+amx-bf16")
    a, c = np.zeros(16, dtype), np.zeros(16, wide)
    text = compile_for(cpu, a, a, c, 64, 64, 64, 64, 64, "along n").asm["asm"]
    assert re.search(rf"(?s)ldtilecfg.*{name}\t%tmm7, %tmm5, %tmm3.*tilerelease", text)

"""How much work a workload is, and the most floating-point work that this CPU can do."""

import ctypes
import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llvmlite import binding

from benchmarks.workloads.cases import Case

# Lanes and independent chains: one of these fills the FMA units of AVX-512, of AVX2 and of NEON.
FMA_SHAPES = ((16, 12), (8, 12), (4, 24))
TRIPS = 2_000_000


def bytes_moved(case: Case) -> int:
    """Each array counts once."""
    return sum(arg.nbytes for arg in case.args if isinstance(arg, np.ndarray))


def flops(case: Case) -> int:
    """The operations in a workload's matrix products; 0 for one that memory limits."""
    first, name = case.args[0], case.kernel.__name__
    if name in ("matmul", "linear"):
        return 2 * math.prod(case.out.shape) * first.shape[1]
    if name == "attention":
        return (2 if case.meta["CAUSAL"] else 4) * math.prod(first.shape) * first.shape[1]
    return 0


def _fma_loop(lanes: int, chains: int) -> str:
    vector, each = f"<{lanes} x float>", range(chains)
    fma = f"@llvm.fmuladd.v{lanes}f32"
    return "\n".join(
        [
            f"declare {vector} {fma}({vector}, {vector}, {vector})",
            "define void @spin(ptr %data) {",
            "entry:",
            *(f"%x{i} = load volatile {vector}, ptr %data, align 4" for i in range(chains + 1)),
            "br label %loop",
            "loop:",
            "%trip = phi i32 [0, %entry], [%next, %loop]",
            *(f"%a{i} = phi {vector} [%x{i}, %entry], [%b{i}, %loop]" for i in each),
            *(
                f"%b{i} = call {vector} {fma}({vector} %x{chains}, {vector} %x{chains}, "
                f"{vector} %a{i})"
                for i in each
            ),
            "%next = add i32 %trip, 1",
            f"%again = icmp ult i32 %next, {TRIPS}",
            "br i1 %again, label %loop, label %done",
            "done:",
            *(f"store volatile {vector} %b{i}, ptr %data, align 4" for i in each),
            "ret void }",
        ]
    )


def peak_flops(threads: int) -> float:
    """fp32 operations a second, from loops of nothing but multiply-adds on registers."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    best = 0.0
    with ThreadPoolExecutor(threads) as pool:
        for lanes, chains in FMA_SHAPES:
            machine = binding.Target.from_default_triple().create_target_machine(
                binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
            )
            module = binding.parse_assembly(_fma_loop(lanes, chains))
            with binding.create_mcjit_compiler(module, machine) as engine:
                engine.finalize_object()
                spin = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(engine.get_function_address("spin"))
                data = [ctypes.create_string_buffer(4 * lanes) for _ in range(threads)]
                for _ in range(8):
                    start = time.perf_counter()
                    list(pool.map(spin, data))
                    elapsed = time.perf_counter() - start
                    best = max(best, 2 * lanes * chains * TRIPS * threads / elapsed)
    return best

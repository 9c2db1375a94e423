"""A strict simulator for PTX and AMDGPU LLVM IR, which runs on the CPU. See docs/simulator.md."""

from blockdsl.sim.amdgpu.run import run_amdgpu
from blockdsl.sim.arguments import Pointer
from blockdsl.sim.counters import Counters, Tally
from blockdsl.sim.ptx.run import run_ptx
from blockdsl.sim.tensormap import TensorMap

__all__ = ["Counters", "Pointer", "Tally", "TensorMap", "run_amdgpu", "run_ptx"]

"""Runs a few lines of LLVM IR as a kernel."""

import numpy as np

from blockdsl.sim import run_amdgpu

RELEASE = 'fence syncscope("workgroup") release'
ACQUIRE = 'fence syncscope("workgroup") acquire'
BARRIER = f"{RELEASE}\ncall void @llvm.amdgcn.s.barrier()\n{ACQUIRE}"


def run(body, *arrays, target="gfx942", threads=64, grid=1, shared_bytes=0, **options):
    """`%t` is the thread's index, and `%a0`, `%a1`... are the arrays."""
    params = ", ".join(f"ptr addrspace(1) %a{n}" for n in range(len(arrays)))
    llir = f"""
@lds = external addrspace(3) global [0 x i8], align 16
define amdgpu_kernel void @k({params}) {{
entry:
  %t = call i32 @llvm.amdgcn.workitem.id.x()
  {body}
  ret void
}}"""
    shape = {"grid": grid, "threads": threads, "shared_bytes": shared_bytes}
    return run_amdgpu(llir, arrays, target=target, **shape, **options)


def each(body, result, *inputs, **options):
    """Thread i has `%x0`, `%x1`... from element i of the inputs, and stores its `%r`.

    `result` is a NumPy dtype. Floats have their LLVM types, and all else is an integer.
    """
    out = np.zeros(len(inputs[0]) if inputs else options.pop("threads", 64), result)
    lines = []
    for n, array in enumerate([*inputs, out]):
        dtype = array.dtype
        type = {"f2": "half", "f4": "float", "f8": "double"}.get(dtype.str[1:])
        type = type or f"i{8 * dtype.itemsize}"
        lines.append(f"%p{n} = getelementptr {type}, ptr addrspace(1) %a{n}, i32 %t")
        if array is out:
            lines += [body, f"store {type} %r, ptr addrspace(1) %p{n}, align {dtype.itemsize}"]
        else:
            lines.append(f"%x{n} = load {type}, ptr addrspace(1) %p{n}, align {dtype.itemsize}")
    run("\n".join(lines), *inputs, out, threads=len(out), **options)
    return out

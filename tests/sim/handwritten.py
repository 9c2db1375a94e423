"""Wraps a few lines of PTX in a kernel, and runs them."""

import numpy as np

from blockdsl.sim import run_ptx

# %a0, %a1, ... hold the arguments; %t is the thread, %b the block, %i the thread across the grid;
# %s is the start of dynamic shared memory.
KERNEL = """.version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 smem[];
{module}
.visible .entry k({parameters})
{{
.reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<160>, %t, %b, %i, %s; .reg .b64 %d<16>, %a<8>;
mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %i, %ntid.x; mad.lo.u32 %i, %b, %i, %t;
mov.u32 %s, smem;
{loads}
{body}
ret;
}}
"""


def kernel(body, count, module=""):
    parameters = ", ".join(f".param .u64 arg{n}" for n in range(count))
    loads = " ".join(f"ld.param.u64 %a{n}, [arg{n}];" for n in range(count))
    return KERNEL.format(module=module, parameters=parameters, loads=loads, body=body)


def run(body, *args, grid=1, threads=32, shared=0, module="", **options):
    ptx = kernel(body, len(args), module)
    return run_ptx(ptx, args, grid=grid, threads=threads, shared_bytes=shared, **options)


def result(body, *args, grid=1, threads=32, **options):
    """Return what each thread has in %r0 after `body`."""
    out = np.zeros(grid * threads, np.uint32)
    store = f"\nmad.wide.u32 %d15, %i, 4, %a{len(args)}; st.global.u32 [%d15], %r0;"
    run(body + store, *args, out, grid=grid, threads=threads, **options)
    return out


def evaluate(opcode, dtype, *columns, extra=""):
    """One instruction, with a thread for each element of its operands. A bool is a predicate."""
    out = np.zeros(len(columns[0]), dtype)
    names, lines = [], []
    for n, array in enumerate([out, *columns]):
        names.append({1: "%p", 2: "%h", 4: "%r", 8: "%d"}[array.itemsize] + str(n))
        lines.append(f"mad.wide.u32 %a{n}, %b, {array.itemsize}, %a{n};")
        if n and array.dtype == bool:
            lines.append(f"ld.global.u8 %h{n}, [%a{n}]; setp.ne.u16 %p{n}, %h{n}, 0;")
        elif n:
            lines.append(f"ld.global.b{8 * array.itemsize} {names[n]}, [%a{n}];")
    lines.append(f"{opcode} {', '.join(names)}{extra};")
    if out.dtype == bool:
        lines.append("selp.u16 %h0, 1, 0, %p0; st.global.u8 [%a0], %h0;")
    else:
        lines.append(f"st.global.b{8 * out.itemsize} [%a0], {names[0]};")
    run("\n".join(lines), out, *map(np.ascontiguousarray, columns), grid=len(out), threads=1)
    return out


def aligned(array):
    """A copy that starts at a multiple of 256 bytes, in an allocation of exactly its size."""
    raw = bytearray(array.nbytes + 256)
    skip = -np.frombuffer(raw, np.uint8).ctypes.data % 256
    copy = np.frombuffer(raw, array.dtype, array.size, skip).reshape(array.shape)
    copy[...] = array
    return copy

"""Thread UOps, built by hand inside `Graph().active()`."""

from blockdsl.gpu.ir.registers import INT, do, thread_id
from blockdsl.gpu.ir.thread_ops import (
    Allocation,
    MatrixDescriptor,
    SharedAccess,
    ThreadOp,
    WgmmaSteps,
)
from blockdsl.ir.dtypes import fp16, fp32, u1
from blockdsl.ir.uop import UOp, const

TILE = MatrixDescriptor(128, False, 1024)


def alloc(size=2048, managed=False):
    return UOp(ThreadOp.SHARED_ALLOC, INT, (), Allocation(size, 16, "a test", managed))


def read(address):
    return UOp(ThreadOp.SHARED_LOAD, INT, (address, thread_id() * 4), SharedAccess((0,)))


def write(address):
    src = (address, thread_id() * 4, const(True, u1), thread_id())
    return do(ThreadOp.SHARED_STORE, *src, arg=SharedAccess((0,)))


def zeros():
    return const(0, fp32, (8,))


def wgmma(acc, tile, in_place=False):
    steps = WgmmaSteps((fp16, fp16), 16, TILE, TILE, ((0, 0, 0),), in_place)
    return UOp(ThreadOp.WGMMA, acc.type, (acc, tile, tile), steps)


def wait(acc, in_flight=0):
    return UOp(ThreadOp.WGMMA_WAIT, acc.type, (acc,), in_flight)

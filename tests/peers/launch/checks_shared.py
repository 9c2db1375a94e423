"""What holds of launches under both CUDA and HIP. `test_launch.py` runs these on each stand-in."""

import concurrent.futures
import contextlib
import sys
import types

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import blockdsl
import blockdsl.language as bl
from benchmarks.workloads import cases
from blockdsl import testing
from blockdsl.backends.base import Device
from blockdsl.backends.device import array as device_array
from blockdsl.backends.device.parameters import Parameters
from blockdsl.backends.target import gpu_driver
from tests.peers.launch.arrays import DeviceArray, DlpackArray
from tests.peers.launch.gpus import OUT_OF_MEMORY, OUT_OF_RESOURCES

LOOKUPS = "cuMemGetAddressRange", "hipMemGetAddressRange"


@blockdsl.kernel
def add_to(x, amount, n, BLOCK: bl.constexpr = 64):
    i = bl.program_id(0) * BLOCK + bl.arange(0, BLOCK)
    bl.store(x + i, bl.load(x + i, mask=i < n) + amount, mask=i < n)


@pytest.fixture
def device(machine):
    return Device(machine.kind)


@pytest.fixture
def driver(device):
    return gpu_driver(device)


@pytest.fixture
def on_gpu(machine):
    with blockdsl.use_backend(machine.kind):
        yield


def zeros(device, kind=DlpackArray):
    return kind(np.zeros(100, np.int32), device)


def pretend_torch(monkeypatch, streams):
    """The few names that are read from a GPU build of PyTorch."""
    torch = types.SimpleNamespace(
        Tensor=type("Tensor", (), {}),
        cuda=types.SimpleNamespace(is_initialized=lambda: True),
        _C=types.SimpleNamespace(_cuda_getCurrentRawStream=streams.__getitem__),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)


@pytest.mark.parametrize("name", ["layer_norm", "transpose", "scatter_add", "matmul-f16"])
def test_workloads_on_host_arrays(name, machine, on_gpu):
    case, before = cases.SMALL[name](), dict(machine.gpus[0].allocations)
    case.run()
    case.check()
    assert [launch.gpu for launch in machine.launches] == machine.gpus[:1]
    assert machine.gpus[0].allocations == before


def test_every_kind_of_scalar_arrives(on_gpu):
    @blockdsl.kernel
    def keep(a, values, out):
        for i in bl.static_range(len(values)):
            bl.store(out + i, values[i].to(bl.float64) + a)

    values = (True, np.int8(-3), -(2**40), np.uint16(65535), 0.5, np.float16(-1.5), 2**63, 1, -7)
    values += (ml_dtypes.bfloat16(3.5), 1e300)
    out = np.zeros(len(values))
    keep[1](np.int8(2), values, out)
    assert_array_equal(out, [float(value) + 2 for value in values])


def test_the_stand_in_notices_parameters_in_the_wrong_order(on_gpu, monkeypatch):
    pack = Parameters.pack
    monkeypatch.setattr(Parameters, "pack", lambda self, a: pack(self, [a[1], a[0], a[2]]))
    with pytest.raises(blockdsl.KernelFault):
        add_to[2](np.zeros(100, np.int32), 4, 100)


def test_all_three_axes_of_the_grid_arrive(on_gpu):
    @blockdsl.kernel
    def number(out):
        x, y, z = bl.program_id(0), bl.program_id(1), bl.program_id(2)
        at = (z * bl.num_programs(1) + y) * bl.num_programs(0) + x
        bl.store(out + at, 100 * z + 10 * y + x)

    out = np.zeros((4, 3, 2), np.int32)
    number[2, 3, 4](out)
    assert_array_equal(out, np.tensordot([100, 10, 1], np.indices(out.shape), 1))


def test_copies_keep_overlap_and_alignment_and_reach_the_whole_allocation(on_gpu):
    @blockdsl.kernel
    def probe(a, b, out):
        bl.store(out, b.to(bl.int64) - a.to(bl.int64))
        bl.store(out + 1, b.to(bl.int64) % 256)
        bl.store(out + 2, bl.load(a - 3))
        bl.store(b + 10, 0)

    data, out = np.arange(1, 41, dtype=np.int8), np.zeros(3, np.int64)
    probe[1](data[3:9], data[7:8], out)
    assert out.tolist() == [4, data[7:].ctypes.data % 256, 1]
    assert np.flatnonzero(data == 0).tolist() == [17]


def test_read_only_memory_is_not_written_back(on_gpu, tmp_path):
    cases.noise(64, np.float32).tofile(tmp_path / "x")
    x, out = np.memmap(tmp_path / "x", np.float32, "r"), np.zeros(64, np.float32)
    cases.kernels.add[1](x, x, out, 64, BLOCK=64)  # a write to this mapping would end the process
    assert_array_equal(out, 2 * x)


def test_an_empty_array_needs_no_copy(on_gpu, machine):
    add_to[1](np.zeros(0, np.int32), 5, 0)
    assert len(machine.launches) == 1


def test_device_arrays_are_used_in_place_and_the_launch_does_not_wait(machine, driver, device):
    x = zeros(device)
    add_to[2](x, 5, 100)
    machine.calls.clear()
    add_to[2](x, 2, 100)
    calls = driver.calls
    assert set(machine.calls) <= {calls.launch, calls.get_current, calls.set_current, *LOOKUPS}
    assert not x.contents.any()
    driver.synchronize(device)
    assert_array_equal(x.contents, 7)


def test_repeated_launches_each_get_their_own_arguments(machine, on_gpu):
    x, y = np.zeros((2, 100), np.int32), np.zeros(100, np.int32)
    for array, amount in (x[0], 2), (y, 3), (x[1], 5), (y, 7), (x[0], 11):
        add_to[2](array, amount, 100)
    assert [set(array) for array in (*x, y)] == [{13}, {5}, {10}]
    assert len(machine.launches) == 5


def test_the_checker_sees_device_arrays_after_the_work_queued_on_them(machine, device):
    x = zeros(device)
    add_to[2](x, 5, 100)
    with blockdsl.check():
        add_to[2](x, 2, 100)
        with pytest.raises(blockdsl.KernelFault, match="out of bounds: offset 100 of `x`"):
            add_to[2](x, 2, 101)
    assert_array_equal(x.contents, 7)
    assert len(machine.launches) == 1


def test_a_bare_address_is_not_copied(on_gpu):
    x = np.zeros(100, np.int32)
    with pytest.raises(ValueError, match="bare address"):
        add_to[2](types.SimpleNamespace(data_ptr=lambda: x.ctypes.data, dtype=x.dtype), 5, 100)


def test_each_device_gets_its_own_code_and_the_current_one_is_kept(machine, driver):
    devices = [Device(machine.kind, ordinal) for ordinal in (1, 0, 1)]
    current = machine.current()
    for device in devices:
        x, gpu = zeros(device), machine.gpus[device.ordinal]
        assert add_to[2](x, 3, 100).target == gpu.target
        assert machine.launches[-1].gpu is gpu
        driver.synchronize(device)
        assert_array_equal(x.contents, 3)
        assert machine.current() is current


def test_memory_that_the_device_cannot_reach_is_refused(machine, monkeypatch):
    monkeypatch.setattr(machine, "linked", False)
    x = zeros(Device(machine.kind, 1))
    for other in zeros(Device(machine.kind, 0)), np.zeros(100, np.int32):
        with pytest.raises(ValueError, match="different devices.*cannot reach"):
            cases.kernels.add[1](x, other, x, 100, BLOCK=128)
    assert not machine.launches


def test_a_kernel_reaches_pinned_host_memory_and_a_peers(machine, driver, device):
    pinned, out = np.full(100, 2, np.int32), zeros(device)
    peer = DlpackArray(np.full(100, 3, np.int32), Device(machine.kind, 1))
    machine.pin(pinned)
    for _ in range(3):
        cases.kernels.add[1](out, peer, out, 100, BLOCK=128)
        cases.kernels.add[1](pinned, out, out, 100, BLOCK=128)
    driver.synchronize(device)
    machine.pinned.clear()
    assert_array_equal(out.contents, 15)


def test_a_cooperative_launch_is_the_drivers_and_must_fit(machine, driver, device):
    x = zeros(device)
    add_to[2](x, 5, 100, launch_cooperative_grid=True)
    with pytest.raises(blockdsl.OutOfResources, match="cannot hold the whole grid"):
        add_to[1000](x, 5, 100, launch_cooperative_grid=True)
    driver.synchronize(device)
    assert_array_equal(x.contents, 5)
    assert [launch.cooperative for launch in machine.launches] == [True]


def test_the_drivers_own_streams_and_graphs(machine, driver, device):
    x = device_array.DeviceArray.from_host(driver, np.zeros(100, np.int32), device)
    with driver.stream(device) as stream:
        add_to[2](x, 5, 100)
        with driver.capture(stream, device) as graph:
            add_to[2](x, 10, 100)
        for _ in range(3):
            graph.replay()
    assert_array_equal(x.to_host(), 35)
    assert [launch.stream for launch in machine.launches] == [stream] * 2


def test_launches_go_to_pytorchs_current_stream_of_that_device(machine, monkeypatch):
    pretend_torch(monkeypatch, {0: 0x50, 1: 0x60})
    arrays = [zeros(Device(machine.kind, ordinal)) for ordinal in (0, 1)]
    for x in arrays:
        add_to[2](x, 3, 100)
    assert [launch.stream for launch in machine.launches] == [0x50, 0x60]
    assert [x.consumer_stream for x in arrays] == [0x50, 0x60]


def test_host_arrays_are_right_on_a_side_stream(on_gpu, monkeypatch):
    pretend_torch(monkeypatch, {0: 0x50})
    x = np.arange(100, dtype=np.int32)
    add_to[2](x, 3, 100)
    assert_array_equal(x, np.arange(3, 103))


def test_cupys_arrays_go_to_cupys_stream(machine, device, monkeypatch):
    class CupyArray(DlpackArray):
        pass

    streams = types.SimpleNamespace(get_current_stream=lambda _: types.SimpleNamespace(ptr=0x70))
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(ndarray=CupyArray, cuda=streams))
    pretend_torch(monkeypatch, {0: 0x50})
    add_to[2](x := zeros(device, CupyArray), 3, 100)
    add_to[2](zeros(device), 3, 100)
    assert [launch.stream for launch in machine.launches] == [0x70, 0x50]
    assert x.consumer_stream == 0x70


def test_a_launch_on_jaxs_arrays_has_ended_when_it_returns(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", types.SimpleNamespace(Array=DeviceArray))
    add_to[2](x := zeros(device), 3, 100)
    assert_array_equal(x.contents, 3)


def test_a_captured_graph_replays_with_the_arguments_it_was_given(
    machine, driver, device, monkeypatch
):
    pretend_torch(monkeypatch, {0: 0x50})
    tuned = blockdsl.autotune([blockdsl.Config({"BLOCK": b}) for b in (256, 512)], [])(add_to)
    x = zeros(device)
    add_to[2](x, 0, 100)
    machine.captures[0x50] = []
    add_to[1](x, 10, 100, BLOCK=128)
    tuned[1](x, 100, 100)
    add_to[1](x, 20, 100, BLOCK=128)
    graph = machine.captures.pop(0x50)
    driver.synchronize(device)
    assert not x.contents.any() and not tuned.cache
    for work in graph * 2:
        work()
    assert_array_equal(x.contents, 260)


def test_threads_launch_at_once_and_load_the_code_once(machine, driver, device):
    arrays = [zeros(device) for _ in range(4)]

    def work(index):
        for _ in range(10):
            add_to[4](arrays[index], index + 2, 100, BLOCK=32)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    driver.synchronize(device)
    assert [set(x.contents) for x in arrays] == [{20}, {30}, {40}, {50}]
    assert sum(count for name, count in machine.calls.items() if "ModuleLoad" in name) == 1


def test_a_fault_names_the_kernel_and_leaves_host_arrays_alone(on_gpu):
    x = np.zeros(100, np.int32)
    with pytest.raises(blockdsl.KernelFault, match=r"illegal memory access.* kernel `add_to`\n"):
        add_to[100](x, 5, 6400)
    assert not x.any()


def test_a_late_fault_names_the_kernels_since_the_last_wait(driver, device):
    x = zeros(device)
    cases.kernels.cumsum[1](x, x, 100, BLOCK=128)
    driver.synchronize(device)
    add_to[100](x, 5, 6400)
    cases.kernels.add[1](x, x, x, 100, BLOCK=128)
    with pytest.raises(blockdsl.KernelFault, match=r"kernel `add` or `add_to`\n"):
        driver.synchronize(device)


def test_a_grid_past_the_limits_is_refused(machine, device):
    grid = (1, 65536) if machine.kind == "cuda" else (2**24,)
    with pytest.raises(ValueError, match="grid .* of `add_to` is too large"):
        add_to[grid](zeros(device), 5, 100)
    assert not machine.launches


@pytest.mark.parametrize(
    "call", ["allocate", "upload", "get_current", "launch", "synchronize", "download", "free"]
)
def test_any_failed_call_is_an_error_that_names_its_status(call, machine, driver, on_gpu):
    machine.refuse[getattr(driver.calls, call)] = OUT_OF_MEMORY
    with pytest.raises(blockdsl.DeviceError, match="(?i)out_?of_?memory"):
        add_to[2](np.zeros(100, np.int32), 5, 100)


def test_a_launch_that_the_device_cannot_hold_says_what_to_change(machine, driver, device):
    machine.refuse[driver.calls.launch] = OUT_OF_RESOURCES
    with pytest.raises(blockdsl.OutOfResources, match="num_warps"):
        add_to[2](zeros(device), 5, 100)


def test_do_bench_reads_the_devices_clock(machine, driver, device):
    x, gpu = zeros(device), machine.gpus[0]
    start = gpu.clock
    add_to[2](x, 5, 100)
    driver.synchronize(device)
    one_launch = gpu.clock - start
    assert testing.do_bench(lambda: add_to[2](x, 5, 100), 1, 1) == pytest.approx(one_launch)


@pytest.mark.parametrize("on_host", [False, True])
def test_autotuning_times_the_device_and_updates_once(on_host, driver, device, on_gpu):
    configs = [blockdsl.Config({"BLOCK": size}) for size in (2, 128, 4)]
    tuned = blockdsl.autotune(configs, [], warmup=1, rep=1, cache_results=False)(add_to)
    x = np.zeros(100, np.int32) if on_host else zeros(device)
    tuned[lambda meta: blockdsl.cdiv(100, meta["BLOCK"])](x, 5, 100)
    driver.synchronize(device)
    assert_array_equal(x if on_host else x.contents, 5)
    assert tuned.best_config is configs[1]


@pytest.mark.parametrize("room", [64 << 10, 0])
def test_tuning_on_a_slice_needs_little_memory_and_runs_with_none(room, machine, driver, device):
    @blockdsl.kernel
    def add_at(x, start, BLOCK: bl.constexpr):
        bl.atomic_add(x + start + bl.program_id(0) * BLOCK + bl.arange(0, BLOCK), 1)

    configs = [blockdsl.Config({"BLOCK": size}) for size in (2, 64)]
    tuned = blockdsl.autotune(configs, [], warmup=1, rep=1, cache_results=False)(add_at)
    x, gpu = DlpackArray(np.zeros(5 << 20, np.int32), device), machine.gpus[0]
    gpu.capacity = room + sum(block.high - block.low for block in gpu.allocations.values())
    with contextlib.nullcontext() if room else pytest.warns(RuntimeWarning, match="memory"):
        tuned[lambda named: 64 // named["BLOCK"]](x, 3 << 20)
    driver.synchronize(device)
    assert x.contents.sum() == x.contents[3 << 20 :][:64].sum() == 64
    assert tuned.best_config is configs[bool(room)]

"""The workloads' PTX assembles for every NVIDIA target, and products run on tensor cores."""

import pytest

from benchmarks import machine_code
from benchmarks.workloads import cases
from blockdsl import DeviceError
from blockdsl.backends.nvidia import CHIPS, cubin

HOARDER = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry hoard(.param .u64 data) .maxnreg {registers}
{{
    .reg .b64 %at;
    .reg .b32 %r<64>;
    ld.param.u64 %at, [data];
    {body}
    ret;
}}
"""


def hoarder(registers):
    """64 values are live at once."""
    loads = [f"ld.volatile.global.b32 %r{i}, [%at+{4 * i}];" for i in range(64)]
    stores = [f"st.volatile.global.b32 [%at+{4 * i}], %r{63 - i};" for i in range(64)]
    return HOARDER.format(registers=registers, body="\n".join(loads + stores))


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", cases.SMALL)
def test_workload(name, target):
    case = cases.SMALL[name]()
    code = case.kernel.compile(*case.args, target=target, **case.meta).asm["cubin"]
    assert code.startswith(b"\x7fELF")
    if name in ("matmul-aligned-f16", "attention-causal-f16"):
        matrix = machine_code.read(machine_code.disassemble(code), machine_code.SASS).matrix
        assert matrix.startswith("HGMMA" if target == "sm_90a" else "HMMA")


def test_registers_and_spills_are_reported():
    roomy, tight = (cubin.assemble(hoarder(registers), "sm_80") for registers in (128, 32))
    assert roomy.registers > 64 and roomy.spill_bytes == 0
    assert tight.registers <= 32 and tight.spill_bytes >= 4 * 32


def test_bad_ptx_is_refused_with_its_line():
    with pytest.raises(DeviceError, match=r"line 9.*'fetch"):
        cubin.assemble(hoarder(128).replace("ld.param", "fetch.param"), "sm_80")

"""Names the GPU and the software that a check runs on, and fails if there is no GPU."""

import contextlib
import importlib.metadata
import platform
import sys
from pathlib import Path

from blockdsl.backends.base import Device
from blockdsl.errors import DeviceError
from blockdsl.runtime.routes import device_target
from blockdsl.tools.isolation import cores

PACKAGES = ("torch", "triton", "cuda-bindings", "numpy", "llvmlite", "pytest", "platformdirs")


def version(package):
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def main(kind):
    print(f"Python {platform.python_version()}", *map(version, PACKAGES), sep=", ")
    with contextlib.suppress(OSError):
        print(Path("/proc/driver/nvidia/version").read_text().partition("\n")[0])
    device = Device(kind)
    try:
        print(f"{device} is an {device_target(device)}, with {cores()} CPU cores")
    except DeviceError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1])

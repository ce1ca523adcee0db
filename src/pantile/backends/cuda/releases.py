"""Which of the installed releases of NVRTC to use. Names tell them apart, since a warm start must load none."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator

from pantile.backends.codegen.artifacts import ToolchainError
from pantile.backends.cuda import nvrtc

_DRIVER = "libcuda.so.1"
_PACKAGE_FOLDERS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", "torch/lib")
_LIBRARY = re.compile(r"libnvrtc(?:-\w{8})?\.so\.(1[2-9])")
_LAST_MAJOR = {101: 12}  # of chips that a later release has forgotten. Otherwise the newest knows the most


def _folders() -> Iterator[str]:
    for package in _PACKAGE_FOLDERS:
        yield from (os.path.join(root, package) for root in sys.path if os.path.isabs(root))
    yield from filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    yield from (os.path.join(root, name) for root in nvrtc.toolkits() for name in ("lib64", "lib"))
    yield from ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64")


@functools.cache
def _installed() -> dict[str, int]:
    """Each library's major version: those in NVIDIA's wheels, beside PyTorch, and in toolkits."""
    return {
        os.path.realpath(found): int(named[1])
        for folder in _folders()
        for name in nvrtc.names(folder)
        if (named := _LIBRARY.fullmatch(name)) and os.path.isfile(found := os.path.join(folder, name))
    }


@functools.cache
def _driver_major() -> int | None:
    """The last CUDA whose machine code the driver loads, if there is a driver. Asking does not start it."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def _last_major(chip: int) -> int:
    return min(_driver_major() or sys.maxsize, _LAST_MAJOR.get(chip, sys.maxsize))


def _minor(path: str, major: int) -> int:
    """A wheel has it only in the name of the builtins. Where no name has it, the library is asked."""
    if named := re.search(rf"\.so\.{major}\.(\d+)", os.path.basename(path)):
        return int(named[1])
    beside = re.findall(rf"libnvrtc-builtins\.so\.{major}\.(\d+)", " ".join(nvrtc.names(os.path.dirname(path))))
    try:
        return max(map(int, beside)) if beside else nvrtc.version(path)[1]
    except ToolchainError:
        return -1


@functools.cache
def choose(chip: int) -> str:
    """The library for a compute capability: `PANTILE_NVRTC`, or else the newest whose code the driver loads."""
    if chosen := os.environ.get("PANTILE_NVRTC"):
        if not os.path.isfile(chosen):
            raise ToolchainError(f"PANTILE_NVRTC must be the path of libnvrtc, but {chosen!r} is not a file")
        return os.path.realpath(chosen)
    installed, last = _installed(), _last_major(chip)
    if major := max((each for each in installed.values() if each <= last), default=None):
        first, *others = (path for path in installed if installed[path] == major)
        return max(first, *others, key=lambda path: _minor(path, major)) if others else first
    needed = "compiling for an NVIDIA GPU needs NVRTC from CUDA 12 or later, which was not found"
    if installed:
        limit = "this machine's driver loads code from" if last == _driver_major() else f"sm_{chip} is known only to"
        needed = f"the only NVRTC here is from CUDA {min(installed.values())}, and {limit} CUDA {last} or earlier"
    raise ToolchainError(f"{needed}. {advice(chip)}, or set PANTILE_NVRTC to the path of libnvrtc.so")


def advice(chip: int) -> str:
    """How to get the newest release that this machine can use."""
    if _last_major(chip) < 12:
        return "Update the driver"
    package = "nvidia-cuda-nvrtc-cu12" if _last_major(chip) == 12 else "'pantile[cuda]' nvidia-cuda-nvrtc"
    return f"Install the newest with `pip install -U {package}`"

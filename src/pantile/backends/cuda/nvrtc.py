"""NVRTC, NVIDIA's compiler as a library, through ctypes. `path` is always that of a libnvrtc."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pantile.backends.codegen.rtc import Rtc


def toolkits() -> list[str]:
    """Folders where a CUDA toolkit may be installed."""
    named = (os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH"))
    return [*filter(None, named), sys.prefix, "/usr/local/cuda", "/opt/cuda"]


def names(folder: str) -> list[str]:
    """NVRTC's files in a folder."""
    try:
        return sorted(name for name in os.listdir(folder) if name.startswith("libnvrtc"))
    except OSError:
        return []


@functools.cache
def _load(path: str) -> Rtc:
    """NVRTC opens its builtins by name, which only finds them in a wheel if they are loaded already."""
    from pantile.backends.codegen.rtc import Rtc  # which a warm start does not need

    folder = os.path.dirname(path)
    builtins = [os.path.join(folder, name) for name in names(folder) if name.startswith("libnvrtc-builtins.so.")]
    return Rtc("NVRTC", path, builtins)


def version(path: str) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _load(path).call("Version", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@functools.cache
def capabilities(path: str) -> tuple[int, ...]:
    """The compute capabilities that this release knows."""
    _load(path).call("GetNumSupportedArchs", ctypes.byref(count := ctypes.c_int()))
    _load(path).call("GetSupportedArchs", known := (ctypes.c_int * count.value)())
    return tuple(known)


def run(path: str, text: str, name: str, options: Sequence[str], output: str) -> tuple[bytes, str]:
    """Compiles `text`, and gives the `output` ("CUBIN" or "PTX") and the log."""
    from pantile.backends.codegen import interrupts

    rtc, cancelled = _load(path), ctypes.create_string_buffer(2)

    def allow_stopping(program: ctypes.c_void_p) -> None:
        """It stops once the callback gives 1. `strlen` does so for one character, and needs no interpreter lock."""
        if hasattr(rtc.library, "nvrtcSetFlowCallback"):  # since CUDA 12.8
            rtc.call("SetFlowCallback", program, ctypes.CDLL(None).strlen, cancelled)

    work = functools.partial(rtc.compile, text, name, options, output, allow_stopping)
    return interrupts.run(work, stop=lambda: setattr(cancelled, "value", b"1"))

"""hiprtc, AMD's compiler as a library, through ctypes."""

from __future__ import annotations

import ctypes
import functools
import glob
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from pantile.backends.codegen import interrupts
from pantile.backends.codegen.rtc import Rtc

_PACKAGE_FOLDERS = ("torch/lib", "_rocm_sdk_core/lib")
_NO_HEADERS = ("--hiprtc-no-builtin-header", "-nogpuinc")  # hiprtc passes the second only beside its own header
_ELSEWHERE = """
import sys
_, root, path, name, *options = sys.argv
sys.path.insert(0, root)
from pantile.backends.hip.hiprtc import run
image, log = run(path, sys.stdin.buffer.read().decode(), name, options)
sys.stdout.buffer.write(image), sys.stderr.write(log)
"""


def installations() -> list[str]:
    """Folders where ROCm may be installed."""
    named = (os.environ.get(name) for name in ("ROCM_PATH", "ROCM_HOME"))
    return [*filter(None, named), sys.prefix, "/opt/rocm"]


def _folders() -> Iterator[str]:
    for package in _PACKAGE_FOLDERS:
        yield from (os.path.join(root, package) for root in sys.path if os.path.isabs(root))
    yield from filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    yield from (os.path.join(root, "lib") for root in installations())
    yield from ("/usr/lib/x86_64-linux-gnu", "/usr/lib64")


def find(library: str, folder: str | None = None) -> str | None:
    """One of ROCm's libraries. PyTorch's own copy comes first, since a process must not hold two runtimes."""
    for each in [folder] if folder else _folders():
        for path in sorted(glob.glob(os.path.join(glob.escape(each), f"{library}.so*"))):
            if os.path.isfile(path):
                return os.path.realpath(path)
    return None


@functools.cache
def release(path: str) -> tuple[int, int]:
    """The library's ROCm release, or (0, 0). hiprtc does not say, so where its name does not, the runtime is asked."""
    if named := re.search(r"\.so\.(\d+)\.(\d+)", os.path.basename(path)):
        return int(named[1]), int(named[2])
    runtime, number = find("libamdhip64", os.path.dirname(path)), ctypes.c_int()
    try:
        if runtime is None or ctypes.CDLL(runtime).hipRuntimeGetVersion(ctypes.byref(number)):
            return 0, 0
    except (OSError, AttributeError):
        return 0, 0
    return number.value // 10_000_000, number.value // 100_000 % 100


@functools.cache
def _load(path: str) -> Rtc:
    return Rtc("hiprtc", path)


def run(path: str, text: str, name: str, options: Sequence[str]) -> tuple[bytes, str]:
    """Compiles `text`, and gives the code object and the log."""
    if not interrupts.lingering():
        return interrupts.run(lambda: _load(path).compile(text, name, [*options, *_NO_HEADERS], "Code"))
    # hiprtc cannot be stopped, and holds a lock until it has finished. A new process has a lock of its own.
    command = [sys.executable, "-P", "-c", _ELSEWHERE, str(Path(__file__).parents[3]), path, name, *options]
    return interrupts.run_program(command, name, text)

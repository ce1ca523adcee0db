"""NVRTC, NVIDIA's compiler as a library, through ctypes."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence

from pantile.codegen.artifacts import ToolchainError

# CUDA 12 comes first because its machine code loads on the drivers of both versions.
_PACKAGE_FOLDERS = ("nvidia/cuda_nvrtc/lib", "nvidia/cu13/lib", "torch/lib")
_LIBRARY = re.compile(r"libnvrtc(-\w{8})?\.so\.1[2-9]")


def toolkits() -> list[str]:
    """Folders where a CUDA toolkit may be installed."""
    named = (os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH"))
    return [*filter(None, named), sys.prefix, "/usr/local/cuda", "/opt/cuda"]


def _folders() -> Iterator[str]:
    for package in _PACKAGE_FOLDERS:
        yield from (os.path.join(root, package) for root in sys.path if os.path.isabs(root))
    yield from filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    yield from (os.path.join(root, name) for root in toolkits() for name in ("lib64", "lib"))
    yield from ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64")


def _names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


@functools.cache
def path() -> str:
    """Where the library is: `PANTILE_NVRTC`, or else in NVIDIA's wheels, beside PyTorch, or in a toolkit."""
    if chosen := os.environ.get("PANTILE_NVRTC"):
        if not os.path.isfile(chosen):
            raise ToolchainError(f"PANTILE_NVRTC must be the path of libnvrtc, but {chosen!r} is not a file")
        return os.path.realpath(chosen)
    for folder in _folders():
        for name in _names(folder):
            if _LIBRARY.fullmatch(name) and os.path.isfile(found := os.path.join(folder, name)):
                return os.path.realpath(found)
    raise ToolchainError(
        "compiling for an NVIDIA GPU needs NVRTC from CUDA 12 or later, which was not found. Install it with "
        "`pip install 'pantile[cuda]'`, or set PANTILE_NVRTC to the path of libnvrtc.so"
    )


@functools.cache
def _library() -> ctypes.CDLL:
    folder = os.path.dirname(path())
    try:
        # NVRTC opens its builtins by name, which only finds them in a wheel if they are loaded already.
        for name in _names(folder):
            if name.startswith("libnvrtc-builtins.so."):
                ctypes.CDLL(os.path.join(folder, name))
        library = ctypes.CDLL(path())
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise ToolchainError(f"{path()} cannot be loaded as NVRTC: {error}") from error
    return library


def _check(status: int, detail: str = "") -> None:
    if status:
        raise ToolchainError(f"NVRTC failed with {_library().nvrtcGetErrorString(status).decode()}{detail}")


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _check(_library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor)))
    return major.value, minor.value


@functools.cache
def capabilities() -> tuple[int, ...]:
    """The compute capabilities that this release knows."""
    count = ctypes.c_int()
    _check(_library().nvrtcGetNumSupportedArchs(ctypes.byref(count)))
    known = (ctypes.c_int * count.value)()
    _check(_library().nvrtcGetSupportedArchs(known))
    return tuple(known)


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _check(getattr(_library(), f"nvrtcGet{kind}Size")(program, ctypes.byref(size)))
    room = ctypes.create_string_buffer(size.value)
    _check(getattr(_library(), f"nvrtcGet{kind}")(program, room))
    return room.raw


def run(text: str, name: str, options: Sequence[str], output: str) -> tuple[bytes, str]:
    """Compiles `text`, and gives the `output` ("CUBIN" or "PTX") and the log."""
    library, program = _library(), ctypes.c_void_p()
    _check(library.nvrtcCreateProgram(ctypes.byref(program), text.encode(), name.encode(), 0, None, None))
    try:
        encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        status = library.nvrtcCompileProgram(program, len(options), encoded)
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        _check(status, f" on {name}:\n{log}")
        return _output(program, output), log
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))

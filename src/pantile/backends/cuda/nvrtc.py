"""NVRTC, NVIDIA's compiler as a library, through ctypes. `path` is always that of a libnvrtc."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Sequence

from pantile.backends.codegen.artifacts import ToolchainError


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
def _load(path: str) -> ctypes.CDLL:
    folder = os.path.dirname(path)
    try:
        # NVRTC opens its builtins by name, which only finds them in a wheel if they are loaded already.
        for name in names(folder):
            if name.startswith("libnvrtc-builtins.so."):
                ctypes.CDLL(os.path.join(folder, name))
        library = ctypes.CDLL(path)
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise ToolchainError(f"{path} cannot be loaded as NVRTC: {error}") from error
    return library


def _check(library: ctypes.CDLL, status: int, detail: str = "") -> None:
    if status:
        raise ToolchainError(f"NVRTC failed with {library.nvrtcGetErrorString(status).decode()}{detail}")


def version(path: str) -> tuple[int, int]:
    library, major, minor = _load(path), ctypes.c_int(), ctypes.c_int()
    _check(library, library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor)))
    return major.value, minor.value


@functools.cache
def capabilities(path: str) -> tuple[int, ...]:
    """The compute capabilities that this release knows."""
    library, count = _load(path), ctypes.c_int()
    _check(library, library.nvrtcGetNumSupportedArchs(ctypes.byref(count)))
    known = (ctypes.c_int * count.value)()
    _check(library, library.nvrtcGetSupportedArchs(known))
    return tuple(known)


def _output(library: ctypes.CDLL, program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _check(library, getattr(library, f"nvrtcGet{kind}Size")(program, ctypes.byref(size)))
    room = ctypes.create_string_buffer(size.value)
    _check(library, getattr(library, f"nvrtcGet{kind}")(program, room))
    return room.raw


def run(path: str, text: str, name: str, options: Sequence[str], output: str) -> tuple[bytes, str]:
    """Compiles `text`, and gives the `output` ("CUBIN" or "PTX") and the log."""
    from pantile.backends.codegen import interrupts

    library, program, cancelled = _load(path), ctypes.c_void_p(), ctypes.create_string_buffer(2)

    def compile_() -> tuple[bytes, str]:
        _check(library, library.nvrtcCreateProgram(ctypes.byref(program), text.encode(), name.encode(), 0, None, None))
        try:
            if hasattr(library, "nvrtcSetFlowCallback"):  # since CUDA 12.8
                # It stops once the callback gives 1. `strlen` does so for one character, and needs no interpreter lock.
                _check(library, library.nvrtcSetFlowCallback(program, ctypes.CDLL(None).strlen, cancelled))
            encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
            status = library.nvrtcCompileProgram(program, len(options), encoded)
            log = _output(library, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            _check(library, status, f" on {name}:\n{log}")
            return _output(library, program, output), log
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))

    return interrupts.run(compile_, stop=lambda: setattr(cancelled, "value", b"1"))

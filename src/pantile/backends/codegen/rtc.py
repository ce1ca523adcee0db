"""NVRTC and hiprtc, the vendors' compilers as libraries, whose interfaces differ only in their prefix."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from pantile.backends.codegen.artifacts import ToolchainError


class Rtc:
    """`name` is "NVRTC" or "hiprtc". The libraries in `needs` are loaded first."""

    def __init__(self, name: str, path: str, needs: Sequence[str] = ()) -> None:
        self.name = name
        try:
            *_, self.library = map(ctypes.CDLL, [*needs, path])
            self._function("GetErrorString").restype = ctypes.c_char_p
        except (OSError, AttributeError) as error:
            raise ToolchainError(f"{path} cannot be loaded as {name}: {error}") from error

    def _function(self, name: str) -> Any:
        return getattr(self.library, self.name.lower() + name)

    def _check(self, status: int, detail: str = "") -> None:
        if status:
            raise ToolchainError(f"{self.name} failed with {self._function('GetErrorString')(status).decode()}{detail}")

    def call(self, name: str, *arguments: Any) -> None:
        self._check(self._function(name)(*arguments))

    def _output(self, program: ctypes.c_void_p, kind: str) -> bytes:
        size = ctypes.c_size_t()
        self.call(f"Get{kind}Size", program, ctypes.byref(size))
        room = ctypes.create_string_buffer(size.value + 1)
        if size.value:
            self.call(f"Get{kind}", program, room)
        return room.raw[:-1]

    def compile(
        self, text: str, name: str, options: Sequence[str], output: str, setup: Callable[[Any], None] | None = None
    ) -> tuple[bytes, str]:
        """The `output`, as the library's getters name it, and the log. `setup` is given the program first."""
        program, encoded = ctypes.c_void_p(), (ctypes.c_char_p * len(options))(*map(str.encode, options))
        self.call("CreateProgram", ctypes.byref(program), text.encode(), name.encode(), 0, None, None)
        try:
            if setup is not None:
                setup(program)
            status = self._function("CompileProgram")(program, len(options), encoded)
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            self._check(status, f" on {name}:\n{log}")
            return self._output(program, output), log
        finally:
            self._function("DestroyProgram")(ctypes.byref(program))

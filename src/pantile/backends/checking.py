"""The flag that a GPU sets when a `pt.check` fails. It lies in pinned host memory, so reading it waits for nothing."""

from __future__ import annotations

import ctypes
import threading

from pantile.backends.device import Device
from pantile.ir.core import Op
from pantile.ir.errors import CheckError
from pantile.ir.program import Program

_WORD = ctypes.c_uint32


class Flag:
    """One GPU's. `word[0]` is 0, or the code of a check that has failed since the last was raised."""

    __slots__ = ("_address", "_checks", "_device", "_lock", "word")

    def __init__(self, device: Device) -> None:
        self._device, self._address, self._lock = device, 0, threading.Lock()
        self._checks: dict[int, Op] = {}
        self.word = memoryview(bytearray(ctypes.sizeof(_WORD))).cast("I")  # until a kernel needs pinned memory

    def parameters(self, program: Program) -> dict[str, int]:
        """What a launch of the program must be given, beside its own scalars."""
        from pantile.compiler.instrument import checking  # which `import pantile` must not load

        checks = checking.reported(program)
        if not checks:
            return {}
        with self._lock:
            self._checks |= checks
            if not self._address:
                here, self._address = self._device.allocate_mapped(ctypes.sizeof(_WORD))
                word = memoryview(_WORD.from_address(here)).cast("B").cast("I")
                word[0] = 0
                self.word = word
        return {checking.FLAG: self._address}

    def report(self) -> None:
        """Raises the failure, if there is one, and forgets it."""
        with self._lock:
            if not (code := self.word[0]):
                return
            self.word[0] = 0
        op = self._checks[code]
        raise CheckError(f"{op.attrs['message']} (found by an earlier call on {self._device})", op.location)


_FLAGS: dict[Device, Flag] = {}


def flag_of(device: Device) -> Flag:
    return _FLAGS.setdefault(device, Flag(device))


def raise_failed_checks() -> None:
    """Raises `CheckError` if a kernel that has run on a GPU failed a `pt.check`, which is then forgotten.

    Every call of a kernel or an operator does this first, so it is needed only between replays of a CUDA graph, or
    after a last call. It does not wait for the GPU.
    """
    for flag in list(_FLAGS.values()):
        if flag.word[0]:
            flag.report()

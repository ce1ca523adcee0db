"""Launches a kernel that prints: it gets a log, and the launch waits for it and prints what it wrote."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from pantile.backends.device import DeviceError, Function, Launcher, Strided
from pantile.compiler.instrument import printing
from pantile.ir.dtypes import int64, uint32
from pantile.ir.messages import Message, say
from pantile.ir.program import ALIGNMENT
from pantile.runtime.array import empty

if TYPE_CHECKING:
    from pantile.runtime.cache import Entry


class Readable(Protocol):
    """What printing needs of a GPU."""

    def allocate(self, count: int) -> int:
        """The address of `count` bytes that are never freed."""

    def zero(self, stream: int, address: int, count: int) -> None: ...

    def read(self, stream: int, address: int, count: int) -> bytes:
        """Waits for the stream, and gives the bytes."""

    def is_capturing(self, stream: int) -> bool: ...


class _Log:
    """One GPU's: the count, and after it the records. One launch at a time has it."""

    def __init__(self) -> None:
        self.lock, self.address = threading.Lock(), 0


_LOGS: dict[Readable, _Log] = {}


class Printing(Function):
    def __init__(self, device: Readable, function: Function, entry: Entry) -> None:
        self.device, self.function, self.name = device, function, entry.name
        self.messages = [Message.from_data(each) for each in entry.extra["messages"]]

    def prepare(
        self,
        tensors: Mapping[str, Strided],
        sizes: Mapping[str, int],
        scalars: Mapping[str, float],
        varying: Sequence[str] = (),
    ) -> Launcher:
        device, log = self.device, _LOGS.setdefault(self.device, _Log())
        added: dict[str, Any] = {printing.COUNT: empty([1], int64), printing.LOG: empty([printing.WORDS], uint32)}
        launch = self.function.prepare({**added, **tensors}, sizes, scalars, varying)

        def run(stream: int, /, *values: float) -> None:
            if device.is_capturing(stream):
                raise DeviceError(f"{self.name} calls pt.print, which waits for the GPU, so no graph can capture it")
            with log.lock:
                log.address = log.address or device.allocate(ALIGNMENT + 4 * printing.WORDS)
                device.zero(stream, log.address, 8)
                launch(stream, log.address, log.address + ALIGNMENT, *values)
                count = int.from_bytes(device.read(stream, log.address, 8), "little")
                data = device.read(stream, log.address + ALIGNMENT, 4 * min(count, printing.WORDS)) if count else b""
            say(printing.read(self.name, self.messages, np.frombuffer(data, np.uint32), count))

        return run

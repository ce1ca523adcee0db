"""Launches a kernel that prints: it gets a log, and the launch waits for it and prints what it wrote."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pantile.backends.device import Device, DeviceError
from pantile.backends.protocol import Function, Launcher, Strided
from pantile.compiler.instrument import printing
from pantile.ir.messages import Message, say
from pantile.ir.program import ALIGNMENT

if TYPE_CHECKING:
    from pantile.backends.codegen.artifacts import MachineCode
    from pantile.backends.driver import DriverDevice


class _Vector(NamedTuple):
    shape: tuple[int]
    strides: tuple[int] = (1,)


class _Log:
    """One GPU's: the count, and after it the records. One launch at a time has it."""

    def __init__(self) -> None:
        self.lock, self.address = threading.Lock(), 0


_LOGS: dict[Device, _Log] = {}


class Printing(Function):
    def __init__(self, device: DriverDevice[Any], function: Function, code: MachineCode) -> None:
        self.device, self.function, self.name = device, function, code.name
        self.messages = [Message.from_data(each) for each in code.messages]

    def prepare(
        self,
        tensors: Mapping[str, Strided],
        sizes: Mapping[str, int],
        scalars: Mapping[str, float],
        varying: Sequence[str] = (),
    ) -> Launcher:
        device, log = self.device, _LOGS.setdefault(self.device, _Log())
        added = {printing.COUNT: _Vector((1,)), printing.LOG: _Vector((printing.WORDS,))}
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

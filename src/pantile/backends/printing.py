"""Launches a kernel that prints: it gets a log, and the launch waits for it and prints what it wrote."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pantile.backends.codegen.artifacts import MachineCode
from pantile.backends.device import DeviceError
from pantile.backends.protocol import Function, Launcher, Scalars, Sizes, Tensors
from pantile.compiler.instrument import printing
from pantile.ir.messages import Message, say
from pantile.ir.program import ALIGNMENT

if TYPE_CHECKING:
    from pantile.backends.driver import DriverDevice


class _Vector(NamedTuple):
    shape: tuple[int]
    strides: tuple[int] = (1,)


@functools.cache
def _log_of(device: DriverDevice[Any]) -> tuple[int, threading.Lock]:
    """The address of a GPU's log, which is the count and then the records, and the lock that gives it to one launch."""
    return device.allocate(ALIGNMENT + 4 * printing.WORDS), threading.Lock()


class Printing(Function):
    def __init__(self, device: DriverDevice[Any], function: Function, code: MachineCode) -> None:
        self.device, self.function, self.name = device, function, code.name
        self.messages = [Message.from_data(each) for each in code.messages]

    def prepare(self, tensors: Tensors, sizes: Sizes, scalars: Scalars, varying: Sequence[str] = ()) -> Launcher:
        device = self.device
        added = {printing.COUNT: _Vector((1,)), printing.LOG: _Vector((printing.WORDS,))}
        launch = self.function.prepare({**added, **tensors}, sizes, scalars, varying)

        def run(stream: int, /, *values: float) -> None:
            if device.is_capturing(stream):
                raise DeviceError(f"{self.name} calls pt.print, which waits for the GPU, so no graph can capture it")
            log, lock = _log_of(device)
            with lock:
                device.zero(stream, log, 8)
                launch(stream, log, log + ALIGNMENT, *values)
                count = int.from_bytes(device.read(stream, log, 8), "little")
                data = device.read(stream, log + ALIGNMENT, 4 * min(count, printing.WORDS)) if count else b""
            say(printing.read(self.name, self.messages, np.frombuffer(data, np.uint32), count))

        return run

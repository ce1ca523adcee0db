"""HIP devices, and the kernels loaded on them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from ctypes import byref, c_int, c_void_p

from pantile.backends.device import Device, DeviceError
from pantile.backends.driver import DriverDevice, DriverFunction, detect
from pantile.backends.hip import driver as hip
from pantile.backends.parameters import Parameters
from pantile.backends.protocol import Launcher
from pantile.targets import RELATIVES, TARGETS, Target

_MOST_THREADS = 2**32 - 1  # of one launch


def devices() -> Sequence[Device]:
    return detect(hip.load, HipDevice)


class HipDevice(DriverDevice[hip.Driver]):
    def __init__(self, driver: hip.Driver, index: int) -> None:
        super().__init__(driver, index, HipFunction)
        facts = hip.Properties()
        driver.call("hipGetDevicePropertiesR0600", byref(facts), index)
        self.name, self.memory_bytes = facts.name.decode(), facts.totalGlobalMem
        self.architecture = facts.gcnArchName.decode().partition(":")[0]  # code is built for any setting that follows
        self.multiprocessors = facts.multiProcessorCount

    def own_target(self) -> Target | None:
        return (TARGETS | RELATIVES).get(self.architecture)

    def current(self) -> AbstractContextManager[None]:
        return self.driver.on(self.index)


class HipFunction(DriverFunction):
    """Shared memory is a static array, so no call names its size."""

    def _launcher(
        self, blocks: int, laid: Parameters, fixed: Sequence[object], described: Sequence[object]
    ) -> Launcher:
        driver, index, threads = self.device.driver, self.device.index, int(self.code.launch.threads)
        if blocks > (most := _MOST_THREADS // threads):
            raise DeviceError(
                f"{self.code.name} has {blocks} programs, and a launch takes {most} blocks of {threads} threads: "
                "use larger tiles, or Schedule(persistent=True)"
            )
        buffer, first, start = laid.allocate(fixed)
        current, on_stream = c_int(), c_void_p()
        arguments = self.handle, blocks, 1, 1, threads, 1, 1, 0, on_stream, c_void_p(start), None
        queue = functools.partial(driver.library.hipModuleLaunchKernel, *arguments)
        read_current = functools.partial(driver.quick.hipGetDevice, byref(current))
        lock = threading.Lock()  # held until the runtime has copied the parameters

        def run(stream: int, /, *values: float) -> None:
            with lock:
                laid.pack(buffer, first, *values)
                on_stream.value = stream
                read_current()
                if current.value == index:
                    status = queue()
                else:
                    with driver.on(index):
                        status = queue()
            if status:
                raise self._failure(status, blocks)

        return run

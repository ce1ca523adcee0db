"""HIP devices, and the kernels loaded on them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p, create_string_buffer
from typing import TYPE_CHECKING

from pantile.backends.device import Device, DeviceError, Function, Launcher, Strided, count_programs, with_log
from pantile.backends.hip import driver as hip
from pantile.backends.parameters import Parameters
from pantile.targets import RELATIVES, TARGETS, Target

if TYPE_CHECKING:
    from pantile.runtime.cache import Entry

_MOST_THREADS = 2**32 - 1  # of one launch
_DETECTING = threading.Lock()


def devices() -> tuple[HipDevice, ...]:
    """The visible devices, numbered as PyTorch numbers them."""
    with _DETECTING:
        return _detect(hip.load())


@functools.cache
def _detect(driver: hip.Driver) -> tuple[HipDevice, ...]:
    count = c_int()
    driver.call("hipGetDeviceCount", byref(count))
    return tuple(HipDevice(driver, index) for index in range(count.value))


class HipDevice(Device):
    def __init__(self, driver: hip.Driver, index: int) -> None:
        self.driver, self.index, facts = driver, index, hip.Properties()
        driver.call("hipGetDevicePropertiesR0600", byref(facts), index)
        self.name, self.memory_bytes = facts.name.decode(), facts.totalGlobalMem
        self.architecture = facts.gcnArchName.decode().partition(":")[0]  # code is built for any setting that follows
        self.multiprocessors, self.cache_bytes = facts.multiProcessorCount, facts.l2CacheSize
        self._functions: dict[object, HipFunction] = {}
        self._loading = threading.Lock()

    def own_target(self) -> Target | None:
        return (TARGETS | RELATIVES).get(self.architecture)

    def load(self, entry: Entry) -> Function:
        # Nothing is ever unloaded: a captured graph may run a kernel long after its last Python reference has gone.
        identity = entry.binary.image, entry.source, entry.launch, entry.grid
        with self._loading:
            if identity not in self._functions:
                with self.driver.beside_capture(), self.driver.on(self.index):
                    self._functions[identity] = HipFunction(self, entry)
        return with_log(self, self._functions[identity], entry)

    def zero(self, stream: int, address: int, count: int) -> None:
        if count:
            with self.driver.on(self.index):
                self.driver.call("hipMemsetAsync", c_void_p(address), 0, c_size_t(count), c_void_p(stream))

    def copy(self, stream: int, to: int, source: int, count: int) -> None:
        with self.driver.on(self.index):
            self.driver.call("hipMemcpyDtoDAsync", c_void_p(to), c_void_p(source), c_size_t(count), c_void_p(stream))

    def allocate(self, count: int) -> int:
        address = c_void_p()
        with self.driver.beside_capture(), self.driver.on(self.index):
            self.driver.call("hipMalloc", byref(address), c_size_t(count))
        return address.value or 0

    def allocate_mapped(self, count: int) -> tuple[int, int]:
        here, there, flags = c_void_p(), c_void_p(), hip.HOST_MALLOC_MAPPED | hip.HOST_MALLOC_COHERENT
        with self.driver.beside_capture(), self.driver.on(self.index):
            self.driver.call("hipHostMalloc", byref(here), c_size_t(count), flags)
            self.driver.call("hipHostGetDevicePointer", byref(there), here, 0)
        return here.value or 0, there.value or 0

    def read(self, stream: int, address: int, count: int) -> bytes:
        data = create_string_buffer(count)
        with self.driver.on(self.index):
            self.driver.call("hipMemcpyDtoHAsync", data, c_void_p(address), c_size_t(count), c_void_p(stream))
            self.driver.call("hipStreamSynchronize", c_void_p(stream))
        return data.raw

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        with self.driver.on(self.index):
            self.driver.call("hipStreamIsCapturing", c_void_p(stream), byref(status))
        return status.value != hip.CAPTURE_STATUS_NONE


class HipFunction(Function):
    """Made with its device current. Shared memory is a static array, so no call names its size."""

    def __init__(self, device: HipDevice, entry: Entry) -> None:
        self.device, self.entry, self.handle = device, entry, c_void_p()
        call = functools.partial(device.driver.call, doing=f"loading {entry.name} for {entry.target} on {device}")
        module, count = c_void_p(), c_int()
        call("hipModuleLoadData", byref(module), entry.binary.image)
        call("hipModuleGetFunction", byref(self.handle), module, entry.source.entry.encode())
        self.resident: int | None = None  # blocks that run at once, when the kernel is persistent
        if entry.launch.persistent:
            needs = int(entry.launch.threads), c_size_t(0)
            call("hipModuleOccupancyMaxActiveBlocksPerMultiprocessor", byref(count), self.handle, *needs)
            self.resident = count.value * device.multiprocessors
        if self.resident == 0:
            raise DeviceError(f"{entry.name} does not fit on {device}: it needs {entry.binary.resources}")

    def prepare(
        self,
        tensors: Mapping[str, Strided],
        sizes: Mapping[str, int],
        scalars: Mapping[str, float],
        varying: Sequence[str] = (),
    ) -> Launcher:
        entry, driver, index = self.entry, self.device.driver, self.device.index
        blocks, threads = count_programs(entry, sizes), int(entry.launch.threads)
        if self.resident is not None:
            blocks = min(blocks, self.resident)
        if blocks == 0:
            return lambda stream, *values: None
        if blocks > (most := _MOST_THREADS // threads):
            raise DeviceError(
                f"{entry.name} has {blocks} programs, and a launch takes {most} blocks of {threads} threads: "
                "use larger tiles, or Schedule(persistent=True)"
            )
        laid = Parameters(entry.source.parameters, tensors, sizes, scalars, varying)
        current, on_stream = c_int(), c_void_p()
        arguments = self.handle, blocks, 1, 1, threads, 1, 1, 0, on_stream, laid.pointers, None
        queue = functools.partial(driver.library.hipModuleLaunchKernel, *arguments)
        read_current = functools.partial(driver.quick.hipGetDevice, byref(current))
        lock = threading.Lock()  # held until the runtime has copied the parameters

        def run(stream: int, /, *values: float) -> None:
            with lock:
                laid.pack(laid.buffer, 0, *values)
                on_stream.value = stream
                read_current()
                if current.value == index:
                    status = queue()
                else:
                    with driver.on(index):
                        status = queue()
            if status:
                raise driver.error(status, f"launching {entry.name} ({blocks} blocks of {threads} threads)")

        return run

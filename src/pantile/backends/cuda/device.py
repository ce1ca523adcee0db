"""CUDA devices, and the kernels loaded on them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p, create_string_buffer
from typing import TYPE_CHECKING

from pantile.backends.cuda import driver as cuda
from pantile.backends.cuda.launch import make_launcher
from pantile.backends.device import Device, DeviceError, Function, Launcher, Strided, count_programs, with_log
from pantile.targets import Target, nvidia

if TYPE_CHECKING:
    from pantile.runtime.cache import Entry

_DETECTING = threading.Lock()


def devices() -> tuple[CudaDevice, ...]:
    """The visible devices, numbered as PyTorch and JAX number them."""
    with _DETECTING:
        return _detect(cuda.load())


@functools.cache
def _detect(driver: cuda.Driver) -> tuple[CudaDevice, ...]:
    count = c_int()
    driver.call("cuDeviceGetCount", byref(count))
    return tuple(CudaDevice(driver, index) for index in range(count.value))


class CudaDevice(Device):
    def __init__(self, driver: cuda.Driver, index: int) -> None:
        self.driver, self.index, self.handle = driver, index, c_int()
        name, memory = create_string_buffer(256), c_size_t()
        driver.call("cuDeviceGet", byref(self.handle), index)
        driver.call("cuDeviceGetName", name, len(name), self.handle)
        driver.call("cuDeviceTotalMem_v2", byref(memory), self.handle)
        self.name, self.memory_bytes = name.value.decode(), memory.value
        major = self._attribute(cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        self.architecture = f"sm_{major}{self._attribute(cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)}"
        self.multiprocessors = self._attribute(cuda.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        self.cache_bytes = self._attribute(cuda.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
        self._functions: dict[object, CudaFunction] = {}
        self._loading = threading.Lock()

    def _attribute(self, name: int) -> int:
        value = c_int()
        self.driver.call("cuDeviceGetAttribute", byref(value), name, self.handle)
        return value.value

    def own_target(self) -> Target | None:
        room = self._attribute(cuda.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        return nvidia.nearest(nvidia.capability(self.architecture), room)

    @functools.cached_property
    def context(self) -> c_void_p:
        """The primary context, which frameworks share. It is made on first use, since it takes device memory."""
        context = c_void_p()
        self.driver.call("cuDevicePrimaryCtxRetain", byref(context), self.handle, doing=f"starting {self}")
        return context

    def load(self, entry: Entry) -> Function:
        # Nothing is ever unloaded: a captured graph may run a kernel long after its last Python reference has gone.
        identity = entry.binary.image, entry.source, entry.launch, entry.grid
        with self._loading:
            if identity not in self._functions:
                with self.driver.beside_capture(), self.driver.inside(self.context):
                    self._functions[identity] = CudaFunction(self, entry)
        return with_log(self, self._functions[identity], entry)

    def zero(self, stream: int, address: int, count: int) -> None:
        if not count:
            return
        driver, current = self.driver, c_void_p()
        arguments = c_uint64(address), 0, c_size_t(count), c_void_p(stream)
        driver.quick.cuCtxGetCurrent(byref(current))
        if current.value == self.context.value:
            driver.call("cuMemsetD8Async", *arguments)
        else:
            with driver.inside(self.context):
                driver.call("cuMemsetD8Async", *arguments)

    def copy(self, stream: int, to: int, source: int, count: int) -> None:
        with self.driver.inside(self.context):
            self.driver.call("cuMemcpyDtoDAsync_v2", c_uint64(to), c_uint64(source), c_size_t(count), c_void_p(stream))

    def allocate(self, count: int) -> int:
        address = c_uint64()
        with self.driver.beside_capture(), self.driver.inside(self.context):
            self.driver.call("cuMemAlloc_v2", byref(address), c_size_t(count))
        return address.value

    def allocate_mapped(self, count: int) -> tuple[int, int]:
        here, there = c_void_p(), c_uint64()
        with self.driver.beside_capture(), self.driver.inside(self.context):
            self.driver.call("cuMemHostAlloc", byref(here), c_size_t(count), cuda.CU_MEMHOSTALLOC_DEVICEMAP)
            self.driver.call("cuMemHostGetDevicePointer_v2", byref(there), here, 0)
        return here.value or 0, there.value

    def read(self, stream: int, address: int, count: int) -> bytes:
        data = create_string_buffer(count)
        with self.driver.inside(self.context):
            self.driver.call("cuMemcpyDtoHAsync_v2", data, c_uint64(address), c_size_t(count), c_void_p(stream))
            self.driver.call("cuStreamSynchronize", c_void_p(stream))
        return data.raw

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        with self.driver.inside(self.context):
            self.driver.call("cuStreamIsCapturing", c_void_p(stream), byref(status))
        return status.value != cuda.CU_STREAM_CAPTURE_STATUS_NONE


class CudaFunction(Function):
    """Made with the device's context current."""

    def __init__(self, device: CudaDevice, entry: Entry) -> None:
        self.device, self.entry, self.handle = device, entry, c_void_p()
        call = functools.partial(device.driver.call, doing=f"loading {entry.name} for {entry.target} on {device}")
        launch, module, count = entry.launch, c_void_p(), c_int()
        call("cuModuleLoadData", byref(module), entry.binary.image)
        call("cuModuleGetFunction", byref(self.handle), module, entry.source.entry.encode())
        if launch.shared_bytes:
            limit = cuda.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", self.handle, limit, int(launch.shared_bytes))
        self.resident: int | None = None  # blocks that run at once, when the kernel is persistent
        if launch.persistent and launch.cluster > 1:
            shape = {cuda.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: (launch.cluster, 1, 1)}
            config = cuda.configure(device.multiprocessors * launch.cluster, launch.threads, launch.shared_bytes, shape)
            call("cuOccupancyMaxActiveClusters", byref(count), self.handle, byref(config))
            self.resident = count.value * launch.cluster
        elif launch.persistent:
            needs = int(launch.threads), c_size_t(launch.shared_bytes)
            call("cuOccupancyMaxActiveBlocksPerMultiprocessor", byref(count), self.handle, *needs)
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
        blocks = count_programs(self.entry, sizes)
        if self.resident is not None:
            blocks = min(blocks, self.resident)
        if blocks == 0:
            return lambda stream, *values: None
        where = self.device.driver, self.device.architecture, self.device.context
        return make_launcher(*where, self.handle, self.entry, blocks, tensors, sizes, scalars, varying)

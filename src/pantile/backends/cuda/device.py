"""CUDA devices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from ctypes import byref, c_int, c_size_t, c_void_p, create_string_buffer

from pantile.backends.cuda import driver as cuda
from pantile.backends.cuda.launch import CudaFunction
from pantile.backends.device import Device
from pantile.backends.driver import DriverDevice, detect
from pantile.targets import Target, nvidia


def devices() -> Sequence[Device]:
    return detect(cuda.load, CudaDevice)


class CudaDevice(DriverDevice[cuda.Driver]):
    def __init__(self, driver: cuda.Driver, index: int) -> None:
        super().__init__(driver, index, CudaFunction)
        self.handle = c_int()
        name, memory = create_string_buffer(256), c_size_t()
        driver.call("cuDeviceGet", byref(self.handle), index)
        driver.call("cuDeviceGetName", name, len(name), self.handle)
        driver.call("cuDeviceTotalMem_v2", byref(memory), self.handle)
        self.name, self.memory_bytes = name.value.decode(), memory.value
        major = self._attribute(cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        self.architecture = f"sm_{major}{self._attribute(cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)}"
        self.multiprocessors = self._attribute(cuda.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)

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

    def current(self) -> AbstractContextManager[None]:
        return self.driver.inside(self.context)

    def zero(self, stream: int, address: int, count: int) -> None:
        """Warm calls make this one, so it pushes no context that is current already."""
        current = c_void_p()
        self.driver.quick.cuCtxGetCurrent(byref(current))
        if count and current.value == self.context.value:
            self.driver.call("cuMemsetD8Async", c_void_p(address), 0, c_size_t(count), c_void_p(stream))
        else:
            super().zero(stream, address, count)

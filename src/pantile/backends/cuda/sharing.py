"""Device memory that other processes on this host can map."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64
from typing import NamedTuple

from pantile.backends.cuda import driver as cuda
from pantile.backends.cuda.device import CudaDevice
from pantile.backends.device import DeviceError


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * cuda.CU_IPC_HANDLE_SIZE),)


class Offer(NamedTuple):
    """What another process needs to map an allocation."""

    bus: bytes  # the GPU's place, which is the same in every process
    handle: bytes


def allocate(device: CudaDevice, size: int) -> tuple[int, Offer]:
    """The address of `size` new bytes, which are zero by the time this returns."""
    address, handle, bus, call = c_uint64(), _Handle(), ctypes.create_string_buffer(64), device.driver.call
    with device.current():
        call("cuMemAlloc_v2", byref(address), c_size_t(size))
        device.zero(0, address.value, size)
        call("cuStreamSynchronize", None)
        call("cuIpcGetMemHandle", byref(handle), address)
    call("cuDeviceGetPCIBusId", bus, len(bus), device.handle)
    return address.value, Offer(bus.value, bytes(handle))


def attach(device: CudaDevice, offer: Offer) -> int:
    """Maps another process's allocation. Raises DeviceError unless this GPU's atomics work on it."""
    address, other, atomic, call = c_uint64(), c_int(), c_int(1), device.driver.call
    call("cuDeviceGetByPCIBusId", byref(other), offer.bus, doing=f"finding the GPU at {offer.bus.decode()}")
    if other.value != device.handle.value:
        native = cuda.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
        call("cuDeviceGetP2PAttribute", byref(atomic), native, device.handle, other)
    if not atomic.value:
        raise DeviceError(f"the link from {device} to the GPU at {offer.bus.decode()} carries no atomics")
    with device.current():
        handle = _Handle.from_buffer_copy(offer.handle)
        call("cuIpcOpenMemHandle_v2", byref(address), handle, cuda.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
    return address.value

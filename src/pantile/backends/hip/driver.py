"""The part of `hip_runtime_api.h` that is used, through ctypes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char, c_char_p, c_int, c_size_t

from pantile.backends.device import DeviceError
from pantile.backends.driver import Api, SharedLibrary
from pantile.backends.hip.hiprtc import find

CAPTURE_MODE_RELAXED = 2
CAPTURE_STATUS_NONE = 0
HOST_MALLOC_MAPPED = 0x2
HOST_MALLOC_COHERENT = 0x40000000


class Properties(ctypes.Structure):
    """`hipDeviceProp_tR0600`, whose layout is fixed from ROCm 6.0 on. A test holds the named fields to the header."""

    _fields_ = (
        ("name", c_char * 256),
        ("_identifiers", c_char * 32),
        ("totalGlobalMem", c_size_t),
        ("_limits", c_char * 92),
        ("multiProcessorCount", c_int),
        ("_textures", c_char * 224),
        ("l2CacheSize", c_int),
        ("_abilities", c_char * 540),
        ("gcnArchName", c_char * 256),
        ("_rest", c_char * 56),
    )


class Driver(SharedLibrary):
    api = Api(
        count_devices="hipGetDeviceCount",
        load_module="hipModuleLoadData",
        find_function="hipModuleGetFunction",
        count_resident="hipModuleOccupancyMaxActiveBlocksPerMultiprocessor",
        allocate="hipMalloc",
        pin="hipHostMalloc",
        map_pinned="hipHostGetDevicePointer",
        zero="hipMemsetAsync",
        copy="hipMemcpyDtoDAsync",
        read="hipMemcpyDtoHAsync",
        wait="hipStreamSynchronize",
        is_capturing="hipStreamIsCapturing",
        exchange_capture_mode="hipThreadExchangeStreamCaptureMode",
        relaxed_mode=CAPTURE_MODE_RELAXED,
        not_capturing=CAPTURE_STATUS_NONE,
        pin_flags=HOST_MALLOC_MAPPED | HOST_MALLOC_COHERENT,
    )

    def __init__(self, path: str | None) -> None:
        if path is None:
            raise DeviceError("AMD's HIP runtime was not found: install ROCm, or a ROCm build of PyTorch")
        super().__init__(path, "AMD's HIP runtime cannot be loaded")
        if not hasattr(self.library, "hipGetDevicePropertiesR0600"):
            raise DeviceError(f"{path} is too old: ROCm 6.0 or later is needed")
        self.library.hipGetErrorName.restype = self.library.hipGetErrorString.restype = c_char_p
        self.call("hipInit", 0)

    def error(self, status: int, doing: str) -> DeviceError:
        self.library.hipGetLastError()  # clears it, or PyTorch would blame its own next launch
        name, text = self.library.hipGetErrorName(status), self.library.hipGetErrorString(status)
        return DeviceError(f"{doing} failed with {name.decode()}: {text.decode()}")

    @contextmanager
    def on(self, index: int) -> Iterator[None]:
        """Makes the device current on this thread, and then restores the one that was."""
        before = c_int()
        self.call("hipGetDevice", byref(before))
        if before.value != index:
            self.call("hipSetDevice", index)
        try:
            yield
        finally:
            if before.value != index:
                self.library.hipSetDevice(before)


def _loaded() -> str | None:
    """The runtime that this process has already. A second one would not know the first's memory or streams."""
    try:
        with open("/proc/self/maps") as maps:
            return next((line[line.index("/") :].strip() for line in maps if "/libamdhip64" in line), None)
    except OSError:
        return None


@functools.cache
def load() -> Driver:
    return Driver(_loaded() or find("libamdhip64"))

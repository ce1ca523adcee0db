"""The part of `cuda.h` that is used, through ctypes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p

from pantile.backends.device import DeviceError
from pantile.backends.driver import Api, SharedLibrary

LIBRARY = "libcuda.so.1"

# Each constant is spelled as in cuda.h, which a test holds them to.
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14
CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
CU_MEMHOSTALLOC_DEVICEMAP = 2
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_STREAM_CAPTURE_STATUS_NONE = 0
CU_TENSOR_MAP_ALLOC_CLASS_SMALL = 1
CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0
CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1
CU_TENSOR_MAP_DATA_TYPE_UINT32 = 2
CU_TENSOR_MAP_DATA_TYPE_INT32 = 3
CU_TENSOR_MAP_DATA_TYPE_UINT64 = 4
CU_TENSOR_MAP_DATA_TYPE_FLOAT16 = 6
CU_TENSOR_MAP_DATA_TYPE_FLOAT32 = 7
CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 = 9
CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 = 11
CU_TENSOR_MAP_INTERLEAVE_NONE = 0
CU_TENSOR_MAP_SWIZZLE_NONE = 0
CU_TENSOR_MAP_SWIZZLE_32B = 1
CU_TENSOR_MAP_SWIZZLE_64B = 2
CU_TENSOR_MAP_SWIZZLE_128B = 3
CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2
CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0
CU_IPC_HANDLE_SIZE = 64
CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1
CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED = 3


class CUlaunchAttribute(ctypes.Structure):
    """`value` is a union, of which only members made of `int` are used."""

    _fields_ = (("id", c_int), ("pad", c_int), ("value", c_uint * 16))


class CUlaunchConfig(ctypes.Structure):
    _fields_ = (
        ("gridDimX", c_uint),
        ("gridDimY", c_uint),
        ("gridDimZ", c_uint),
        ("blockDimX", c_uint),
        ("blockDimY", c_uint),
        ("blockDimZ", c_uint),
        ("sharedMemBytes", c_uint),
        ("hStream", c_uint64),
        ("attrs", ctypes.POINTER(CUlaunchAttribute)),
        ("numAttrs", c_uint),
    )


def configure(
    blocks: int, threads: int, shared_bytes: int, attributes: Mapping[int, tuple[int, ...]]
) -> CUlaunchConfig:
    """A one-dimensional launch on the default stream."""
    listed = (CUlaunchAttribute * len(attributes))(*(CUlaunchAttribute(key, 0, row) for key, row in attributes.items()))
    return CUlaunchConfig(blocks, 1, 1, threads, 1, 1, shared_bytes, 0, listed if attributes else None, len(listed))


class Driver(SharedLibrary):
    api = Api(
        count_devices="cuDeviceGetCount",
        load_module="cuModuleLoadData",
        find_function="cuModuleGetFunction",
        count_resident="cuOccupancyMaxActiveBlocksPerMultiprocessor",
        allocate="cuMemAlloc_v2",
        pin="cuMemHostAlloc",
        map_pinned="cuMemHostGetDevicePointer_v2",
        zero="cuMemsetD8Async",
        copy="cuMemcpyDtoDAsync_v2",
        read="cuMemcpyDtoHAsync_v2",
        wait="cuStreamSynchronize",
        is_capturing="cuStreamIsCapturing",
        exchange_capture_mode="cuThreadExchangeStreamCaptureMode",
        relaxed_mode=CU_STREAM_CAPTURE_MODE_RELAXED,
        not_capturing=CU_STREAM_CAPTURE_STATUS_NONE,
        pin_flags=CU_MEMHOSTALLOC_DEVICEMAP,
    )

    def __init__(self, path: str) -> None:
        super().__init__(path, "NVIDIA's driver was not found")
        if not hasattr(self.library, "cuTensorMapEncodeTiled"):
            raise DeviceError("NVIDIA's driver is too old: one for CUDA 12 or later is needed")
        self.sets_map_classes = hasattr(self.library, "cuTensorMapSetAllocationClass")
        self.call("cuInit", 0)

    def error(self, status: int, doing: str) -> DeviceError:
        name, text = c_char_p(), c_char_p()
        self.library.cuGetErrorName(status, byref(name))
        self.library.cuGetErrorString(status, byref(text))
        meaning = f"{name.value.decode()}: {text.value.decode()}" if name.value and text.value else f"error {status}"
        return DeviceError(f"{doing} failed with {meaning}")

    @contextmanager
    def inside(self, context: c_void_p) -> Iterator[None]:
        """Makes the context current on this thread, and then restores what the thread had, even if that is none."""
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self.library.cuCtxPopCurrent_v2(byref(c_void_p()))


@functools.cache
def load() -> Driver:
    return Driver(LIBRARY)

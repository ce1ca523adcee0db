"""TMA's tensor maps, as the driver encodes them."""

from __future__ import annotations

import ctypes
from ctypes import c_uint32, c_uint64, c_void_p

from pantile.backends.cuda import driver as cuda
from pantile.backends.protocol import Strided
from pantile.ir.dtypes import DType
from pantile.ir.program import TensorMap
from pantile.targets.nvidia import capability

_MAP_BYTES = 8 * cuda.CU_TENSOR_MAP_NUM_QWORDS
SWIZZLES = {
    0: cuda.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: cuda.CU_TENSOR_MAP_SWIZZLE_32B,
    64: cuda.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cuda.CU_TENSOR_MAP_SWIZZLE_128B,
}

LARGE_CLASS_BYTE, LARGE_CLASS_MASK = 85 // 8, 1 << 85 % 8
"""Bit 85 of a map, which is set in the large allocation class."""

_FIRST_WITH_CLASSES, _LARGE_BYTES = 100, 128 << 10


def needs_small_class(architecture: str, spec: TensorMap, tensor: Strided, dtype: DType) -> bool:
    """Whether a map must be kept out of the large allocation class.

    Since Blackwell, a box that leaves its tensor still issues loads, and in the large class they fall anywhere in the
    128 KiB after the base address. No driver can be left to choose: it sees only the encoded sizes, which a ragged
    map exaggerates, and many also choose wrongly for a tensor that is not dense.
    """
    span = 1 + sum((tensor.shape[axis] - 1) * tensor.strides[axis] for axis in spec.axes)
    return capability(architecture) >= _FIRST_WITH_CLASSES and span * dtype.bytes < _LARGE_BYTES


def element_type(spec: TensorMap, dtype: DType) -> int:
    """Only the types that TMA rounds or adds need their own names. An int64 adds as a uint64."""
    name = dtype.name.upper() if dtype.name in ("int32", "float16", "bfloat16", "float32") else f"UINT{8 * dtype.bytes}"
    return int(getattr(cuda, f"CU_TENSOR_MAP_DATA_TYPE_{'TFLOAT32' if spec.tf32 else name}"))


class Map:
    """A tensor map, in aligned memory. It is encoded by the first launch, which brings a real address."""

    __slots__ = ("address", "driver", "dtype", "geometry", "memory", "replace", "room", "slot", "spec")

    def __init__(self, driver: cuda.Driver, spec: TensorMap, dtype: DType, tensor: Strided, slot: int) -> None:
        self.driver, self.spec, self.dtype, self.slot = driver, spec, dtype, slot
        self.memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.room = c_void_p(-(-ctypes.addressof(self.memory) // _MAP_BYTES) * _MAP_BYTES)
        self.geometry = spec.geometry(tensor.shape, tensor.strides, dtype.bytes)
        self.replace = driver.quick.cuTensorMapReplaceAddress
        self.address: int | None = None

    def point_at(self, address: int) -> None:
        status = self._encode(address) if self.address is None else self.replace(self.room, c_void_p(address))
        if status:
            self.address = None
            sizes, steps, box = self.geometry
            detail = f"address {address:#x}, sizes {sizes}, byte strides {steps}, box {box}"
            raise self.driver.error(status, f"describing {self.spec.tensor} to TMA ({detail})")
        self.address = address

    def _encode(self, address: int) -> int:
        sizes, steps, box = self.geometry
        rank = len(sizes)
        status: int = self.driver.quick.cuTensorMapEncodeTiled(
            self.room,
            element_type(self.spec, self.dtype),
            rank,
            c_void_p(address),
            (c_uint64 * rank)(*sizes),
            (c_uint64 * rank)(*steps[1:]),
            (c_uint32 * rank)(*box),
            (c_uint32 * rank)(*self.spec.element_strides(rank)),
            cuda.CU_TENSOR_MAP_INTERLEAVE_NONE,
            SWIZZLES[self.spec.swizzle],
            cuda.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return status


class SmallMap(Map):
    """One that `needs_small_class`. Drivers before CUDA 13.5 have no call for that, so the bit is cleared."""

    __slots__ = ()

    def point_at(self, address: int) -> None:
        super().point_at(address)
        if self.driver.sets_map_classes:
            self.driver.call("cuTensorMapSetAllocationClass", self.room, cuda.CU_TENSOR_MAP_ALLOC_CLASS_SMALL, None)
        else:
            ctypes.c_uint8.from_address((self.room.value or 0) + LARGE_CLASS_BYTE).value &= ~LARGE_CLASS_MASK

"""TMA's tensor maps, as the driver encodes them."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_uint32, c_void_p

from pantile.backends.cuda import driver as cuda
from pantile.backends.protocol import Strided
from pantile.ir.dtypes import DType
from pantile.ir.program import TensorMap
from pantile.targets.nvidia import capability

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


class Encoding:
    """What a kernel's map has whatever its tensor's sizes. `slot` is that tensor's position among a launch's values."""

    def __init__(self, driver: cuda.Driver, spec: TensorMap, dtype: DType, slot: int, offset: int) -> None:
        self.driver, self.spec, self.dtype, self.slot, self.offset = driver, spec, dtype, slot, offset
        self.rank = rank = len(spec.axes) + 2 * (spec.ragged is not None)
        self.element_type, self.pack = element_type(spec, dtype), struct.Struct(f"{rank}Q").pack
        self.pack_box = struct.Struct(f"{rank}I").pack
        self.manner = (
            (c_uint32 * rank)(*spec.element_strides(rank)),
            cuda.CU_TENSOR_MAP_INTERLEAVE_NONE,
            SWIZZLES[spec.swizzle],
            cuda.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        self.encode, self.replace = driver.quick.cuTensorMapEncodeTiled, driver.quick.cuTensorMapReplaceAddress


class Map:
    """A tensor map in the buffer that has this `start`. It is encoded by the first launch, which brings an address."""

    __slots__ = ("address", "box", "encoding", "room", "sizes", "slot", "steps")

    def __init__(
        self, start: int, encoding: Encoding, sizes: Sequence[int], steps: Sequence[int], box: Sequence[int]
    ) -> None:
        self.encoding, self.sizes, self.steps, self.box, self.slot = encoding, sizes, steps, box, encoding.slot
        self.room = c_void_p(start + encoding.offset)
        self.address: int | None = None

    def point_at(self, address: int) -> None:
        how = self.encoding
        if self.address is None:
            geometry = how.pack(*self.sizes), how.pack(*self.steps[1:], 0), how.pack_box(*self.box)
            status = how.encode(self.room, how.element_type, how.rank, c_void_p(address), *geometry, *how.manner)
        else:
            status = how.replace(self.room, c_void_p(address))
        if status:
            self.address = None
            detail = f"address {address:#x}, sizes {self.sizes}, byte strides {self.steps}, box {self.box}"
            raise how.driver.error(status, f"describing {how.spec.tensor} to TMA ({detail})")
        self.address = address


class SmallMap(Map):
    """One that `needs_small_class`. Drivers before CUDA 13.5 have no call for that, so the bit is cleared."""

    __slots__ = ()

    def point_at(self, address: int) -> None:
        super().point_at(address)
        if (driver := self.encoding.driver).sets_map_classes:
            driver.call("cuTensorMapSetAllocationClass", self.room, cuda.CU_TENSOR_MAP_ALLOC_CLASS_SMALL, None)
        else:
            ctypes.c_uint8.from_address((self.room.value or 0) + LARGE_CLASS_BYTE).value &= ~LARGE_CLASS_MASK

"""The warm path: a launch whose parameters are laid out once, so that a call only patches them."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Mapping, Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING

from pantile.runtime.cuda import driver as cuda

if TYPE_CHECKING:
    from pantile.ir.dtypes import DType
    from pantile.ir.program import TensorMap
    from pantile.runtime.cache import Entry
    from pantile.runtime.device import Launcher, Strided

_SLOT = 8
_MAP_BYTES = 8 * cuda.CU_TENSOR_MAP_NUM_QWORDS
_FORMATS = {"bool": "?7x", "int32": "i4x", "uint32": "I4x", "int64": "q", "uint64": "Q", "float32": "f4x"}
_SWIZZLES = {
    0: cuda.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: cuda.CU_TENSOR_MAP_SWIZZLE_32B,
    64: cuda.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cuda.CU_TENSOR_MAP_SWIZZLE_128B,
}
# The engine converts nothing, so only the types that it can add need their own names.
_ELEMENTS = {
    "int32": cuda.CU_TENSOR_MAP_DATA_TYPE_INT32,
    "uint32": cuda.CU_TENSOR_MAP_DATA_TYPE_UINT32,
    "int64": cuda.CU_TENSOR_MAP_DATA_TYPE_UINT64,  # it has no signed 64-bit addition, and the bits are the same
    "uint64": cuda.CU_TENSOR_MAP_DATA_TYPE_UINT64,
    "float16": cuda.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
    "bfloat16": cuda.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    "float32": cuda.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
}
_RAW = {1: cuda.CU_TENSOR_MAP_DATA_TYPE_UINT8, 2: cuda.CU_TENSOR_MAP_DATA_TYPE_UINT16}


class _Map:
    """A tensor map in the parameter buffer. It is encoded by the first launch, which brings a real address."""

    __slots__ = ("address", "driver", "dtype", "geometry", "replace", "room", "slot", "spec")

    def __init__(self, driver: cuda.Driver, spec: TensorMap, dtype: DType, tensor: Strided, slot: int, at: int) -> None:
        self.driver, self.spec, self.dtype, self.slot, self.room = driver, spec, dtype, slot, c_void_p(at)
        self.geometry = spec.geometry(tensor.shape, tensor.strides, dtype.bytes)
        self.replace = driver.quick.cuTensorMapReplaceAddress
        self.address: int | None = None

    def point_at(self, address: int) -> None:
        status = self._encode(address) if self.address is None else self.replace(self.room, c_void_p(address))
        if status:
            self.address = None
            sizes, steps, box = self.geometry
            detail = f"address {address:#x}, sizes {sizes}, byte strides {steps}, box {box}"
            raise self.driver.error(status, f"describing {self.spec.tensor} to the copy engine ({detail})")
        self.address = address

    def _encode(self, address: int) -> int:
        sizes, steps, box = self.geometry
        rank = len(sizes)
        status: int = self.driver.quick.cuTensorMapEncodeTiled(
            self.room,
            _ELEMENTS[self.dtype.name] if self.dtype.name in _ELEMENTS else _RAW[self.dtype.bytes],
            rank,
            c_void_p(address),
            (c_uint64 * rank)(*sizes),
            (c_uint64 * rank)(*steps[1:]),
            (c_uint32 * rank)(*box),
            (c_uint32 * rank)(*[1] * rank),
            cuda.CU_TENSOR_MAP_INTERLEAVE_NONE,
            _SWIZZLES[self.spec.swizzle],
            cuda.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return status


def make_launcher(
    driver: cuda.Driver,
    context: c_void_p,
    function: c_void_p,
    entry: Entry,
    blocks: int,
    tensors: Mapping[str, Strided],
    sizes: Mapping[str, int],
    scalars: Mapping[str, float],
    varying: Sequence[str],
) -> Launcher:
    """One buffer holds a slot for each value of a call, then the fixed parameters, then the tensor maps."""
    parameters, launch = entry.source.parameters, entry.launch
    dtypes = {each.name: each.dtype.name for each in parameters if each.kind == "scalar"}
    # A scalar that the kernel never reads has no dtype here, and is packed as a truth value, which takes any number.
    formats = ["Q"] * len(tensors) + [_FORMATS[dtypes.get(name, "bool")] for name in varying]
    slots = {name: slot for slot, name in enumerate(tensors)}
    free = _SLOT * len(formats)
    buffer = ctypes.create_string_buffer(free + _SLOT * len(parameters) + _MAP_BYTES * (len(launch.tensor_maps) + 1))
    start = ctypes.addressof(buffer)
    first_map = -(-(start + free + _SLOT * len(parameters)) // _MAP_BYTES) * _MAP_BYTES

    maps, places = [], []
    for each in parameters:
        if each.kind == "map":
            spec, at = launch.tensor_maps[each.index], first_map + _MAP_BYTES * each.index
            maps.append(_Map(driver, spec, each.dtype, tensors[each.name], slots[each.name], at))
            places.append(at)
        elif each.kind == "pointer":
            places.append(start + _SLOT * slots[each.name])
        elif each.kind == "scalar" and each.name in varying:
            places.append(start + _SLOT * (len(tensors) + varying.index(each.name)))
        else:
            known = sizes if each.kind == "size" else scalars
            value = tensors[each.name].strides[each.index] if each.kind == "stride" else known[each.name]
            struct.pack_into(_FORMATS[each.dtype.name], buffer, free, value)
            places.append(start + free)
            free += _SLOT

    early = {cuda.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: (1,)} if launch.dependent else {}
    config = cuda.configure(blocks, launch.threads, launch.shared_bytes, early)
    config_pointer, pointers = byref(config), (c_void_p * len(places))(*places)
    pack, queue = struct.Struct("".join(formats)).pack_into, driver.library.cuLaunchKernelEx
    current, wanted = c_void_p(), context.value
    read_current, current_pointer = driver.quick.cuCtxGetCurrent, byref(current)
    lock = threading.Lock()  # held until the driver has copied the parameters

    def run(stream: int, /, *values: float) -> None:
        with lock:
            read_current(current_pointer)
            elsewhere = current.value != wanted
            if elsewhere:
                driver.call("cuCtxPushCurrent_v2", context)
            try:
                pack(buffer, 0, *values)
                for tensor_map in maps:
                    if values[tensor_map.slot] != tensor_map.address:
                        tensor_map.point_at(int(values[tensor_map.slot]))
                config.hStream = stream
                status = queue(config_pointer, function, pointers, None)
            finally:
                if elsewhere:
                    driver.call("cuCtxPopCurrent_v2", current_pointer)
        if status:
            raise driver.error(status, f"launching {entry.name} ({blocks} blocks of {launch.threads} threads)")

    return run

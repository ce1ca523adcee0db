"""NumPy arrays, which live on the CPU. ml_dtypes supplies bfloat16 and FP8."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pantile.ir.program import ALIGNMENT
from pantile.runtime.array import Array, Memory, window
from pantile.runtime.frameworks import Described, Description, Framework, Place


def _address(array: NDArray[Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    array = np.empty(shape, dtype)
    if _address(array) % ALIGNMENT == 0:
        return array
    room = np.empty(array.nbytes + ALIGNMENT, np.uint8)  # some platforms' allocators promise less
    return np.ndarray(shape, dtype, room, -_address(room) % ALIGNMENT)


class _Host(Place):
    address = staticmethod(_address)
    packs_float4 = False

    def allocator(self, memory: Memory) -> Callable[[], Any]:
        return functools.partial(_allocate, memory.shape, memory.dtype.numpy)

    def view(self, tensor: Any, array: Array) -> Any:
        return window(_address(tensor), array, tensor, tensor.flags.writeable)


class _NumPy(Framework):
    kind = "a NumPy array"

    def describe(self, owner: str, names: Sequence[str], tensors: Sequence[Any]) -> Described:
        usable, addresses = list(tensors), [0] * len(tensors)
        descriptions: list[Description | None] = [None] * len(tensors)
        for position, array in enumerate(tensors):
            if array is None:
                continue
            if type(array) is not np.ndarray and hasattr(array, "mask"):
                raise TypeError(f"{owner}: {names[position]} is a masked array, whose mask a kernel would ignore")
            flaw, width = None if array.flags.writeable else "is read-only", array.itemsize or 1
            if _address(array) % width or any(stride % width for stride in array.strides):
                array = usable[position] = array.copy()
                flaw = "has an address or strides that are not multiples of its element size"
            address = addresses[position] = _address(array)
            strides = tuple(stride // width for stride in array.strides)
            descriptions[position] = Description(array.shape, strides, array.dtype, None, address % ALIGNMENT, flaw)
        return usable, tuple(descriptions), addresses

    def place(self, device: Any, subject: str) -> Place:
        return _Host()


FRAMEWORK = _NumPy()

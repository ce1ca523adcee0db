"""Views of memory that does not exist yet: what host code holds while its plan is recorded."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from pantile.ir.dtypes import DType
from pantile.ir.program import ALIGNMENT
from pantile.ir.symbolic import Symbol
from pantile.runtime.spec import TensorSpec, as_dtype, row_major


@dataclass(eq=False, slots=True)
class Memory:
    """An argument of a plan (`position` is set), or an allocation that each replay makes afresh."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    position: int | None = None
    name: str = "scratch"
    phase: int = 0  # its address modulo ALIGNMENT
    zeroed: bool = False

    def whole(self) -> Array:
        return Array(self, 0, self.shape, self.strides)

    def _parts(self) -> tuple[Any, ...]:
        return self.dtype, self.shape, self.strides, self.position, self.name, self.phase, self.zeroed


class Array:
    """A strided view of an argument or an allocation. The offset and strides count elements."""

    __slots__ = ("dtype", "memory", "offset", "shape", "strides")

    _copy: ClassVar[Callable[..., Array]]  # a kernel, which takes Arrays, so `movement` supplies it

    def __init__(self, memory: Memory, offset: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.memory = memory
        self.offset = offset
        self.shape = tuple(shape)
        self.strides = tuple(strides)
        self.dtype = memory.dtype

    def _parts(self) -> tuple[Any, ...]:
        return self.memory, self.offset, self.shape, self.strides

    def __repr__(self) -> str:
        return f"Array({self.memory.name}, {self.dtype}, shape={list(self.shape)}, strides={list(self.strides)})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def aligned(self) -> bool:
        """Whether it has a first element, at a multiple of 16 bytes."""
        return (self.memory.phase + self.offset * self.dtype.bytes) % ALIGNMENT == 0 and 0 not in self.shape

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in steps)

    @property
    def is_whole(self) -> bool:
        """Whether it is its memory as that was passed or allocated."""
        return self.offset == 0 and self.shape == self.memory.shape and self.strides == self.memory.strides

    @property
    def mT(self) -> Array:
        return self.transpose(-2, -1)

    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype, self.strides, self.aligned)

    def view(self, *shape: int | Sequence[int]) -> Array | None:
        """The same elements in row-major order with another shape, or None if no strides give that."""
        sizes = self._resolve(_sizes(shape))
        if sizes == self.shape:
            return self
        if self.is_contiguous:
            return Array(self.memory, self.offset, sizes, row_major(sizes))
        (runs,) = collapse(self)
        pending = list(zip(runs.shape, runs.strides, strict=True))
        strides, left, step = [], 1, 1
        for size in reversed(sizes):
            if left == 1 and size > 1:
                left, step = pending.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return Array(self.memory, self.offset, sizes, strides[::-1])

    def reshape(self, *shape: int | Sequence[int]) -> Array:
        """As `view`, but copies if it must."""
        return self.view(*shape) or self.contiguous().reshape(*shape)

    def flatten(self, first: int = 0, last: int = -1) -> Array:
        """Merges the axes from `first` to `last`. Merging no axes, as `flatten(0, -2)` of a vector does, adds one."""
        start = first + self.ndim if first < 0 else first
        stop = max(last + self.ndim + 1 if last < 0 else last + 1, start)
        return self.reshape((*self.shape[:start], math.prod(self.shape[start:stop]), *self.shape[stop:]))

    def contiguous(self) -> Array:
        return self if self.is_contiguous else Array._copy(self)

    def permute(self, *order: int | Sequence[int]) -> Array:
        axes = [self._axis(axis) for axis in _sizes(order)]
        if sorted(axes) != list(range(self.ndim)):
            raise ValueError(f"permute: {axes} is not an order of {self.ndim} axes")
        return Array(self.memory, self.offset, [self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def transpose(self, first: int, second: int) -> Array:
        order = list(range(self.ndim))
        order[self._axis(first)], order[self._axis(second)] = self._axis(second), self._axis(first)
        return self.permute(order)

    def movedim(self, source: int, destination: int) -> Array:
        order = list(range(self.ndim))
        order.insert(self._axis(destination), order.pop(self._axis(source)))
        return self.permute(order)

    def expand(self, *shape: int | Sequence[int]) -> Array:
        """Broadcasts to a shape, with strides of zero."""
        sizes = _sizes(shape)
        if sizes == self.shape:
            return self
        extra = len(sizes) - self.ndim
        if extra < 0 or any(old not in (1, new) for old, new in zip(self.shape, sizes[extra:], strict=True)):
            raise ValueError(f"{self.memory.name}: shape {list(self.shape)} does not broadcast to {list(sizes)}")
        kept = zip(self.shape, sizes[extra:], self.strides, strict=True)
        return Array(self.memory, self.offset, sizes, [0] * extra + [step * (old == new) for old, new, step in kept])

    def __getitem__(self, index: Any) -> Array:
        items = list(index) if isinstance(index, tuple) else [index]
        rest = self.ndim - sum(item is not None and item is not Ellipsis for item in items)
        if rest < 0 or items.count(Ellipsis) > 1:
            raise IndexError(f"too many indices for shape {list(self.shape)}")
        at = items.index(Ellipsis) if Ellipsis in items else len(items)
        items[at : at + 1] = [slice(None)] * rest
        axes = zip(self.shape, self.strides, strict=True)
        offset, shape, strides = self.offset, [], []
        for item in items:
            size, stride = (1, 1) if item is None else next(axes)
            if item is None or isinstance(item, slice):
                start, count, step = _sliced(size, item or slice(None))
                offset += start * stride if count else 0
                shape.append(count)
                strides.append(stride * step)
            elif -size <= (place := _integer(item)) < size:
                offset += (place + size if place < 0 else place) * stride
            else:
                raise IndexError(f"index {place} is out of range for shape {list(self.shape)}")
        return Array(self.memory, offset, shape, strides)

    def _axis(self, axis: int) -> int:
        if not -self.ndim <= axis < self.ndim:
            raise IndexError(f"axis {axis} is out of range for shape {list(self.shape)}")
        return axis % self.ndim

    def _resolve(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = shape
        if shape.count(-1) == 1 and 0 not in shape:
            sizes = tuple(self.size // -math.prod(shape) if size == -1 else size for size in shape)
        if math.prod(sizes) != self.size or any(size < 0 for size in sizes):
            raise ValueError(f"{self.memory.name}: cannot reshape {list(self.shape)} to {list(shape)}")
        return sizes


def _integer(value: Any) -> int:
    return value if type(value) is Symbol and isinstance(value, int) else operator.index(value)


def _sliced(size: int, item: slice) -> tuple[int, int, int]:
    """The start, length and step of `range(size)[item]`, which would fix a symbolic size."""
    if item.step is not None and item.step < 1:
        chosen = range(size)[item]
        return chosen.start, len(chosen), chosen.step

    def bound(given: Any, default: int) -> int:
        return default if given is None else max(size + at, 0) if (at := _integer(given)) < 0 else min(at, size)

    start, step = bound(item.start, 0), _integer(item.step or 1)
    return start, max(bound(item.stop, size) - start + step - 1, 0) // step, step


def _sizes(given: tuple[Any, ...]) -> tuple[int, ...]:
    """Takes sizes given one by one or as one sequence."""
    return tuple(map(_integer, given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given))


def empty(shape: Sequence[int], dtype: Any) -> Array:
    """A contiguous array that belongs to the call. It holds anything until a kernel writes it."""
    sizes = _sizes((tuple(shape),))
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must not be negative, got {list(sizes)}")
    return Memory(as_dtype(dtype), sizes, row_major(sizes)).whole()


def padded(shape: Sequence[int], dtype: DType) -> Array:
    """As `empty`, with rows that start on multiples of 16 bytes."""
    vector = ALIGNMENT // dtype.bytes
    return empty((*shape[:-1], -(-shape[-1] // vector) * vector), dtype)[..., : shape[-1]]


def zeros(shape: Sequence[int], dtype: Any) -> Array:
    """A contiguous array that belongs to the call, and starts as zeros."""
    array = empty(shape, dtype)
    array.memory.zeroed = True
    return array


def collapse(*arrays: Array) -> list[Array]:
    """Views of arrays of one shape with neighbouring axes merged where all allow it. At least one axis is left."""
    shape = arrays[0].shape
    if any(array.shape != shape for array in arrays):
        raise ValueError(f"collapse needs arrays of one shape, got {[list(array.shape) for array in arrays]}")
    if math.prod(shape) <= 1:
        return [Array(array.memory, array.offset, (math.prod(shape),), (1,)) for array in arrays]
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        inner = [array.strides[axis] for array in arrays]
        if sizes and steps[-1] == [stride * size for stride in inner]:
            sizes[-1] *= size
            steps[-1] = inner
        else:
            sizes.append(size)
            steps.append(inner)
    return [Array(array.memory, array.offset, sizes, [step[i] for step in steps]) for i, array in enumerate(arrays)]


class _Exposed:
    """Shows NumPy some memory, and keeps its owner alive."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def window(address: int, array: Array, owner: object, writable: bool = False) -> NDArray[Any]:
    """The NumPy view of `array`, whose memory is at `address`."""
    if 0 in array.shape:
        return np.empty(array.shape, array.dtype.numpy)
    width = array.dtype.bytes
    interface = {
        "version": 3,
        "data": (address + array.offset * width, not writable),
        "shape": array.shape,
        "strides": tuple(stride * width for stride in array.strides),
        "typestr": np.dtype(f"u{width}").str,  # the interface has no names for bfloat16 and FP8
    }
    return np.asarray(_Exposed(interface, owner)).view(array.dtype.numpy)

"""Descriptions of tensors and calls that hold no data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from pantile.ir.dtypes import BY_NAME, STORED, DType
from pantile.ir.schedule import Schedule
from pantile.targets import Target

if TYPE_CHECKING:
    from pantile.targets.occupancy import Footprint

_KNOWN: dict[object, DType] = {dtype.numpy: dtype for dtype in BY_NAME.values()}


def as_dtype(dtype: object, what: str = "dtype") -> DType:
    """Our name for a NumPy, PyTorch or JAX dtype, or a dtype's name. `what` starts the message if we have none."""
    if isinstance(dtype, DType):
        return dtype
    found = None
    if isinstance(dtype, str):
        found = STORED.get(dtype)
    elif isinstance(dtype, np.dtype):
        found = _KNOWN.get(dtype)
    elif isinstance(dtype, type) and is_dtype(dtype):
        found = _KNOWN.get(np.dtype(dtype))
    elif is_dtype(dtype):
        found = STORED.get(str(dtype).removeprefix("torch."))
    if found is None:
        shown = dtype.__name__ if isinstance(dtype, type) else dtype
        raise TypeError(f"{what} must be one of {', '.join(BY_NAME)}, got {shown}")
    return found


def is_dtype(value: object) -> bool:
    """Whether the value is some framework's dtype, supported or not."""
    if isinstance(value, type):
        return issubclass(value, np.generic) or isinstance(getattr(value, "dtype", None), np.dtype)  # or is JAX's
    kind = type(value)
    return isinstance(value, DType | np.dtype) or (kind.__name__ == "dtype" and kind.__module__ == "torch")


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous array, in elements."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A tensor without its data.

    Attributes:
        shape: Its sizes.
        dtype: Its element type. NumPy's and PyTorch's are accepted, and so are names.
        strides: In elements. None is row-major order.
        aligned: Whether it starts on a multiple of 16 bytes, as a fresh allocation does.
    """

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...] | None
    aligned: bool

    def __init__(
        self, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None, aligned: bool = True
    ) -> None:
        if strides is not None and len(strides) != len(shape):
            raise ValueError(f"TensorSpec: strides {list(strides)} do not match shape {list(shape)}")
        if any(isinstance(size, int) and size < 0 for size in shape):
            raise ValueError(f"TensorSpec: shape must not be negative, got {list(shape)}")
        self.__dict__.update(
            shape=tuple(shape),
            dtype=as_dtype(dtype, "TensorSpec: dtype"),
            strides=None if strides is None else tuple(strides),
            aligned=aligned,
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _unmeasured(_: Schedule) -> NoReturn:
    raise TypeError("Call: this call belongs to no kernel, so it has no footprint or time")


@dataclass(frozen=True)
class Call:
    """What a schedule function is told. Tensors that were left out do not appear.

    Attributes:
        sizes: The size of each named dimension.
        dtypes: Each tensor's dtype.
        strides: Each tensor's strides, in elements.
        aligned: Whether each tensor starts on a multiple of 16 bytes.
        constants: The compile-time values.
        target: The kind of GPU.
        footprint: Gives the shared memory, registers and occupancy that a schedule would have in this call.
        microseconds: Gives the time that the scheduler expects, once it has chosen what a schedule leaves out. That
            is infinite if it leaves out no tile, nor the warps or the stages.
    """

    sizes: Mapping[str, int]
    dtypes: Mapping[str, DType]
    strides: Mapping[str, tuple[int, ...]]
    aligned: Mapping[str, bool]
    constants: Mapping[str, Any]
    target: Target
    footprint: Callable[[Schedule], Footprint] = field(default=_unmeasured, compare=False, repr=False)
    microseconds: Callable[[Schedule], float] = field(default=_unmeasured, compare=False, repr=False)

"""Element types, and the one definition of a cast between them."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each, so `is` and `==` agree."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    numpy: np.dtype[Any]

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @property
    def bits(self) -> int:
        return 8 * self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow(self) -> bool:
        """Narrow types are moved, cast and fed to `dot`. Arithmetic happens in 32 or 64 bits."""
        return self.kind != "bool" and self.bytes < 4

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


bool_ = DType("bool", "bool", np.dtype(np.bool_))
int8 = DType("int8", "int", np.dtype(np.int8))
int16 = DType("int16", "int", np.dtype(np.int16))
int32 = DType("int32", "int", np.dtype(np.int32))
int64 = DType("int64", "int", np.dtype(np.int64))
uint8 = DType("uint8", "uint", np.dtype(np.uint8))
uint16 = DType("uint16", "uint", np.dtype(np.uint16))
uint32 = DType("uint32", "uint", np.dtype(np.uint32))
uint64 = DType("uint64", "uint", np.dtype(np.uint64))
float8_e4m3fn = DType("float8_e4m3fn", "float", np.dtype(ml_dtypes.float8_e4m3fn))
float8_e5m2 = DType("float8_e5m2", "float", np.dtype(ml_dtypes.float8_e5m2))
# The 8-bit floats of gfx942: a bias greater by one, no infinity, and one NaN in the place of negative zero.
float8_e4m3fnuz = DType("float8_e4m3fnuz", "float", np.dtype(ml_dtypes.float8_e4m3fnuz))
float8_e5m2fnuz = DType("float8_e5m2fnuz", "float", np.dtype(ml_dtypes.float8_e5m2fnuz))
# The block formats: FP4 has no infinity or NaN, and takes a byte in a tile. E8M0 has only powers of two, and NaN.
float4_e2m1fn = DType("float4_e2m1fn", "float", np.dtype(ml_dtypes.float4_e2m1fn))
float8_e8m0fnu = DType("float8_e8m0fnu", "float", np.dtype(ml_dtypes.float8_e8m0fnu))
float16 = DType("float16", "float", np.dtype(np.float16))
bfloat16 = DType("bfloat16", "float", np.dtype(ml_dtypes.bfloat16))
float32 = DType("float32", "float", np.dtype(np.float32))

BY_NAME: dict[str, DType] = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}

float4_e2m1fn_x2 = DType("float4_e2m1fn_x2", "uint", np.dtype(np.uint8))
"""Two FP4 in a byte. Only a tensor has it: a kernel sees `float4_e2m1fn`, and its program `uint8`."""

STORED = {**BY_NAME, float4_e2m1fn_x2.name: float4_e2m1fn_x2}


def _named(name: str) -> DType:
    return STORED[name]


@functools.cache
def limits(dtype: DType) -> tuple[int, int]:
    """The least and greatest value of an integer or bool type."""
    if dtype is bool_:
        return 0, 1
    if dtype.kind == "uint":
        return 0, (1 << dtype.bits) - 1
    return -(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1


def convert(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Casts as every target does.

    Floats round to nearest even, and narrow ones pass through float32. FP8 and FP4 saturate, infinities included.
    NaN becomes 0 in FP4. In E8M0 a zero becomes the least power of two, a tie goes up, and a negative number is NaN.
    A float becomes an integer by truncation, saturating, with NaN giving 0. Integers wrap. Nonzero is true.
    """
    values = np.asarray(values)
    if values.dtype == dtype.numpy:
        return values
    from_float = values.dtype.kind not in "biu"
    with np.errstate(all="ignore"):
        if from_float or dtype.is_float:
            values = values.astype(np.float32, copy=False)
        if dtype.is_float and dtype.bytes == 1:
            top = np.float32(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call, unused-ignore]
            values = np.asarray(np.clip(values, -top, top))
            if dtype is float4_e2m1fn:
                values = np.where(np.isnan(values), np.float32(0), values)
            elif dtype is float8_e8m0fnu:
                least = np.float32(2.0**-127)  # releases of ml_dtypes differ in how they round just above it
                values = np.where((values >= 0) & (values < 1.5 * least), least, values)
        elif from_float and dtype.is_integer:
            low, high = limits(dtype)
            wide = np.nan_to_num(values.astype(np.float64), nan=0.0)
            inside = np.where((wide > low) & (wide < high), wide, 0).astype(dtype.numpy)
            kind = dtype.numpy.type
            return np.where(wide >= high, kind(high), np.where(wide <= low, kind(low), inside))
        return values.astype(dtype.numpy)

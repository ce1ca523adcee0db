"""The dtype in which operands meet. A Python number is weak: it takes the dtype of the tiles beside it if it fits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pantile.ir.dtypes import DType, bool_, convert, float32, int32, int64, limits, uint32, uint64
from pantile.language.context import error

Number = bool | int | float


def holds(dtype: DType, number: Number) -> bool:
    """Whether `dtype` has exactly this value."""
    if dtype is bool_:
        return isinstance(number, bool)
    if dtype.is_integer:
        return isinstance(number, int) and limits(dtype)[0] <= number <= limits(dtype)[1]
    kept = float(convert(np.array(float(number)), dtype))
    return kept == number or (kept != kept and number != number)


def promote(kinds: Sequence[DType | Number]) -> DType:
    """The dtype of arithmetic: float32 if any operand is a float, else the first integer type that holds them all."""
    ranges, unsigned = [], False
    for kind in kinds:
        if isinstance(kind, float) or (isinstance(kind, DType) and kind.is_float):
            return float32
        ranges.append(limits(kind) if isinstance(kind, DType) else (kind, kind))
        unsigned |= kind is uint32 or kind is uint64
    low, high = min(each[0] for each in ranges), max(each[1] for each in ranges)
    for dtype in (uint32, uint64, int64) if unsigned else (int32, int64, uint64):
        if limits(dtype)[0] <= low and high <= limits(dtype)[1]:
            return dtype
    raise error(f"no integer type holds both {' and '.join(map(str, kinds))}; cast one with astype")


def common(kinds: Sequence[DType | Number]) -> DType:
    """The dtype of a choice between values: their own if they share one, so that choosing never widens."""
    dtypes = [kind for kind in kinds if isinstance(kind, DType)] or [bool_]
    if all(kind is dtypes[0] if isinstance(kind, DType) else holds(dtypes[0], kind) for kind in kinds):
        return dtypes[0]
    return promote(kinds)

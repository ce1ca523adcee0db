"""Checks of the tensors that packed weights are made of, and made from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops.int4 import codes
from pantile.runtime import frameworks
from pantile.runtime.host import TensorSpec
from pantile.runtime.spec import as_dtype


def is_group(size: int) -> bool:
    return size >= codes.BLOCK and size & size - 1 == 0


def natural_dtype(scales: Any) -> pt.DType:
    return pt.bfloat16 if scales.dtype is pt.uint8 else as_dtype(scales.dtype)


def stored_columns(columns: int, order: Any) -> Any:
    """More than the matrix has, if its groups were padded to one size."""
    return columns if order is None or len(order.shape) != 1 or order.shape[0] <= columns else order.shape[0]


def spec(owner: str, name: str, x: Any) -> TensorSpec:
    if frameworks.owning(x) is None:
        raise TypeError(f"{owner}: {name} must be {frameworks.TENSORS}, got {type(x).__name__}")
    return TensorSpec(tuple(x.shape), as_dtype(x.dtype, f"{owner}: the dtype of {name}"))


def require(owner: str, name: str, x: Any, shape: str, dtypes: Sequence[pt.DType]) -> tuple[int, ...]:
    """The shape of a tensor, which must match one such as "N 16", where a word stands for any size."""
    found, sizes = spec(owner, name, x), shape.split()
    _checks.dtypes(owner, dtypes, **{name: found})
    if len(sizes) != found.ndim or any(a.isdigit() and int(a) != b for a, b in zip(sizes, found.shape, strict=True)):
        raise ValueError(f"{owner}: {name} must have shape [{', '.join(sizes)}], got {list(found.shape)}")
    return tuple(found.shape)


def require_together(owner: str, tensors: Mapping[str, Any]) -> None:
    frameworks.common(owner, list(tensors), list(tensors.values()))
    (first, device), *others = ((name, getattr(x, "device", None)) for name, x in tensors.items() if x is not None)
    for name, other in others:
        if other != device:
            raise ValueError(f"{owner}: {name} is on {other} but {first} is on {device}")


def check(owner: str, columns: int, group: int | None, *tensors: Any, prefix: str = "") -> None:
    """The specs of words, scales, zeros and order, whose sizes may be symbolic, must describe one matrix."""
    words, scales, zeros, order = tensors
    if group is not None and not is_group(group):
        raise ValueError(f"{owner}: group must be a power of two from {codes.BLOCK} up, got {group}")
    rows, columns = words.shape[:1], stored_columns(columns, order)
    table = (codes.group_count(columns, group), *rows)
    wanted = {
        "words": ((*rows, codes.word_count(columns)), [pt.int32]),
        "scales": (table, [*_checks.FLOATS, pt.uint8]),
        "zeros": (table, [pt.uint8]),
        "order": ((columns,), [pt.int32]),
    }
    for (name, (shape, dtypes)), x in zip(wanted.items(), tensors, strict=True):
        _checks.dtypes(owner, dtypes, **{prefix + name: x})
        _checks.shaped(owner, shape, f"K={columns} and group={group}", **{prefix + name: x})
    if scales.dtype is pt.uint8 and (zeros is not None or group != codes.BLOCK):
        raise ValueError(f"{owner}: {prefix}scales are MXFP4's, which has groups of {codes.BLOCK} and no zeros")

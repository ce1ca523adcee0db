"""Argument checks that operators share. Sizes may be symbolic, so they are only compared."""

from __future__ import annotations

from collections.abc import Sequence

import pantile as pt
from pantile.runtime.host import TensorSpec

FLOATS = (pt.float16, pt.bfloat16, pt.float32)


def describe(**tensors: TensorSpec) -> str:
    return ", ".join(f"{name}: {list(x.shape)}" for name, x in tensors.items())


def dtypes(operator: str, allowed: Sequence[pt.DType], **given: TensorSpec | pt.DType | None) -> None:
    """Of tensors, and of options that are dtypes."""
    for name, x in given.items():
        if (dtype := getattr(x, "dtype", x)) not in (None, *allowed):
            listed = " or ".join(", ".join(map(str, allowed)).rsplit(", ", 1))
            raise TypeError(f"{operator}: {name} must be {listed}, got {dtype}")


def floating(operator: str, **given: TensorSpec | pt.DType | None) -> None:
    dtypes(operator, FLOATS, **given)


def indices(operator: str, **tensors: TensorSpec | None) -> None:
    dtypes(operator, (pt.int32, pt.int64), **tensors)


def starts(operator: str, **tensors: TensorSpec | None) -> None:
    """Where each sequence of a varlen batch starts, and the last ends."""
    indices(operator, **tensors)
    for name, x in tensors.items():
        if x is not None and (x.ndim != 1 or x.shape[0] < 1):
            raise ValueError(f"{operator}: {name} must have shape [sequences + 1], got {list(x.shape)}")


def head_sizes(operator: str, **tensors: TensorSpec) -> None:
    for name, x in tensors.items():
        if (size := x.shape[-1]) % 8 != 0 or size < 8 or size > 256:
            raise ValueError(f"{operator}: {name} must have a head size in 8, 16, ..., 256, got {size}")


def countable(operator: str, what: str, **counts: int) -> None:
    """For things whose positions the kernels keep in int32, where a sum of two must fit as well.

    A symbolic count is left until the call is made, since comparing it would narrow an exported program's range.
    """
    for name, count in counts.items():
        if isinstance(count, int) and count > 1 << 30:
            raise ValueError(f"{operator}: {name} must have at most 2^30 {what}, got {count}")


def rank(operator: str, pattern: str, **tensors: TensorSpec) -> None:
    """`pattern` names each dimension, as "[B, S]" does."""
    for name, x in tensors.items():
        if x.ndim != pattern.count(",") + 1:
            raise ValueError(f"{operator}: {name} must be {pattern}, got {list(x.shape)}")


def same_dtype(operator: str, **tensors: TensorSpec) -> None:
    (first, x), *others = tensors.items()
    for name, other in others:
        if other.dtype is not x.dtype:
            raise TypeError(f"{operator}: {name} must be {x.dtype}, as {first} is, got {other.dtype}")


def shaped(operator: str, shape: Sequence[int], like: str, **tensors: TensorSpec | None) -> None:
    for name, x in tensors.items():
        if x is not None and (x.ndim != len(shape) or x.shape != tuple(shape)):
            raise ValueError(f"{operator}: {name} must have shape {list(shape)} to match {like}, got {list(x.shape)}")


def broadcasts(operator: str, shape: Sequence[int], meaning: str, **tensors: TensorSpec | None) -> None:
    for name, x in tensors.items():
        if x is not None and (
            x.ndim > len(shape) or any(a != b and a != 1 for a, b in zip(x.shape[::-1], shape[::-1]))
        ):
            raise ValueError(f"{operator}: {name} must broadcast to {meaning} = {list(shape)}, got {list(x.shape)}")


def not_scalar(operator: str, **tensors: TensorSpec) -> None:
    for name, x in tensors.items():
        if not x.ndim:
            raise ValueError(f"{operator}: {name} must have at least one dimension, got none")


def axis(operator: str, x: TensorSpec, dim: int) -> int:
    """`dim`, counted from the front. A scalar is taken to have one dimension."""
    rank = max(x.ndim, 1)
    if not -rank <= dim < rank:
        raise ValueError(f"{operator}: dim must be from {-rank} to {rank - 1}, got {dim} ({describe(x=x)})")
    return dim % rank


def broadcast(operator: str, first: Sequence[int], second: Sequence[int], **tensors: TensorSpec) -> tuple[int, ...]:
    """The shape that `first` and `second`, which belong to the two tensors, broadcast to."""
    rank, shape = max(len(first), len(second)), []
    for a, b in zip(*([1] * (rank - len(sizes)) + list(sizes) for sizes in (first, second)), strict=True):
        if a != b and a != 1 and b != 1:
            raise ValueError(f"{operator}: {' and '.join(tensors)} do not broadcast ({describe(**tensors)})")
        shape.append(b if a == 1 else a)
    return tuple(shape)

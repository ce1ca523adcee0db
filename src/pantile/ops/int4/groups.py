"""Which columns of a checkpoint's layer share a scale, and how they are arranged in stored groups of one size."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

import pantile as pt
from pantile.ops.int4 import codes, parts


class Arrangement(NamedTuple):
    """How a layer is stored.

    Attributes:
        group: The size of a stored group, or None for a whole row.
        order: The layer's column in each stored one, or None if they are the same. Those from K up are padding.
        sources: The layer's group in each stored one, or None if they are the same.
    """

    group: int | None
    order: Any = None
    sources: Any = None


def checked_size(owner: str, group: Any, columns: int) -> int | None:
    if isinstance(group, bool) or not isinstance(group, numbers.Integral | None):
        raise TypeError(f"{owner}: group must be an integer or None, got {group!r}")
    if group is None or group == -1 or (int(group) >= max(columns, 1) and not parts.is_group(int(group))):
        return None
    if not parts.is_group(int(group)):
        raise ValueError(f"{owner}: group must be a power of two from 32 up, or None for whole rows, got {group}")
    return int(group)


def _fitting_size(columns: int, groups: int) -> int:
    """The only power of two that may give so many groups."""
    return max(1 << (pt.cdiv(columns, max(groups, 1)) - 1).bit_length(), codes.BLOCK)


def from_shapes(owner: str, name: str, columns: int, groups: int, group: Any) -> Arrangement:
    """For a layer whose groups are runs of columns. Their size is in doubt if another one gives equal groups."""
    if group is not None:
        size = checked_size(owner, group, columns)
        if codes.group_count(columns, size) != groups:
            raise ValueError(f"{owner}: {name} has {groups} groups, not those of group={size} in K={columns}")
        return Arrangement(size)
    if groups == 1:
        return Arrangement(None)
    size = _fitting_size(columns, groups)
    if codes.group_count(columns, size) != groups or (size * groups != columns and columns % max(groups, 1) == 0):
        raise ValueError(
            f"{owner}: {name} has {groups} groups for K={columns}. The weights must have 4 bits, and groups must be "
            "whole rows or a power of two from 32 up; if the last is short, give group="
        )
    return Arrangement(size)


def are_runs(index: Any, groups: int) -> bool:
    """Whether each column's group is what the shapes say. compressed-tensors leaves an unused index at -1."""
    even = np.arange(len(index)) // _fitting_size(len(index), groups)
    return bool((index == -1).all() or (even[-1] == groups - 1 and np.array_equal(index, even)))


def from_index(owner: str, name: str, index: Any, groups: int, group: Any) -> Arrangement:
    """For a layer that gives each column's group. A shard of its columns may have any number of each group's."""
    columns = len(index)
    if index.min() < 0 or index.max() >= groups:
        raise ValueError(f"{owner}: {name} must be from 0 to {groups - 1}, got {index.min()} to {index.max()}")
    counts, order = np.bincount(index, minlength=groups), np.argsort(index, kind="stable").astype(np.int32)
    if group is not None:
        size = checked_size(owner, group, columns)
        if counts.max() > (size or columns):
            raise ValueError(f"{owner}: {name} gives {counts.max()} columns to one group, but group={size}")
    else:
        size = None if groups == 1 else _fitting_size(columns, groups)
    even = np.arange(columns) // (size or columns)
    if even[-1] == groups - 1 and np.array_equal(index[order], even):
        return Arrangement(size, order)
    return _padded(order, counts)


def _padded(order: Any, counts: Any) -> Arrangement:
    """Fills each group up to a multiple of the size that stores least. A scale and a zero cost about five codes."""
    sizes = [codes.BLOCK << shift for shift in range(int(counts.max() // codes.BLOCK).bit_length() + 1)]
    size = min(sizes, key=lambda size: int((-(-counts // size)).sum()) * (size + 5))
    pieces = -(-counts // size)
    gaps = pieces * size - counts
    stored = np.insert(order, np.repeat(counts.cumsum(), gaps), len(order) + np.arange(gaps.sum()))
    in_place = np.array_equal(stored, np.arange(len(order)))
    return Arrangement(size, None if in_place else stored, np.repeat(np.arange(len(counts), dtype=np.int32), pieces))

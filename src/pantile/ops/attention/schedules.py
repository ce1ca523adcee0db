"""Schedules of attention.

The host code needs some tile sizes before a kernel is called, to list the tiles that a mask leaves. So each main kernel
has a function that gives its (rows, columns), which its schedule calls too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import pantile as pt
from pantile.ops._rows import cdiv, power_of_two
from pantile.ops.attention import fitting
from pantile.targets import Feature, Target

_BARRIERS = 1024  # bytes of shared memory


class Work(NamedTuple):
    """What tile sizes depend on. `heavy` options need registers or shared memory for every score."""

    dtype: pt.DType
    d: int
    e: int
    heavy: bool
    target: Target

    @property
    def shared_bytes(self) -> int:
        return self.target.shared_bytes


def describe(dtypes: Mapping[str, pt.DType], d: int, e: int, constants: Mapping[str, object], target: Target) -> Work:
    additive = dtypes.get("mask", pt.bool_) is not pt.bool_
    return Work(dtypes["v"], d, e, additive or "seed" in dtypes, target)


def _work(call: pt.Call) -> Work:
    return describe(call.dtypes, call.sizes["d"], call.sizes["e"], call.constants, call.target)


def _width(size: int, dtype: pt.DType, step: int = 64) -> int:
    """A head's tile: wide enough swizzles on tensor cores, and little waste off them."""
    step = 16 if dtype is pt.float32 else step
    return cdiv(size, step) * step


def _head_tiles(work: Work, step: int = 64) -> dict[str, int]:
    return {dim: _width(size, work.dtype, step if size <= 96 else 64) for dim, size in (("d", work.d), ("e", work.e))}


def _fit(work: Work, kind: fitting.Kind) -> fitting.Fit:
    d, e = _head_tiles(work, 32).values()
    return fitting.fit(kind, work.target, work.dtype.bytes, d, e, work.heavy)


def _fitted(call: pt.Call, kind: fitting.Kind) -> pt.Schedule:
    work = _work(call)
    rows, columns, warps, stages = _fit(work, kind)
    m, n = (columns, rows) if kind == "backward" else (rows, columns)
    return pt.Schedule(tile={"m": m, "n": n, **_head_tiles(work, 32)}, warps=warps, stages=stages, persistent=False)


def forward_tile(work: Work) -> tuple[int, int]:
    """Queries and keys."""
    if fitting.is_needed(work.target):
        return _fit(work, "forward")[:2]
    d, e = _head_tiles(work, 32).values()
    if work.dtype is pt.float32:
        return (64, 32) if 4 * (64 * d + 32 * (d + e + 64)) <= work.shared_bytes else (16, 16)
    for keys in (64, 32) if work.heavy else (128, 64, 32) if e <= 128 else (80, 64, 32):
        if 2 * (128 * d + 2 * keys * (d + e + 256 * work.heavy)) + _BARRIERS <= work.shared_bytes:
            return 128, keys
    return 64, 32


def forward(call: pt.Call) -> pt.Schedule:
    if fitting.is_needed(call.target):
        return _fitted(call, "forward")
    work, options = _work(call), call.constants["options"]
    m, n = forward_tile(work)
    tile = {"m": m, "n": n, **_head_tiles(work, 32)}
    if work.dtype is pt.float32:
        return pt.Schedule(tile=tile, warps=8, stages=1)
    even = "starts_q" not in call.dtypes and "tiles" not in call.dtypes
    triangle = options.right is not None and options.left is None
    return pt.Schedule(
        tile=tile,
        warps=m // 16,
        stages=2,
        overlap=True,
        turns=True,
        persistent=even,
        balance="m" if even and triangle else None,
    )


def backward_tile(work: Work) -> tuple[int, int]:
    """Keys and queries."""
    if fitting.is_needed(work.target):
        return _fit(work, "backward")[:2]
    d, e = _head_tiles(work).values()
    if work.dtype is pt.float32:
        return (32, 32) if 4 * 64 * (d + e + 64) <= work.shared_bytes else (16, 16)
    if not work.target.has(Feature.WARPGROUP_PRODUCT):  # fragments take registers too, and so does a loading warp
        loader = work.target.has(Feature.TENSOR_COPY)
        if max(d, e) > 128:
            return 64, 16 if loader else 32
        if loader and max(d, e) > 64 and not work.heavy:
            return 128, 32
    if max(d, e) > 128 or work.heavy or 2 * 256 * (d + e) + 49152 > work.shared_bytes:
        return 64, 64
    return 128, 64


def backward(call: pt.Call) -> pt.Schedule:
    if fitting.is_needed(call.target):
        return _fitted(call, "backward")
    work = _work(call)
    n, m = backward_tile(work)
    heads = _head_tiles(work)
    if work.dtype is pt.float32:
        return pt.Schedule(tile={"m": m, "n": n, **heads}, warps=8, stages=1)
    rings = 2 * (n + 2 * m) * sum(heads.values()) + 8 * m * n * work.heavy
    stages = 2 if rings + 4 * m * n + 16384 <= work.shared_bytes else 1
    return pt.Schedule(tile={"m": m, "n": n, **heads}, warps=8, stages=stages, persistent=False)


def backward_queries_tile(work: Work) -> tuple[int, int]:
    """Queries and keys."""
    if fitting.is_needed(work.target):
        return _fit(work, "queries")[:2]
    if work.dtype is pt.float32:
        return backward_tile(work)
    width = sum(_head_tiles(work).values())
    fits = 2 * 256 * width + 65536 * work.heavy + _BARRIERS <= work.shared_bytes
    return 128, 64 if fits and not work.heavy else 32


def backward_queries(call: pt.Call) -> pt.Schedule:
    if fitting.is_needed(call.target):
        return _fitted(call, "queries")
    work = _work(call)
    m, n = backward_queries_tile(work)
    stages = 1 if work.dtype is pt.float32 else 2
    return pt.Schedule(tile={"m": m, "n": n, **_head_tiles(work)}, warps=8, stages=stages, persistent=False)


def rows(call: pt.Call) -> pt.Schedule:
    """For kernels that go over the rows of a head once."""
    width = power_of_two(max(call.sizes.get("d", 1), call.sizes.get("e", 1), 32))
    return pt.Schedule(tile={"m": max(4096 // width, 1)}, warps=4, stages=1)


def classify(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"c": 4}, warps=8, stages=1)


def compact(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"c": 128}, warps=1, stages=1)


def totals(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"m": 1024}, warps=4, stages=1)

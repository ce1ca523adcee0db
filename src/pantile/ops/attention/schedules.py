"""Schedules of attention.

The host code needs some tile sizes before a kernel is called, to list the tiles that a mask leaves. So each main kernel
has a function that gives its (rows, columns), which its schedule calls too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import _tpu
from pantile.ops._rows import cdiv, power_of_two
from pantile.ops.attention import fitting
from pantile.ops.attention.walk import Options
from pantile.targets import Target

_BARRIERS = 1024  # bytes of shared memory
_TPU_TILE = 256  # queries, and keys


class Work(NamedTuple):
    """What tile sizes depend on.

    Attributes:
        heavy: Whether an option needs registers or shared memory for every score.
        plain: Whether none needs more than a few registers. The largest tiles leave none over.
        derived: Whether there is a `score_mod`, whose slope the backward pass needs.
        unmasked: Whether every query sees every key. With no branch in a step, clang overlaps more of it.
    """

    dtype: pt.DType
    d: int
    e: int
    heavy: bool
    plain: bool
    derived: bool
    unmasked: bool
    target: Target

    @property
    def shared_bytes(self) -> int:
        return self.target.shared_bytes


def describe(dtypes: Mapping[str, pt.DType], d: int, e: int, constants: Mapping[str, Any], target: Target) -> Work:
    additive = dtypes.get("mask", pt.bool_) is not pt.bool_
    options = constants["options"]
    plain = not (options.natural or options.softcap or options.dropout or constants["mask_mod"] or "mask" in dtypes)
    derived, unmasked = constants["score_mod"] is not None, plain and not (options.left or options.right)
    return Work(dtypes["v"], d, e, additive or "seed" in dtypes, plain, derived, unmasked, target)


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
    return fitting.fit(kind, work.target, work.dtype.bytes, d, e, work.heavy, work.derived or work.unmasked)


def _fitted(call: pt.Call, kind: fitting.Kind) -> pt.Schedule:
    work = _work(call)
    rows, columns, warps, stages = _fit(work, kind)
    m, n = (columns, rows) if kind == "backward" else (rows, columns)
    return pt.Schedule(tile={"m": m, "n": n, **_head_tiles(work, 32)}, warps=warps, stages=stages, persistent=False)


def _for_tpu(call: pt.Call) -> pt.Schedule:
    heads = {dim: _tpu.side(call.sizes[dim], 256) for dim in "de"}
    return pt.Schedule(tile={**{dim: _tpu.side(call.sizes[dim], _TPU_TILE) for dim in "mn"}, **heads})


def _is_paired(work: Work) -> bool:
    """Where threads make the copies, two blocks of four warps hide each other's barriers."""
    copies = work.target.has_cp_async and not work.target.has_tma
    return copies and work.plain


def forward_tile(work: Work) -> tuple[int, int]:
    """Queries and keys."""
    if _tpu.is_tpu(work.target):
        return _TPU_TILE, _TPU_TILE
    d, e = _head_tiles(work, 32).values()
    if _is_paired(work):
        return (128, 64) if max(d, e) <= 64 else (128, 32) if max(d, e) <= 128 else (64, 32)
    if fitting.is_needed(work.target):
        return _fit(work, "forward")[:2]
    if work.dtype is pt.float32:
        return (64, 32) if 4 * (64 * d + 32 * (d + e + 64)) <= work.shared_bytes else (16, 16)
    for keys in (64, 32) if work.heavy else (128, 64, 32) if e <= 128 else (64, 32):
        if 2 * (128 * d + 2 * keys * (d + e + 256 * work.heavy)) + _BARRIERS <= work.shared_bytes:
            return 128, keys
    return 64, 32


def forward(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call)
    work, options = _work(call), call.constants["options"]
    (m, n), heads = forward_tile(work), _head_tiles(work, 32)
    if _is_paired(work):
        return pt.Schedule(tile={"m": m, "n": n, **heads}, warps=4, stages=2, persistent=False)
    if fitting.is_needed(call.target):
        return _fitted(call, "forward")
    if work.dtype is pt.float32:
        return pt.Schedule(tile={"m": m, "n": n, **heads}, warps=8, stages=1)
    stages, even = 2, _is_even(call)
    if _may_grow(call) and not (options.left or options.right):
        # A larger tile is a few percent faster, if its padding does not cost more than that.
        if max(heads.values()) <= 64 and _padding(call.sizes["m"], 192) < 1.1 * _padding(call.sizes["m"], m):
            m, stages = 192, 3
        elif set(heads.values()) == {128} and _padding(call.sizes["n"], 176) < 1.025 * _padding(call.sizes["n"], n):
            n = 176
    balance = "m" if even and _is_triangle(call) else None
    tile = {"m": m, "n": n, **heads}
    return pt.Schedule(
        tile=tile, warps=m // 16, stages=stages, overlap=True, turns=True, persistent=even, balance=balance
    )


def partial_sums(dtype: pt.DType, target: Target | None) -> int:
    """The four threads of a wgmma's row hold its columns in turns of 8, so 8 sums need no shuffle until the end."""
    return 8 if target is not None and target.has_async_mma and dtype is not pt.float32 else 1


def _padding(size: int, tile: int) -> float:
    return cdiv(size, tile) * tile / max(size, 1)


def _is_even(call: pt.Call) -> bool:
    """Whether the host knows how much each program has to do."""
    return "starts_q" not in call.dtypes and "tiles" not in call.dtypes


def _is_triangle(call: pt.Call) -> bool:
    options: Options = call.constants["options"]
    return options.right and not options.left


def _may_grow(call: pt.Call) -> bool:
    """Whether the tiles may be larger than those that suit every call."""
    sixteen = call.dtypes["q"].bytes == 2
    return call.target.has_async_mma and sixteen and _is_even(call) and _work(call).plain


def backward_tile(work: Work) -> tuple[int, int]:
    """Keys and queries."""
    if _tpu.is_tpu(work.target):
        return _TPU_TILE, _TPU_TILE
    if fitting.is_needed(work.target):
        return _fit(work, "backward")[:2]
    d, e = _head_tiles(work).values()
    if work.dtype is pt.float32:
        return (32, 32) if 4 * 64 * (d + e + 64) <= work.shared_bytes else (16, 16)
    if not work.target.has_async_mma:  # fragments take registers too, and so does a loading warp
        loader = work.target.has_tma
        if max(d, e) > 128:
            return 64, 16 if loader else 32
        if (loader or work.derived) and max(d, e) > 64 and not work.heavy:
            return 128, 32
    if max(d, e) > 128 or work.heavy:
        return 64, 64
    return 128, 64


def backward(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call)
    if fitting.is_needed(call.target):
        return _fitted(call, "backward")
    work = _work(call)
    n, m = backward_tile(work)
    heads = _head_tiles(work)
    if work.dtype is pt.float32:
        return pt.Schedule(tile={"m": m, "n": n, **heads}, warps=8, stages=1)
    if _may_grow(call) and max(heads.values()) <= 64 and call.sizes["m"] > 64:
        m = 128
    rings = 2 * (n + 2 * m) * sum(heads.values()) + 8 * m * n * work.heavy
    stages = 2 if rings + 2 * m * n * (1 + (n < 128)) + 16384 + _BARRIERS <= work.shared_bytes else 1
    balanced = _may_grow(call) and _is_triangle(call) and n == 64  # with more keys, persistence costs spills
    tile = {"m": m, "n": n, **heads}
    return pt.Schedule(tile=tile, warps=8, stages=stages, persistent=balanced, balance="n" if balanced else None)


def backward_queries_tile(work: Work) -> tuple[int, int]:
    """Queries and keys."""
    if _tpu.is_tpu(work.target):
        return _TPU_TILE, _TPU_TILE
    if fitting.is_needed(work.target):
        return _fit(work, "queries")[:2]
    if work.dtype is pt.float32:
        return backward_tile(work)
    width = sum(_head_tiles(work).values())
    fits = 2 * 256 * width + 65536 * work.heavy + _BARRIERS <= work.shared_bytes
    if 2 * (128 + 2 * 32) * width + 32768 * work.heavy + _BARRIERS > work.shared_bytes:
        return 64, 32
    return 128, 64 if fits and not work.heavy else 32


def backward_queries(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call)
    if fitting.is_needed(call.target):
        return _fitted(call, "queries")
    work = _work(call)
    m, n = backward_queries_tile(work)
    stages = 1 if work.dtype is pt.float32 else 2
    return pt.Schedule(tile={"m": m, "n": n, **_head_tiles(work)}, warps=8, stages=stages, persistent=False)


def rows(call: pt.Call) -> pt.Schedule:
    """For kernels that go over the rows of a head once."""
    if _tpu.is_tpu(call.target):
        return pt.Schedule(tile={"m": _tpu.side(call.sizes["m"], 512)})
    width = power_of_two(max(call.sizes.get("d", 1), call.sizes.get("e", 1), 32))
    return pt.Schedule(tile={"m": max(4096 // width, 1)}, warps=4, stages=1)


def prepare(call: pt.Call) -> pt.Schedule:
    """In 16 bits it has a GEMM, which must be made as the main kernel's are."""
    if _tpu.is_tpu(call.target) or call.dtypes["y"] is pt.float32:
        return rows(call)
    e = _width(call.sizes["e"], call.dtypes["y"])
    m = 64 if 4 * 64 * e <= call.target.shared_bytes // 2 else 32
    m = m if call.target.has_async_mma or e > 64 else 32  # ptxas would spill, to fit more blocks
    return pt.Schedule(tile={"m": m, "e": e}, warps=4, stages=1, loader=False, persistent=False)


def classify(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"c": 4}, warps=8, stages=1)


def compact(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"c": 128}, warps=1, stages=1)


def totals(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"m": 1024}, warps=4, stages=1)

"""Schedules of `index_top_k`. They are chosen by counting."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops import _fitting
from pantile.ops._rows import cdiv, power_of_two
from pantile.ops.attention.work import width
from pantile.targets import Target

_LEAST_HEADS = 16  # the columns of any matrix instruction
_LEAST_PART = 1024  # keys, which repay the loading of a program's queries
_WAVES = 4


def _heads(heads: int) -> int:
    return max(power_of_two(heads), _LEAST_HEADS)


def tokens(heads: int, dtype: pt.DType, target: Target | None) -> int:
    """The most that share a tile of keys. All their heads are the columns of one GEMM."""
    columns = 256 if target is None or target.has_async_mma else 64
    return max(columns // (4 if dtype is pt.float32 else 1) // _heads(heads), 1)


def keys(dtype: pt.DType, target: Target | None) -> int:
    """Those of a step."""
    return 16 if target and dtype is pt.float32 else 128 if target is None or target.has_async_mma else 64


def scores(call: pt.Call) -> pt.Schedule:
    dtype, target = call.dtypes["q"], call.target
    tile = {"n": keys(dtype, target), "h": _heads(call.sizes["h"]), "d": width(call.sizes["d"], dtype)}
    stages = 1 if dtype is pt.float32 else 4 if target.has_cp_async else 2
    warps = 8 if target.has_async_mma else 4
    programs = call.sizes["b"] * cdiv(call.sizes["t"], call.constants["tokens"])
    parts = min(_WAVES * target.multiprocessors // programs, call.sizes["n"] // _LEAST_PART)
    split: dict[str, Any] = {"split": {"n": parts}, "cluster": {"n": 1}} if parts > 1 else {}  # nothing is combined
    return _fitting.most_stages(call, pt.Schedule(tile=tile, warps=warps, stages=stages, persistent=False, **split))


def select(call: pt.Call) -> pt.Schedule:
    """Long steps, since each one clears and reads all the bins."""
    threads = 512 if call.sizes["n"] > 8192 else 256
    return pt.Schedule(tile={"n": 16 * threads, "w": 4 * threads}, warps=threads // call.target.warp_size, stages=1)
